"""Which stage owns each parameter. Every value has one owner, so an optimizer sees it once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax

from remat.graph.ir import Graph, Op
from remat.pipeline.auto.balancing import balance
from remat.pipeline.auto.chain import OpChain
from remat.pipeline.auto.forms import Form
from remat.pipeline.auto.stacks import Slicing, find_stacks, unstacked
from remat.trees.marks import is_array, is_frozen

# A loop that cannot be cut is worth a warning when it holds this many ranks' shares of the work.
_OVERSIZED = 1.75


class Holding(NamedTuple):
    """One of the user's arrays, or some `rows` of it along `axis`."""

    leaf: int
    axis: int = 0
    rows: range | None = None

    def of(self, array: Any) -> Any:
        if self.rows is None:
            return array
        if isinstance(array, jax.ShapeDtypeStruct):
            return array.update(
                shape=(*array.shape[: self.axis], len(self.rows), *array.shape[self.axis + 1 :])
            )
        return array[(slice(None),) * self.axis + (slice(self.rows.start, self.rows.stop),)]


@dataclass(frozen=True, eq=False)
class Ownership:
    """It is chosen for one batch and kept for all others, so that placed parameters stay valid.

    Placed parameters are the user's tree once per stage, with None for the arrays of other stages.

    Attributes:
        slicings: How the stacked leaves are cut, by their position among the arrays of `form`.
        owners: The stage of each of `pieces`.
        marks: Where the stages meet. See `Place`.
        doubts: What the user should know about these cuts.
    """

    form: Form
    slicings: Mapping[int, Slicing]
    owners: tuple[int, ...]
    marks: tuple[int, ...]
    doubts: tuple[str, ...]

    @cached_property
    def pieces(self) -> list[Holding]:
        return list(_pieces(self.form, self.slicings))

    @cached_property
    def owned(self) -> list[list[int]]:
        """For each stage, the positions of its pieces."""
        stages = range(len(self.marks) + 1)
        return [
            [position for position, owner in enumerate(self.owners) if owner == stage] for stage in stages
        ]

    def suits(self, form: Form) -> bool:
        """Whether `form` has the same arrays as ours, whatever their dtypes and its other leaves."""
        shapes = ([aval.shape for aval in each.avals] for each in (form, self.form))
        return form.paths == self.form.paths and next(shapes) == next(shapes)

    def chain(self, graph: Graph, form: Form, terms: int) -> OpChain:
        """The graph of a microbatch, with our pieces as its parameters."""
        return _chain(graph, form, self.slicings, terms)

    def name(self, position: int) -> str:
        leaf, axis, rows = self.pieces[position]
        return f"params{self.form.paths[leaf]}" + (
            f"[{':, ' * axis}{rows.start}:{rows.stop}]" if rows else ""
        )

    def divided(self, arrays: Sequence[Any], form: Form) -> list[Any]:
        """The tree of `arrays`, once per stage."""
        return self.apart(form.static.fill(arrays))

    def apart(self, tree: Any) -> list[Any]:
        """The inverse of `joined`."""
        slots, treedef = _slots(tree)
        trees = []
        for owned in self.owned:
            own = [None if _holds_array(slot) else slot for slot in slots]
            for piece in (self.pieces[position] for position in owned):
                index = self._slot_of[piece.leaf]
                own[index] = jax.tree.map(piece.of, slots[index])
            trees.append(treedef.unflatten(own))
        return trees

    def read(self, trees: Any) -> list[Any] | None:
        """The pieces in placed `trees`, with their frozen marks. None if `trees` is something else."""
        if type(trees) not in (list, tuple) or len(trees) != len(self.owned):
            return None
        stages = [_slots(tree)[0] for tree in trees]
        if any(len(slots) != self._slot_count for slots in stages):
            return None
        found = [
            stages[stage][self._slot_of[p.leaf]] for p, stage in zip(self.pieces, self.owners, strict=True)
        ]
        shapes = (getattr(leaf, "shape", None) for leaf in found)
        pairs = zip(found, shapes, self._shapes, strict=True)
        is_right = all(leaf is None or shape == expected for leaf, shape, expected in pairs)
        count = sum(_holds_array(slot) for slots in stages for slot in slots)
        return found if is_right and count == sum(leaf is not None for leaf in found) else None

    def joined(self, trees: Sequence[Any], join: Callable[[Sequence[Any], int], Any]) -> Any:
        """The one tree of which `trees` are the stages. `join(parts, axis)` puts a leaf together."""
        found = self.read(trees)
        assert found is not None
        slots, treedef = _slots(trees[0])
        for leaf, group in itertools.groupby(zip(self.pieces, found, strict=True), lambda pair: pair[0].leaf):
            pieces, parts = zip(*group, strict=True)
            slots[self._slot_of[leaf]] = jax.tree.map(lambda *xs, axis=pieces[0].axis: join(xs, axis), *parts)
        return treedef.unflatten(slots)

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [piece.of(self.form.avals[piece.leaf]).shape for piece in self.pieces]

    @cached_property
    def _slot_of(self) -> list[int]:
        slots, _ = _slots(self.form.static.fill(self.form.avals))
        return [index for index, slot in enumerate(slots) if _holds_array(slot)]

    @cached_property
    def _slot_count(self) -> int:
        return len(_slots(self.form.static.fill(self.form.avals))[0])


