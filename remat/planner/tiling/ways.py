"""The axes along which some ops can run as a loop, best first."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from remat._types import Shape
from remat.compat.jaxprs import inner_eqns, op_name
from remat.graph.axes import Cut, Mixing, Separation
from remat.graph.ir import Op, Value, is_inexact
from remat.graph.primitives import Kind
from remat.graph.toolkit import needed_ops
from remat.planner.tiling.draft import Draft
from remat.planner.tiling.groups import RowSpan, Way


@dataclass(frozen=True, eq=False)
class LoopOps:
    """Ops that might run as a loop to make `results` without ever holding `seed` whole."""

    seed: Value
    large: Collection[Value]
    copies: Sequence[Op]
    members: Sequence[Op]
    results: Sequence[Value]

    @property
    def ops(self) -> list[Op]:
        return [*self.copies, *self.members]


def find_ways(draft: Draft, loop: LoopOps, is_sharded: Callable[[Value, int], bool]) -> tuple[Way, ...] | str:
    """Every provable way, or a sentence on why there is none."""
    ways: list[Way] = []
    obstacles: dict[str, list[int]] = defaultdict(list)
    for value, axis in _axes(draft, loop):
        if any(way.separation.cuts.get(value) == Cut(axis) for way in ways):
            continue
        found = draft.prover.separate(loop.ops, [(value, Cut(axis))], optional=set(loop.copies))
        if isinstance(found, Mixing):
            obstacle: str | None = f"{_show(found.op)} {found.reason}"
        elif not (obstacle := _obstacle(draft, loop, found, is_sharded)):
            ways.append(_way(draft, loop, found))
        if obstacle and value == loop.seed:
            obstacles[obstacle].append(axis)
    if not ways:
        clauses = [f"along axis {' or '.join(map(str, axes))}, {why}" for why, axes in obstacles.items()]
        return f"No axis is provably independent: {'; '.join(clauses)}."

    # The same rows may have been reached from two values, at different offsets.
    distinct = {way.description: way for way in ways}
    return tuple(sorted(distinct.values(), key=lambda way: _rank(draft, loop, way)))


def has_custom_vjp(op: Op) -> bool:
    return any(op_name(eqn) == "custom_vjp_call" for eqn in (op.eqn, *inner_eqns(op.eqn)))


def has_backward_rule(op: Op) -> bool:
    """Whether its backward pass may run code that is not linear: a `custom_vjp`'s, or an iterative solver."""
    names = map(op_name, (op.eqn, *inner_eqns(op.eqn)))
    return not {"custom_vjp_call", "custom_linear_solve"}.isdisjoint(names)


def _axes(draft: Draft, loop: LoopOps) -> Iterator[tuple[Value, int]]:
    """The seed's axes, then those that a reshape splits from them or merges them into."""
    reshaped = [v for op in loop.members if op.name == "reshape" for v in op.ports]
    for value in dict.fromkeys([loop.seed, *reshaped]):
        if value in loop.large:
            yield from ((value, axis) for axis, size in enumerate(draft.avals[value].shape) if size > 1)


def _obstacle(
    draft: Draft, loop: LoopOps, found: Separation, is_sharded: Callable[[Value, int], bool]
) -> str | None:
    if loop.seed not in found.cuts or not any(v in found.cuts or v in found.sums for v in loop.results):
        return "it would stay whole"
    if found.after:
        return f"{_show(found.after[0])} needs a total over the axis"
    if effect := next((op for op in loop.members if op.has_side_effects), None):
        return f"{_show(effect)} has side effects"
    for op, split in found.splits.items():
        # A group pulls a cotangent back in parts, or scales it afterwards.
        if why := split.drawback or split.nonlinear:
            return f"{_show(op)} {why}"
        if None in split.outputs:
            return f"only some results of {_show(op)} have the axis"
        for value, cut in zip(op.ports, split.ports, strict=True):
            if isinstance(cut, Cut) and is_sharded(draft.originals.get(value, value), cut.axis):
                return "the axis is sharded"
    return None


def _way(draft: Draft, loop: LoopOps, found: Separation) -> Way:
    made = {value: op for op in loop.members for value in op.outputs}
    rows = {value: found.rows(made[value])[-1] for value in loop.results if made[value] in found.splits}
    bounds = sorted({bound for span in rows.values() for bound in (span.start, span.stop)})
    spans = [
        RowSpan(range(start, stop), results)
        for start, stop in itertools.pairwise(bounds)
        if (results := tuple(value for value, span in rows.items() if start in span))
    ]
    # The compiler cannot fuse a scatter into its readers, so each trip would make all of it.
    once = [*loop.members, *(op for op in loop.copies if op.is_a(Kind.SCATTER))]
    whole = [value for op in once if op not in found.splits for value in op.outputs]
    unshrunk = _read_whole(loop, found).union(*(op.outputs for op in loop.ops))
    cuts = {value: cut for value, cut in found.sliced_wholes().items() if value not in unshrunk}
    return Way(
        length=sum(len(span.rows) for span in spans),
        description=describe(found.cuts[loop.seed], draft.avals[loop.seed].shape),
        sliced={value: cut.axis for value, cut in {**cuts, **found.cuts}.items()},
        summed=found.sums,
        hoisted=needed_ops(loop.ops, whole),
        spans=tuple(spans),
        separation=found,
    )


def _read_whole(loop: LoopOps, found: Separation) -> set[Value]:
    """The values that some op reads whole."""
    return {
        value
        for op in loop.ops
        for port, value in enumerate(op.inputs)
        if op not in found.splits or found.splits[op].inputs[port] is None
    }


def _rank(draft: Draft, loop: LoopOps, way: Way) -> tuple[int, ...]:
    """Least left whole, then least added to on each trip: sums, and the gradients of unsliced inputs."""
    size = draft.graph.size_bytes
    hoisted = [value for op in way.hoisted for value in op.outputs if value in loop.large]
    made = {value for op in loop.ops for value in op.outputs}
    shared = [v for v in _read_whole(loop, way.separation) - made if is_inexact(draft.avals[v])]
    return sum(map(size, hoisted)), sum(map(size, (*shared, *way.summed))), -way.length


def describe(cut: Cut, shape: Shape) -> str:
    rows = len(cut.rows(shape))
    factors = [str(factor) for factor in (cut.outer, rows, cut.inner) if factor > 1]
    part = f"the {rows} of {'x'.join(factors)} in " if len(factors) > 1 else ""
    return f"{part}axis {cut.axis}"


def _show(op: Op) -> str:
    return f"{op.name} at {op.source}"
