"""Placed parameters as the user's own tree again, for an optimizer and for `gather`.

An optimizer must see a stacked leaf as one array, under the user's path: its norm is that of all its layers.
So the optimizer is traced between a concatenation of the stages' rows and slices that take them apart again.
`stacks.in_parts` then carries the parts through the ops between, and what is left is each stage's work on
its own rows:

    traced   w = concatenate(w0, w1);  u = w / sqrt(sum(w * w));  u[:2], u[2:]
    run      n = sqrt(sum(w0 * w0) + sum(w1 * w1));  w0 / n, w1 / n

In the results, a tree like the parameters is placed as they are. Any other array that holds a cut leaf's
shape, such as a moment in a masked tree, becomes `RowParts`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.tree_util import keystr

from remat._types import Array, Function, PyTree, Shape
from remat.graph.ir import Graph
from remat.pipeline.auto.parameters.abstract import from_plain
from remat.pipeline.auto.parameters.ownership import Join, Ownership
from remat.pipeline.auto.parameters.stacks import in_parts
from remat.pipeline.runtime.updates.mpmd import Origin, TreeView, owner_of
from remat.trees.containers import reordered
from remat.trees.marks import is_array, is_frozen, unmarked
from remat.trees.partition import by_path, partition
from remat.trees.ties import KeyPath, hollowed, tied


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowParts:
    """One array, whose `parts` along `axis` are on the stages that own those layers."""

    parts: tuple[PyTree, ...]
    axis: int = field(metadata={"static": True})


@dataclass(frozen=True)
class OwnTree(TreeView):
    """Shows a function the user's tree wherever its arguments have one that `layout` placed."""

    layout: Ownership

    def call(self, fun: Function, args: Sequence[PyTree]) -> PyTree:
        result = fun(*self._whole(args, lambda placed: _Joined(self.layout, placed, concatenated).tree))
        placed = self._first_placed(args)
        return result if placed is None else _Joined(self.layout, placed, concatenated).divided(result)

    def simplified(self, graph: Graph) -> Graph:
        return in_parts(graph)

    def owners(self, first: PyTree) -> dict[KeyPath, ShapeDtypeStruct]:
        if (placed := self._first_placed(first)) is None:
            return {}
        # Equal types are one object, and `_Joined` tells arrays apart by identity, so each is copied.
        joined = _Joined(self.layout, placed, lambda parts, _: parts[0].update())
        owners = by_path(joined.tree) | by_path(placed)
        for path, rows in joined.cut.items():
            owners |= {(*path, *below): part for below, part in by_path(rows).items()}
        return owners

    def gathered(self, tree: PyTree) -> PyTree:
        """A tree of NumPy arrays, with all that was placed or cut in it put together."""
        layout = self.layout
        return tied(self._whole(tree, lambda placed: _own(layout, layout.joined(placed, concatenated))))

    def origins(self, tree: PyTree) -> list[Origin]:
        arrays, static = partition(tree)
        types = [ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]  # Told apart by identity.
        made: dict[int, RowParts] = {}

        def noted(parts: Sequence[PyTree], axis: int) -> PyTree:
            made[id(whole := joined_type(parts, axis))] = RowParts(tuple(parts), axis)
            return whole

        own, found = (
            self._whole(static.fill(types), lambda placed: self.layout.joined(placed, noted), noted),
            {},
        )
        for path, whole in by_path(own).items():
            rows, start = made.get(id(whole), RowParts((whole,), 0)), 0
            for part in rows.parts:
                found[id(part)] = Origin(keystr(path), whole.shape, rows.axis, start)
                start += part.shape[rows.axis] if part.shape else 0
        return [found[id(each)] for each in types]

    def _whole(self, tree: PyTree, joined: Function, join: Join | None = None) -> PyTree:
        def whole(node: PyTree) -> PyTree:
            if isinstance(node, RowParts):
                return jax.tree.map(lambda *parts: (join or concatenated)(parts, node.axis), *node.parts)
            return joined(node) if self._is_placed(node) else node

        return jax.tree.map(
            whole, tree, is_leaf=lambda node: isinstance(node, RowParts) or self._is_placed(node)
        )

    def _first_placed(self, tree: PyTree) -> PyTree:
        return next(filter(self._is_placed, jax.tree.leaves(tree, self._is_placed)), None)

    def _is_placed(self, node: PyTree) -> bool:
        return self.layout.read(node) is not None


class _Joined:
    """One placed tree as the `tree` that an optimizer sees, with the parts of each `cut` leaf by its path."""

    def __init__(self, layout: Ownership, placed: PyTree, join: Join) -> None:
        made: dict[int, RowParts] = {}

        def noted(parts: Sequence[Array], axis: int) -> Array | ShapeDtypeStruct | np.ndarray:
            made[id(whole := join(parts, axis))] = RowParts(tuple(parts), axis)
            return whole

        self._layout, self._plain = layout, layout.joined(placed, noted)
        own = hollowed(_own(layout, self._plain))
        # An NNX module need not be a pytree, and then only its variables can be shown.
        self.tree = own if partition(own)[1].count == len(made) else self._plain
        self.cut = {path: made[id(x)] for path, x in by_path(self.tree).items() if len(made[id(x)].parts) > 1}

    def divided(self, result: PyTree) -> PyTree:
        """`result`, with each array that belongs to a cut leaf in parts again."""
        arrays, static = partition(self.tree)
        shapes, paths = [array.shape for array in arrays], by_path(self.tree)

        def is_like(node: PyTree) -> bool:
            if type(node) is not type(self.tree):
                return False
            found, form = partition(node)
            return form == static and [array.shape for array in found] == shapes

        def divide(path: KeyPath, node: PyTree) -> PyTree:
            if is_like(node):
                new = dict(zip(map(id, arrays), partition(node)[0], strict=True))
                old, plain = partition(self._plain)
                return self._layout.apart(plain.fill(new[id(array)] for array in old))
            owner = owner_of(path, paths)
            if owner not in self.cut or not is_array(unmarked(node)):
                return node
            return _cut_like(self.cut[owner], paths[owner].shape, node)

        return jax.tree.map_with_path(divide, result, is_leaf=lambda node: is_frozen(node) or is_like(node))


def _cut_like(rows: RowParts, shape: Shape, leaf: PyTree) -> PyTree:
    """Leading axes are a history, as L-BFGS keeps. Other shapes, such as factored moments, stay whole."""
    if leaf.shape[-len(shape) :] != shape:
        return leaf
    axis = rows.axis + leaf.ndim - len(shape)
    edges = itertools.accumulate((part.shape[rows.axis] for part in rows.parts), initial=0)

    def part(start: int, stop: int) -> PyTree:
        return jax.tree.map(lambda array: lax.slice_in_dim(array, start, stop, axis=axis), leaf)

    return RowParts(tuple(itertools.starmap(part, itertools.pairwise(edges))), axis)


def _own(layout: Ownership, plain: PyTree) -> PyTree:
    return from_plain(reordered(plain, layout.form.orders))


def concatenated(parts: Sequence[Array], axis: int) -> Array | np.ndarray:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts, axis) if isinstance(parts[0], np.ndarray) else lax.concatenate(parts, axis)


def joined_type(parts: Sequence[PyTree], axis: int) -> PyTree:
    if len(parts) == 1:
        return parts[0]
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    return ShapeDtypeStruct(shape, parts[0].dtype, sharding=getattr(parts[0], "sharding", None))
