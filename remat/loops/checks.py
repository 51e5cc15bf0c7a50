"""Checks of the arguments that the loops share."""

from __future__ import annotations

import numbers
from collections.abc import Mapping

import jax
import numpy as np

MOST_STEPS = 2**31 - 1  # steps are counted in int32


def checked_count(count: int | jax.Array, name: str, *, at_least: int) -> int:
    """`count` as a Python integer in range."""
    if isinstance(count, jax.core.Tracer):
        raise TypeError(f"{name} fixes the size of the program, so it cannot be traced. Make it static.")
    scalar = count.item() if isinstance(count, jax.Array | np.ndarray) and not count.shape else count
    if isinstance(scalar, bool) or not isinstance(scalar, numbers.Integral):
        raise TypeError(f"{name} must be an integer, {at_least} or more; got {count!r}.")
    if not at_least <= int(scalar) <= MOST_STEPS:
        raise ValueError(f"{name} must be at least {at_least} and at most {MOST_STEPS}; got {scalar}.")
    return int(scalar)


def one_length(lengths: Mapping[str, int], rule: str, fix: str = "") -> int:
    """The length that all these named axes must have."""
    (first, expected), *others = lengths.items()
    for name, length in others:
        if length != expected:
            raise ValueError(f"{rule}, but {name} has {length} and {first} has {expected}.{fix}")
    return int(expected)
