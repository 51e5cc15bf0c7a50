"""Callables as pytrees, so that the modules and arrays that they hold can be seen."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from remat.trees import nnx
from remat.trees.partition import Whole, partition


def as_tree(fun: Callable[..., Any]) -> Callable[..., Any]:
    """A callable pytree that does what `fun` does. It is one static leaf if `fun` holds no arrays."""
    tree: Callable[..., Any] = fun
    if isinstance(fun, types.MethodType):
        tree = _Method(Whole(fun.__func__), fun.__self__)
    elif isinstance(fun, types.FunctionType):
        tree = _Closure(Whole(fun), _captured_objects(fun))
    elif type(fun) is functools.partial:
        tree = _Partial(as_tree(fun.func), fun.args, fun.keywords)
    if any(map(nnx.is_object, jax.tree.leaves(tree, is_leaf=nnx.is_object))) or partition(tree)[0]:
        return tree
    return Whole(fun)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Method:
    func: Whole
    owner: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(self.owner, *args, **kwargs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Partial:
    func: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **(self.keywords | kwargs))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Closure:
    """A function whose free variables in `captured` can be swapped. It shares the others."""

    func: Whole
    captured: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        old = self.func.value
        cells = tuple(
            types.CellType(_restored(self.captured[name])) if name in self.captured else cell
            for name, cell in zip(old.__code__.co_freevars, old.__closure__, strict=True)
        )
        new = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        return new(*args, **kwargs)


def _captured_objects(fun: types.FunctionType) -> dict[str, Any]:
    """The NNX objects, and methods of them, that `fun` closes over, as `lambda x: model(x)` does."""
    captured = {}
    for name, cell in zip(fun.__code__.co_freevars, fun.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            continue
        if nnx.is_object(value):
            captured[name] = value
        elif isinstance(value, types.MethodType) and nnx.is_object(value.__self__):
            captured[name] = as_tree(value)
    return captured


def _restored(value: Any) -> Any:
    return types.MethodType(value.func.value, value.owner) if isinstance(value, _Method) else value
