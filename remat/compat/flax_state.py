"""Where Flax keeps a model's state, when it refuses to change it, and how its modules are subclassed.

Nothing here imports Flax. All of it holds for Flax 0.12. The Linen part goes when Linen can lift a function
without renaming parameters.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Mapping
from typing import Protocol

from remat._types import Function, PyTree


class LinenScope(Protocol):
    """The outermost `flax.core.Scope` of a model."""

    # The live dicts, by collection, which inner scopes share. `variables()` may give a frozen copy.
    _variables: dict[str, PyTree]
    rng_counters: dict[str, PyTree]  # how many keys each stream has given, with those of inner scopes nested

    def get_flag(self, key: str, default: bool) -> bool: ...
    def is_mutable_collection(self, name: str) -> bool: ...


def linen_scopes(candidates: Iterable[PyTree]) -> list[LinenScope]:
    """Those of the bound modules among `candidates`, and of the modules whose methods are running."""
    if (linen := sys.modules.get("flax.linen")) is None:
        return []
    given = [module for module in candidates if isinstance(module, linen.Module) and module.scope is not None]
    for module in given:
        module._try_setup()  # Linen would put it off until a trace, and keep that trace's values.
    running = [m for m in linen.module._context.module_stack if m is not None and m.scope is not None]
    return list({id(module.scope.root): module.scope.root for module in given + running}.values())


def live_collections(scope: LinenScope) -> dict[str, PyTree]:
    return scope._variables


def is_from_another_trace(error: Exception) -> bool:
    """Whether this is NNX's refusal to change an object that was made outside the current trace."""
    return type(error).__name__ == "TraceContextError"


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
