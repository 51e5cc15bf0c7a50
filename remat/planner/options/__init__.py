"""A block in the solver's terms."""
