"""Checks of the arguments that the loops share."""

from __future__ import annotations

import numbers
import warnings
from typing import Any

import jax

from remat._errors import RematWarning
from remat.loops.body import Body

MOST_STEPS = 2**31 - 1  # steps are counted in int32


def checked_count(count: Any, name: str, *, at_least: int) -> int:
    """`count` as a Python integer in range."""
    if isinstance(count, jax.core.Tracer):
        raise TypeError(f"{name} fixes the size of the program, so it cannot be traced. Make it static.")
    scalar = count.item() if getattr(count, "shape", None) == () else count
    if isinstance(scalar, bool) or not isinstance(scalar, numbers.Integral):
        raise TypeError(f"{name} must be an integer, {at_least} or more; got {count!r}.")
    if not at_least <= int(scalar) <= MOST_STEPS:
        raise ValueError(f"{name} must be at least {at_least} and at most {MOST_STEPS}; got {scalar}.")
    return int(scalar)


def can_repeat(body: Body, name: str) -> bool:
    """Whether the backward pass may run the body again. Warns if not."""
    if not body.is_repeatable:
        warnings.warn(
            f"The body of {name} uses io_callback, a jax.Ref or lax.rng_uniform, so its steps cannot be "
            "repeated and the loop saves no memory. Move that out of the body, or use "
            "jax.debug.callback.",
            RematWarning,
            stacklevel=3,
        )
    return body.is_repeatable
