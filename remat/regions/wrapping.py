"""Wrapping a function so that the result can be pickled and copied if the function can.

`pickle` saves a function as its name. After `@checkpoint def f` that name is the wrapper's, but after
`g = checkpoint(f)` it is not, so there the wrapper is an object, which is saved as its parts.
"""

from __future__ import annotations

import functools
import types

import jax

from remat._types import Function, PyTree
from remat.trees import nnx
from remat.trees.callables import as_tree, is_importable


def wrapping(fun: Function, run: Function) -> Function:
    """`run(fun, *args, **kwargs)`, with the name and the signature of `fun`."""
    # Libraries look for methods among a class's functions, and we look for NNX objects in closures.
    is_function = isinstance(fun, types.FunctionType | _Wrapper)
    has_state = any(map(nnx.is_object, jax.tree.leaves(as_tree(fun), is_leaf=nnx.is_object_or_frozen)))
    stays_function = has_state or (isinstance(fun, types.FunctionType) and not is_importable(fun))
    wrapper = (lambda *args, **kwargs: run(fun, *args, **kwargs)) if stays_function else _Wrapper(fun, run)
    return functools.update_wrapper(wrapper, fun, updated=["__dict__"] if is_function else [])


class _Wrapper:
    __slots__ = ("__dict__", "__weakref__", "_fun", "_run")  # Or wrapping one again would copy them.

    def __init__(self, fun: Function, run: Function) -> None:
        self._fun, self._run = fun, run

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._run(self._fun, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Function, tuple[Function, Function]]:
        return vars(self)["__qualname__"] if is_importable(self) else (wrapping, (self._fun, self._run))
