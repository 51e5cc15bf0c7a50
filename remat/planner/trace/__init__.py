"""One call of a loss, traced."""
