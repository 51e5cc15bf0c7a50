"""What a plan tells the user of its nests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jax.extend.core import JaxprEqn

from remat.graph.axes import Cut, Prover, why_not
from remat.graph.costs import eqn_cost
from remat.graph.digests import type_text
from remat.graph.ir import Graph, Op, Value
from remat.graph.partitions import op_shards
from remat.graph.primitives import Kind
from remat.planner.tiling.nests.choosing.passes import Pass
from remat.planner.tiling.nests.choosing.sizes import avoided_bytes
from remat.planner.tiling.nests.choosing.survey import Survey
from remat.planner.tiling.ways import describe


@dataclass(frozen=True)
class TiledLine:
    """A loop, by the op that makes its largest value, within the equations `outer`.

    `flops` are those of the ops in it that an earlier pass has run already. `reread_bytes` are those that
    its `trips` read whole. A tile that `is_square` may be hidden by a mask, and skipped.
    """

    op: Op
    outer: tuple[JaxprEqn, ...]
    detail: str
    size_bytes: int
    flops: int
    trips: int
    reread_bytes: int
    is_square: bool


@dataclass(frozen=True)
class Notes:
    """Where a graph lies: in the user's `outer` equations, and in our `loops`, by their places in `lines`."""

    lines: list[TiledLine] = field(default_factory=list)
    outer: tuple[JaxprEqn, ...] = ()
    loops: tuple[int, ...] = ()
    trips: int = 1

    def in_body(self, op: Op) -> Notes:
        trips = op.params["length"] if op.name == "scan" else 1
        return replace(self, outer=(*self.outer, *op.callers, op.eqn), trips=self.trips * trips)

    def in_loop(self, survey: Survey, loop: Pass, tiles: int, passes: Sequence[Pass]) -> Notes:
        """Note `loop`, which is one of a graph's `passes`, and go into it."""
        step = max(loop.steps, key=lambda s: (avoided_bytes(survey, loop, s), eqn_cost(s.op.eqn).flops))
        cuts = [(value, cut) for value, cut in (*step.makes(), *step.reads()) if isinstance(cut, Cut)]
        value, cut = max(cuts, key=lambda each: survey.size(each[0]))
        runs = [{each.op for each in other.steps} for other in passes]
        done, flops = set[Op]().union(*runs[: passes.index(loop)]), 0
        size = 0 if step.op in done else avoided_bytes(survey, loop, step)
        for op in (each.op for each in loop.steps):
            flops += (op in done) * eqn_cost(op.eqn).flops // op_shards(op, survey.splits)
            done.add(op)

        aval, count, trips = (
            survey.graph.avals[value],
            sum(step.op in ops for ops in runs),
            self.trips * tiles,
        )
        how = f"in {tiles} tiles along {describe(cut, aval.shape)}" + f", in {count} passes" * (count > 1)
        detail = f"{type_text(aval)} {how}"
        if self.loops and (around := self.lines[self.loops[-1]]).op.source == step.op.source:
            # The same value, tiled again: the line of the loop round it tells of both.
            detail, size = around.detail if how in around.detail else f"{around.detail}, and each {how}", 0
            self.lines[self.loops[-1]] = replace(around, detail=detail)
        reread = trips * sum(survey.size(value) for value, cut in loop.reads() if not cut)
        is_square = any(each.op in survey.strips for each in loop.steps)
        size, flops = size * self.trips, flops * self.trips
        self.lines.append(TiledLine(step.op, self.outer, detail, size, flops, trips, reread, is_square))
        return replace(self, loops=(*self.loops, len(self.lines) - 1), trips=trips)


def why_whole(graph: Graph, value: Value) -> str:
    """Why a value of a rewritten graph is not made in tiles."""
    prover, shape = Prover(graph), getattr(graph.avals[value], "shape", ())
    for op in (op for op in graph.ops if value in op.ports and not op.is_a(Kind.REDUCTION)):
        splits = [prover.split(op, op.ports.index(value), Cut(axis)) for axis, n in enumerate(shape) if n > 1]
        if splits and op.name != "scan" and not any(split and not split.drawback for split in splits):
            drawback = next((split.drawback for split in splits if split), None)
            return f"Along every axis, {op.name} at {op.source} {drawback or why_not(op)}."
    return "Every tile needs all of it, or the ops that make and read it share no axis."
