"""Any pytree, split into its arrays and a remainder that can key a cache.

JAX traces arrays and nothing else, but models also hold strings, functions and flags. As Equinox's
`partition` does, we trace the arrays and keep the rest aside, with a hole where each array was:

    {"act": "relu", "b": frozen(b), "w": w}    [b, w] and {"act": "relu", "b": FROZEN, "w": ARRAY}
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from remat._types import Array, PyTree
from remat.trees.containers import key_orders, reordered
from remat.trees.frozen_arrays import Frozen, is_frozen, unmarked
from remat.trees.marks import is_array, is_inexact
from remat.trees.ties import KeyPath


class _Hole(enum.Enum):
    ARRAY = enum.auto()
    FROZEN = enum.auto()


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Static:
    """A pytree without its arrays. Leaves compare by type and value, or by identity if unhashable.

    A traced function can return one beside its arrays.
    """

    treedef: jax.tree_util.PyTreeDef
    leaves: tuple[PyTree, ...]
    orders: tuple[tuple[Hashable, ...], ...] = ()

    @property
    def frozen(self) -> list[bool]:
        """For each array, whether it was frozen."""
        return [leaf is _Hole.FROZEN for leaf in self.leaves if isinstance(leaf, _Hole)]

    @property
    def count(self) -> int:
        """How many arrays `fill` takes."""
        return len(self.frozen)

    def fill(self, arrays: Iterable[PyTree], *, marks: bool = True) -> PyTree:
        """The tree with `arrays` in place of its own, frozen as those were unless `marks` is False."""
        leaves = list(self.leaves)
        holes = [index for index, leaf in enumerate(leaves) if isinstance(leaf, _Hole)]
        for index, array in zip(holes, arrays, strict=True):
            leaves[index] = Frozen(array) if marks and leaves[index] is _Hole.FROZEN else array
        tree = self.treedef.unflatten(leaves)
        return reordered(tree, self.orders) if self.orders else tree

    @cached_property
    def _key(self) -> Hashable:
        return self.treedef, tuple(map(_leaf_key, self.leaves)), self.orders

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, eq=False)
class Whole:
    """Makes any value one static leaf, whatever it holds."""

    value: PyTree

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.value(*args, **kwargs)


def unwrapped(leaf: PyTree) -> PyTree:
    return leaf.value if isinstance(leaf, Whole) else leaf


def partition(tree: PyTree, *, ordered: bool = False) -> tuple[list[Array], Static]:
    """The plain arrays of `tree`, in tree order, and the rest of it.

    JAX sorts dicts. With `ordered`, the rest includes their order, and restores it.

    >>> arrays, static = partition({"act": "relu", "w": jax.numpy.ones(2)})
    >>> static.fill([2 * array for array in arrays])
    {'act': 'relu', 'w': Array([2., 2.], dtype=float32)}
    """
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_marked)
    arrays = [unmarked(leaf) for leaf in leaves if is_array(unmarked(leaf))]
    orders = tuple(map(tuple, key_orders(tree))) if ordered else ()
    return arrays, Static(treedef, tuple(map(_hollow, leaves)), orders)


def wants_gradient(arrays: Iterable[PyTree], static: Static) -> list[bool]:
    """For each array of a partitioned tree, whether it is floating and not frozen."""
    return [is_inexact(array) and not mark for array, mark in zip(arrays, static.frozen, strict=True)]


def array_paths(tree: PyTree) -> list[KeyPath]:
    """The key path of each array that `partition` returns."""
    return [path for path, leaf in jax.tree.leaves_with_path(tree, _is_marked) if is_array(unmarked(leaf))]


def by_path(tree: PyTree) -> dict[KeyPath, PyTree]:
    return dict(zip(array_paths(tree), partition(tree)[0], strict=True))


def _is_marked(node: PyTree) -> bool:
    """A map can leave anything in a mark, such as a label. That is structure, which compares by value."""
    return is_frozen(node) and is_array(node.value)


def _hollow(leaf: PyTree) -> PyTree:
    if not is_array(unmarked(leaf)):
        return leaf
    return _Hole.FROZEN if is_frozen(leaf) else _Hole.ARRAY


def _leaf_key(leaf: PyTree) -> int | tuple[Any, Hashable]:
    if isinstance(leaf, Whole):
        leaves, treedef = jax.tree.flatten(leaf.value)
        return treedef, tuple(map(_leaf_key, leaves))
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)  # Tells 0.0 from -0.0, and lets NaN equal itself.
    if isinstance(leaf, jax.core.Tracer):
        return id(leaf)
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)  # `Static.leaves` keeps the object alive, so the id stays its own.
    return type(leaf), leaf
