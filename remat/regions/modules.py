"""Checkpointing a Flax or Equinox module so that it is still one, with the same tree and names.

A plain function would hide the parameters from the module that holds it, and they would never train.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any

from remat.regions.running import Region

_BASES = {"flax.nnx": "Module", "flax.linen": "Module", "equinox": "Module"}


def is_module_class(cls: Any) -> bool:
    bases = (
        getattr(sys.modules[library], name) for library, name in _BASES.items() if library in sys.modules
    )
    return isinstance(cls, type) and issubclass(cls, tuple(bases)) and _call_of(cls) is not None


@functools.lru_cache(maxsize=1024)
def checkpointed_class(cls: type, region: Region) -> type:
    """A subclass whose `__call__` is a region. Linen names parameters after the class, so the name stays."""
    method = _call_of(cls)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return region(types.MethodType(method, self), *args, **kwargs)

    functools.update_wrapper(__call__, method, updated=())
    __call__.nowrap = True  # type: ignore[attr-defined]  # Or Linen would enter the module twice.
    members = {"__call__": __call__, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    options = {"pytree": False} if getattr(cls, "_pytree__is_pytree", True) is False else {}
    return types.new_class(cls.__name__, (cls,), options, lambda namespace: namespace.update(members))


def checkpointed_module(module: Any, region: Region) -> Any:
    """A twin of `module` that shares its attributes, so that a change to either shows in both."""
    twin: Any = object.__new__(checkpointed_class(type(module), region))  # type: ignore[arg-type]
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _call_of(cls: type) -> Any:
    found = (vars(base)["__call__"] for base in inspect.getmro(cls) if "__call__" in vars(base))
    return next(found, None)
