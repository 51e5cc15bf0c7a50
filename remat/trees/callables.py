"""Callables as pytrees, so that the modules and arrays that they hold can be seen.

To JAX a function is one opaque leaf. But in `checkpoint(model.block)` or `checkpoint(lambda x: model(x))` the
model's state must go into the trace and come out of it. So a method, a partial or a closure becomes a node
whose children are what it holds, and which can be called with other children:

>>> double = as_tree(functools.partial(jax.numpy.multiply, jax.numpy.array(2)))
>>> jax.tree.map(lambda x: x + 1 if isinstance(x, jax.Array) else x, double)(5)
Array(15, dtype=int32, weak_type=True)
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import types
from dataclasses import dataclass

import jax

from remat._types import Function, PyTree
from remat.trees import nnx
from remat.trees.partition import Whole, partition

# How far to look into a closed-over container for a model, since it may as well be a data set.
_MOST_ENTRIES = 16


def as_tree(fun: Function) -> Function:
    """A callable pytree that does what `fun` does. It is one static leaf if `fun` holds no arrays."""
    tree: Function = fun
    if isinstance(fun, types.MethodType):
        tree = _Method(Whole(fun.__func__), fun.__self__)
    elif isinstance(fun, types.FunctionType):
        tree = _Closure(Whole(fun), _captured_objects(fun))
    elif type(fun) is functools.partial:
        tree = _PartialCall(as_tree(fun.func), fun.args, fun.keywords)
    if any(map(nnx.is_object, jax.tree.leaves(tree, is_leaf=nnx.is_object_or_frozen))) or partition(tree)[0]:
        return tree
    return Whole(fun)


def is_importable(thing: object) -> bool:
    """Whether its own name leads to it, which is how `pickle` saves a function or a class."""
    module, path = sys.modules.get(getattr(thing, "__module__", "")), getattr(thing, "__qualname__", "")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module) is thing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Method:
    func: Whole
    owner: PyTree

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.func(self.owner, *args, **kwargs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _PartialCall:
    func: Function
    args: tuple[PyTree, ...]
    keywords: dict[str, PyTree]

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.func(*self.args, *args, **(self.keywords | kwargs))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Closure:
    """A function whose free variables and defaults in `captured` can be swapped. It shares the others."""

    func: Whole
    captured: dict[str, PyTree]

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.restored()(*args, **kwargs)

    def restored(self) -> types.FunctionType:
        old, swapped = self.func.value, {name: _restored(value) for name, value in self.captured.items()}
        cells = tuple(
            types.CellType(swapped[name]) if name in swapped else cell for name, cell in _cells(old).items()
        )
        defaults = tuple(swapped.get(name, value) for name, value in _defaults(old).items())
        new = types.FunctionType(old.__code__, old.__globals__, old.__name__, defaults, cells)
        new.__kwdefaults__ = {
            key: swapped.get(key, value) for key, value in (old.__kwdefaults__ or {}).items()
        }
        vars(new).update(vars(old))
        return new


def _captured_objects(fun: types.FunctionType, callers: tuple[Function, ...] = ()) -> dict[str, PyTree]:
    """The free variables and defaults of `fun` that lead to NNX objects, as in `lambda x: model(x)`."""
    if not nnx.is_imported() or fun in callers:
        return {}
    values = _defaults(fun) | (fun.__kwdefaults__ or {})
    for name, cell in _cells(fun).items():
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    found = {name: _with_objects(value, (*callers, fun)) for name, value in values.items()}
    return {name: tree for name, tree in found.items() if tree is not None}


def _with_objects(value: PyTree, callers: tuple[Function, ...]) -> PyTree | None:
    """`value` as a pytree, if it is an NNX object or a method, a container or a closure of one."""
    if isinstance(value, types.FunctionType):
        captured = _captured_objects(value, callers)
        return _Closure(Whole(value), captured) if captured else None
    if isinstance(value, types.MethodType):
        return as_tree(value) if nnx.is_object(value.__self__) else None
    if type(value) in (list, tuple, dict):
        entries = value.values() if isinstance(value, dict) else value
        return value if any(map(nnx.is_object, itertools.islice(entries, _MOST_ENTRIES))) else None
    return value if nnx.is_object(value) else None


def _cells(fun: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(fun.__code__.co_freevars, fun.__closure__ or (), strict=True))


def _defaults(fun: types.FunctionType) -> dict[str, PyTree]:
    values, count = fun.__defaults__ or (), fun.__code__.co_argcount
    return dict(zip(fun.__code__.co_varnames[count - len(values) : count], values, strict=False))


def _restored(value: PyTree) -> PyTree:
    if isinstance(value, _Closure):
        return value.restored()
    return types.MethodType(value.func.value, value.owner) if isinstance(value, _Method) else value
