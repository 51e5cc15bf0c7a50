"""Assertions for your own tests. They raise `AssertionError`, and need no test framework."""

from remat.testing.equivalence import assert_equivalent
from remat.testing.limits import assert_compiles, assert_fits, assert_memory

__all__ = ["assert_compiles", "assert_equivalent", "assert_fits", "assert_memory"]
