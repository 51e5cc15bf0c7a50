"""Every fact about JAX and XLA that is not a documented API.

Each says which versions differ and when it can go, and has a canary in `tests/compat`: a test that fails by
name when JAX changes it.
"""
