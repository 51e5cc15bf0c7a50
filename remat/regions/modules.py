"""Checkpointing a Flax or Equinox module so that it is still one, with the same tree and names.

A plain function would hide the parameters from the module that holds it, and they would never train.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import TypeVar

from remat._types import Function, PyTree
from remat.compat.flax_state import with_call
from remat.regions.running import Region
from remat.trees.callables import is_importable

M = TypeVar("M")

_LIBRARIES = ("flax.nnx", "flax.linen", "equinox")


def is_module_class(cls: object) -> bool:
    bases = tuple(sys.modules[library].Module for library in _LIBRARIES if library in sys.modules)
    return isinstance(cls, type) and issubclass(cls, bases) and bool(_calls_of(cls))


@functools.lru_cache(maxsize=1024)
def checkpointed_class(cls: type, region: Region) -> type:
    """A subclass whose `__call__` is a region."""
    method = _calls_of(cls)[0]

    @functools.wraps(method, updated=())
    def call(self: object, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return region(types.MethodType(method, self), *args, **kwargs)

    def reduce(self: object, protocol: int) -> PyTree:
        """Unless it has taken the name of `cls`, as a decorator's result does, `pickle` cannot find it."""
        usual: PyTree = super(subclass, self).__reduce_ex__(protocol)  # type: ignore[arg-type]
        is_found = type(self) is not subclass or is_importable(subclass)
        return usual if is_found else (_blank, (cls, region), *usual[2:])

    subclass = with_call(cls, call, __reduce_ex__=reduce)
    return subclass


def checkpointed_module(module: M, region: Region) -> M:
    """A twin of `module` that shares its attributes, so that a change to either shows in both."""
    twin = _blank(type(module), region)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _blank(cls: type[M], region: Region) -> M:
    return object.__new__(checkpointed_class(cls, region))  # type: ignore[arg-type]


def _calls_of(cls: type) -> list[Function]:
    return [vars(base)["__call__"] for base in inspect.getmro(cls) if "__call__" in vars(base)]
