"""`in_axes` and `out_axes`: which axis of which array is sliced."""

from __future__ import annotations

from dataclasses import dataclass

import jax
from jax.tree_util import KeyPath

from remat._types import Array, PyTree
from remat.trees.marks import is_array

_FIXES = {"in_axes": "Give None for what is not sliced", "out_axes": "To add results, give reduce='sum'"}


@dataclass(frozen=True, eq=False)
class Marked:
    """An array, the axis given for it, and its path as errors spell it."""

    array: Array
    axis: int
    where: str


def marked(tree: PyTree, axes: PyTree, name: str, what: str) -> tuple[PyTree, dict[int, Marked]]:
    """`tree` with a stand-in for each array that has an axis, and the marks by the id of their stand-in."""
    marks = {}

    def mark(path: KeyPath[object], axis: int, leaf: PyTree) -> PyTree:
        where = f"{what}{jax.tree_util.keystr(path)}"
        if not is_array(leaf):
            return leaf
        if not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(
                f"{where} has shape {leaf.shape}, so it lacks axis {axis}, which {name} gives it. "
                f"{_FIXES[name]}."
            )
        stand_in = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        marks[id(stand_in)] = Marked(leaf, axis % leaf.ndim, where)
        return stand_in

    def mark_all(prefix: KeyPath[object], axis: int | None, subtree: PyTree) -> PyTree:
        if axis is None:
            return subtree
        if isinstance(axis, bool) or not hasattr(axis, "__index__"):
            raise TypeError(f"{name} must hold integers and None, but it has {axis!r}.")
        return jax.tree.map_with_path(lambda path, leaf: mark((*prefix, *path), axis, leaf), subtree)

    try:
        jax.tree.map(lambda *_: None, axes, tree, is_leaf=_is_none)
    except ValueError:
        raise ValueError(
            f"{name} must be one axis or a prefix of the pytree of the {what}, but it is {axes!r} and that "
            f"pytree is {jax.tree.structure(tree)}."
        ) from None
    return jax.tree.map_with_path(mark_all, axes, tree, is_leaf=_is_none), marks


def _is_none(node: PyTree) -> bool:
    return node is None
