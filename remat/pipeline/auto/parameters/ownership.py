"""Which stage owns each parameter. Every value has one owner, so an optimizer sees it once.

*Placed* parameters are the user's tree once per stage, with None for the arrays of other stages. Each array
there is a *piece*: a whole leaf, or some rows of a stacked one.

    the user's    {"embed": e, "layers": w}
    placed        [{"embed": e, "layers": w[:3]}, {"embed": None, "layers": w[3:]}]
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.tree_util import PyTreeDef

from remat._types import PyTree
from remat.pipeline.auto.parameters.abstract import AbstractTree, ArrayOrType
from remat.pipeline.auto.parameters.stacks import Slicing
from remat.trees.marks import is_array, is_frozen, unmarked

Join: TypeAlias = Callable[[Sequence[PyTree], int], ArrayOrType | np.ndarray]


class Holding(NamedTuple):
    """One of the user's arrays, or some `rows` of it along `axis`."""

    leaf: int
    axis: int = 0
    rows: range | None = None

    def of(self, array: ArrayOrType) -> ArrayOrType:
        if self.rows is None:
            return array
        if isinstance(array, ShapeDtypeStruct):
            shape = (*array.shape[: self.axis], len(self.rows), *array.shape[self.axis + 1 :])
            return ShapeDtypeStruct(shape, array.dtype, sharding=array.sharding, weak_type=array.weak_type)
        return array[(slice(None),) * self.axis + (slice(self.rows.start, self.rows.stop),)]


@dataclass(frozen=True, eq=False)
class Ownership:
    """It is chosen for one batch and kept for all others, so that placed parameters stay valid.

    Attributes:
        slicings: How the stacked leaves are cut, by their position among the arrays of `form`.
        owners: The stage of each of `pieces`.
        marks: Where the stages meet. See `CutPoint`.
    """

    form: AbstractTree
    slicings: Mapping[int, Slicing]
    owners: tuple[int, ...]
    marks: tuple[int, ...]

    @cached_property
    def pieces(self) -> list[Holding]:
        return list(pieces_of(self.form, self.slicings))

    @cached_property
    def owned(self) -> list[list[int]]:
        """For each stage, the positions of its pieces."""
        stages = range(len(self.marks) + 1)
        return [[i for i, owner in enumerate(self.owners) if owner == stage] for stage in stages]

    @cached_property
    def of_params(self) -> Ownership:
        """This without any state that comes as a value. That is not placed, but divided for each step."""
        form = self.form.without_state()
        slicings = {leaf: slicing for leaf, slicing in self.slicings.items() if leaf < len(form.avals)}
        return Ownership(form, slicings, self.owners[: len([*pieces_of(form, slicings)])], self.marks)

    def suits(self, form: AbstractTree) -> bool:
        """Whether `form` has the same arrays as ours, whatever their dtypes and its other leaves."""
        shapes = ([aval.shape for aval in each.avals] for each in (form, self.form))
        return form.paths == self.form.paths and next(shapes) == next(shapes)

    def name(self, position: int) -> str:
        leaf, axis, rows = self.pieces[position]
        index = f"[{':, ' * axis}{rows.start}:{rows.stop}]" if rows else ""
        return f"params{self.form.paths[leaf]}{index}"

    def apart(self, tree: PyTree) -> list[PyTree]:
        """The inverse of `joined`."""
        slots, treedef = _slots(tree)
        trees = []
        for owned in self.owned:
            own = [None if is_array(slot) or is_frozen(slot) else slot for slot in slots]
            for piece in (self.pieces[position] for position in owned):
                index = self._slot_of[piece.leaf]
                own[index] = jax.tree.map(piece.of, slots[index])
            trees.append(treedef.unflatten(own))
        return trees

    def read(self, trees: PyTree) -> list[PyTree] | None:
        """The pieces in placed `trees`, with their frozen marks. None if `trees` is something else."""
        if type(trees) not in (list, tuple) or len(trees) != len(self.owned):
            return None
        stages, treedefs = zip(*map(_slots, trees), strict=True)
        # With one stage, a tuple round the placed list has the right length and leaves too, but more nodes.
        if any(_size(treedef) != _size(self._own[1]) for treedef in treedefs):
            return None
        homes = zip(self.pieces, self.owners, strict=True)
        found = [stages[stage][self._slot_of[piece.leaf]] for piece, stage in homes]
        pairs = zip(arrays := list(map(unmarked, found)), self._types, strict=True)
        is_right = all(leaf is None or getattr(leaf, "shape", None) == aval.shape for leaf, aval in pairs)
        count = sum(is_array(unmarked(slot)) for slots in stages for slot in slots)
        return found if is_right and count == sum(leaf is not None for leaf in arrays) else None

    def joined(self, trees: Sequence[PyTree], join: Join) -> PyTree:
        """The one tree of which `trees` are the stages. `join(parts, axis)` puts a leaf together."""
        found = self.read(trees)
        assert found is not None
        slots, treedef = _slots(trees[0])
        for index, leaf in zip(self._slot_of, self.leaves(dict(enumerate(found)), join), strict=True):
            slots[index] = leaf
        return treedef.unflatten(slots)

    def leaves(self, found: Mapping[int, PyTree], join: Join) -> Iterator[PyTree]:
        """The arrays that these pieces make up. They go by position, and in order."""
        for _, group in itertools.groupby(found, lambda position: self.pieces[position].leaf):
            axis = self.pieces[(positions := list(group))[0]].axis
            yield jax.tree.map(lambda *parts, axis=axis: join(parts, axis), *map(found.get, positions))

    @cached_property
    def _types(self) -> list[ArrayOrType]:
        return [piece.of(self.form.avals[piece.leaf]) for piece in self.pieces]

    @cached_property
    def _slot_of(self) -> list[int]:
        return [index for index, slot in enumerate(self._own[0]) if is_array(unmarked(slot))]

    @cached_property
    def _own(self) -> tuple[list[PyTree], PyTreeDef]:
        return _slots(self.form.static.fill(self.form.avals))


def pieces_of(form: AbstractTree, slicings: Mapping[int, Slicing]) -> Iterator[Holding]:
    for leaf in range(len(form.avals)):
        if slicing := slicings.get(leaf):
            yield from (Holding(leaf, slicing.axis, range(*span)) for span in slicing.spans())
        else:
            yield Holding(leaf)


def _size(treedef: PyTreeDef) -> tuple[int, int]:
    return treedef.num_leaves, treedef.num_nodes


def _slots(tree: PyTree) -> tuple[list[PyTree], PyTreeDef]:
    """Flatten with None as a leaf, so that every stage's tree has one structure."""
    return jax.tree.flatten(tree, is_leaf=lambda node: node is None or is_frozen(node))
