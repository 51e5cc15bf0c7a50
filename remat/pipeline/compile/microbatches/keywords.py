"""What a user's function asks to be given."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

from remat._types import Array, Function


def key_for(fun: Function, key: Array | None) -> dict[str, Array]:
    """The keyword that passes `key` to `fun`, if `fun` has a parameter of that name."""
    if (parameter := _parameters(fun).get("key")) is None:
        return {}
    if key is None and parameter.default is parameter.empty:
        raise TypeError("The function needs a `key`, but the step has none. Pass key=jax.random.key(...).")
    return {} if key is None else {"key": key}


def required_positions(fun: Function) -> int:
    """How many positional arguments `fun` needs, not counting a `key`."""
    return sum(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty and p.name != "key"
        for p in _parameters(fun).values()
    )


def _parameters(fun: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fun).parameters
    except (TypeError, ValueError):
        return {}
