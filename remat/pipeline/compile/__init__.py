"""From stages and a loss to the compiled programs of a step."""