def choose_layout(graph: Graph, form: Form, terms: int, placement: Sequence[int]) -> Ownership:
    """Cut with every layer of a stack apart, and then join the layers that fell to one stage."""
    count = len(form.avals)
    layers = find_stacks(graph, graph.inputs[:count], graph.inputs[count:])
    chain = _chain(graph, form, layers, terms)
    cuts = balance(chain.work_before(), [place.width for place in chain.places], placement)
    marks = tuple(chain.places[cut].mark for cut in cuts)
    readers = zip(_pieces(form, layers), chain.first_readers(chain.edges(marks)), strict=True)
    slicings: dict[int, Slicing] = {}
    owners: list[int] = []
    for leaf, group in itertools.groupby(readers, lambda pair: pair[0].leaf):
        runs = _runs([reader for _, reader in group])
        owners += runs
        if len(runs) > 1:
            slicings[leaf] = Slicing(layers[leaf].axis, (0, *itertools.accumulate(runs.values())))
    loop = chain.large_loop(_OVERSIZED / len(set(placement)))
    return Ownership(form, slicings, tuple(owners), marks, (_uneven(loop),) if loop else ())


def _uneven(loop: Op) -> str:
    return (
        f"The stages are uneven, because the `{loop.name}` at {loop.source} holds much of the work. A loop "
        "is cut only if it is unrolled, or is a `lax.scan` with the layers' weights as `xs`."
    )


def _runs(readers: Sequence[int | None]) -> dict[int, int]:
    """The stages that own a leaf's rows, in row order, and how many each. Unread rows join a neighbour."""
    known = [reader for reader in readers if reader is not None] or [0]
    filled = itertools.accumulate(readers, lambda last, new: last if new is None else new, initial=known[0])
    runs = [(stage or 0, len(list(rows))) for stage, rows in itertools.groupby(list(filled)[1:])]
    # A stage holds one array per leaf, so rows that are read out of order stay together.
    return dict(runs) if len(dict(runs)) == len(runs) else {min(known): len(readers)}


def _pieces(form: Form, slicings: Mapping[int, Slicing]) -> Iterator[Holding]:
    for leaf in range(len(form.avals)):
        if slicing := slicings.get(leaf):
            yield from (Holding(leaf, slicing.axis, range(*span)) for span in slicing.spans())
        else:
            yield Holding(leaf)


def _chain(graph: Graph, form: Form, slicings: Mapping[int, Slicing], terms: int) -> OpChain:
    frozen = form.static.frozen
    trainable = [not frozen[piece.leaf] for piece in _pieces(form, slicings)]
    return OpChain(unstacked(graph, slicings, graph.inputs[len(form.avals) :]), trainable, terms)


def _slots(tree: Any) -> tuple[list[Any], Any]:
    """Flatten with None as a leaf, so that every stage's tree has one structure."""
    return jax.tree.flatten(tree, is_leaf=lambda node: node is None or is_frozen(node))


def _holds_array(slot: Any) -> bool:
    return is_array(slot.value if is_frozen(slot) else slot)
