"""A plan as JAX, and in words."""
