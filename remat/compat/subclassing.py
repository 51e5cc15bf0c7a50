"""What it takes to subclass a Flax module, and to watch a Linen one draw keys. The same in every version."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping

from remat._types import Function, PyTree
from remat.compat.flax_state import LinenScope


def with_call(cls: type, call: Function, **members: object) -> type:
    """A subclass of a module's class with another `__call__`, which calls the old one.

    Linen names parameters after the class, so the name stays.
    """
    vars(call)["nowrap"] = True  # Or Linen would enter the module twice.
    members |= {"__call__": call, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    options = {"pytree": False} if getattr(cls, "_pytree__is_pytree", True) is False else {}  # NNX's
    return types.new_class(cls.__name__, (cls,), options, lambda namespace: namespace.update(members))


def linen_draws(scopes: Iterable[LinenScope]) -> int:
    """How many keys have been drawn in these Linen scopes, other than to initialise parameters."""

    def total(counters: Mapping[str, PyTree]) -> int:
        return sum(total(n) if isinstance(n, dict) else n for name, n in counters.items() if name != "params")

    return sum(total(scope.rng_counters) for scope in scopes)
