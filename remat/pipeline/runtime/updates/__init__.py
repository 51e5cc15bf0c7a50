"""An optimizer over the arrays of all stages."""
