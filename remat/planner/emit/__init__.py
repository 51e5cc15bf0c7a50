"""A plan's steps as ordinary JAX, and as rows for people to read."""
