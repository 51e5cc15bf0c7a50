"""What a plan keeps, recomputes and tiles, by source line."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from remat._units import show_bytes, show_flops
from remat.compat.bodies import scan_arity
from remat.display.tables import Column, Table, shortened
from remat.graph.costs import eqn_cost
from remat.graph.digests import type_text
from remat.graph.ir import Graph, Op, Value
from remat.graph.sources import Source, modules_in, short_name, source_in, stack_of
from remat.loops.arithmetic import loop_options
from remat.planner.options.replays import replay_of
from remat.planner.options.segments import Translation
from remat.planner.options.tiled import TiledBlock
from remat.planner.solver.options import plain_kept
from remat.planner.solver.segment import Segment
from remat.planner.solver.steps import Nest, Span, Steps
from remat.planner.tiling.nests import TiledLine
from remat.targets.chips import Hardware

KEEP, OFFLOAD, RECOMPUTE, TILE, NEST_LOOP = "keep", "offload", "recompute", "tile", "nest loop"
_ROWS_PER_ACTION = 12
_BYTES = {"Held": (KEEP, NEST_LOOP), "On host": (OFFLOAD,), "Avoided": (TILE,)}
_ORDER = (TILE, NEST_LOOP, KEEP, OFFLOAD, RECOMPUTE)


@dataclass(frozen=True)
class Decision:
    """What a plan does with the values of one source line. Figures are estimates, per device."""

    action: str
    file: str
    line: int
    code: str
    detail: str
    size_bytes: int
    flops: int
    module: str = ""


def decisions(block: TiledBlock, steps: Steps, hardware: Hardware) -> tuple[Decision, ...]:
    """One row for each action, source line and module, the largest first within each action."""
    grouped: dict[tuple[str, str, int, str], list[Decision]] = {}
    for row in (*(walk := _Walk(block, hardware)).steps(steps), *map(walk.loop, block.lines)):
        grouped.setdefault((row.action, row.file, row.line, row.module), []).append(row)
    merged = (
        dataclasses.replace(
            max(rows, key=lambda row: row.size_bytes),
            size_bytes=sum(row.size_bytes for row in rows),
            flops=sum(row.flops for row in rows),
        )
        for rows in grouped.values()
    )
    shown = (row for row in merged if row.size_bytes or row.flops)
    return tuple(sorted(shown, key=lambda row: (_ORDER.index(row.action), -row.flops, -row.size_bytes)))


def decision_table(title: str, rows: Sequence[Decision], notes: Sequence[str]) -> Table:
    """Bytes have three columns: held on the device, held on the host, and never made whole."""

    def figures(action: str, same: Sequence[Decision]) -> list[str]:
        size, flops = sum(row.size_bytes for row in same), sum(row.flops for row in same)
        sizes = [show_bytes(size) if size and action in actions else "" for actions in _BYTES.values()]
        return [*sizes, show_flops(flops) if flops else ""]

    cells = []
    for action in dict.fromkeys(row.action for row in rows):
        same = [row for row in rows if row.action == action]
        for row in same[:_ROWS_PER_ACTION]:
            line = str(Source(row.file, row.line))
            cells.append([action, line, *figures(action, [row]), row.module, row.detail, shortened(row.code)])
        if rest := same[_ROWS_PER_ACTION:]:
            cells.append([action, f"{len(rest)} more", *figures(action, rest), "", "", ""])
    columns: list[str | Column] = ["Action", "Line", *(Column(name, "right") for name in (*_BYTES, "FLOPs"))]
    columns += ["Module", "Largest value", Column("Code", is_code=True)]
    return Table(title, columns, cells, notes).without_empty_columns()


def guesses(graph: Graph) -> tuple[str, ...]:
    guessed = sorted({name for op in graph.ops for name in eqn_cost(op.eqn).guessed})
    return (
        (f"The cost of {', '.join(guessed)} is unknown, so a fallback guess stands in.",) if guessed else ()
    )


def sharding_notes(devices: int, collectives: Sequence[tuple[str, int]] | None) -> tuple[str, ...]:
    """What a reader must know of figures for several devices. `collectives` is None if they are unknown."""
    if devices < 2:
        return ()
    note = f"All bytes and FLOPs are per device, of {devices}. Shapes are those of whole arrays."
    counts = ", ".join(f"{count} {kind}" for kind, count in collectives or ()) or "none"
    return (note,) if collectives is None else (note, f"Collectives in each step, as compiled: {counts}.")


def _flops(block: TiledBlock, op: Op) -> int:
    return eqn_cost(op.eqn).flops // block.shards(op)


class _Walk:
    """The rows of some steps, before they are merged by line. A kept value counts once.

    `outer` are the loops and calls round the block, whose frames its own ops lack.
    """

    def __init__(self, block: TiledBlock, hardware: Hardware, outer: tuple[JaxprEqn, ...] = ()) -> None:
        self._block, self._hardware, self._outer = block, hardware, outer
        self._counted: set[Value] = set()

    def steps(self, steps: Steps) -> Iterator[Decision]:
        for step in steps:
            yield from self._nest(step) if isinstance(step, Nest) else self._span(step)

    def loop(self, line: TiledLine) -> Decision:
        walk = _Walk(self._block, self._hardware, line.outer)
        return walk._row(TILE, line.op, line.detail, line.size_bytes, line.flops)

    def _nest(self, nest: Nest) -> Iterator[Decision]:
        whole = Translation(self._block, nest.start, nest.stop, self._hardware)
        inputs = [slot for slot in range(len(whole.values)) if slot not in whole.segment.producers]
        yield from self._kept(KEEP, nest.start, whole, inputs)
        for span in nest.spans:
            yield from (row for row in self._span(span) if row.action != KEEP)
        last = nest.spans[-1]
        yield from self._recomputed(self._block.graph.ops[nest.start : last.start])
        segment = self._translated(last).segment
        refilled = segment.ancestors(segment.kept(segment.replayed(last.choice)))
        yield from self._recomputed(self._ops(last, segment, refilled))

    def _span(self, span: Span) -> Iterator[Decision]:
        if span.choice.bodies:
            yield from self._bodies(span)
            return
        choice, translated = span.choice, self._translated(span)
        segment, replayed = translated.segment, translated.segment.replayed(choice)
        kept = segment.kept(replayed) if choice.region else plain_kept(segment)
        away = {v for node in segment.nodes if node.offset in choice.offloaded for v in node.outputs}
        away.update(choice.offloaded_inputs)
        yield from self._kept(OFFLOAD, span.start, translated, kept & away)
        yield from self._kept(KEEP, span.start, translated, kept - away)
        for node in () if choice.region else segment.nodes:
            op = self._block.graph.ops[span.start + node.offset]
            yield self._row(KEEP, op, self._type(op), node.derived_bytes)
        yield from self._recomputed(self._ops(span, segment, replayed))
        for tiles in choice.tiles:
            yield from self._tiled(span.start + tiles.offset, tiles.way, tiles.count)

    def _tiled(self, start: int, way: int, count: int) -> Iterator[Decision]:
        block, group = self._block, self._block.groups[start]
        ops = block.graph.ops[start : group.stop]
        largest = max(ops, key=lambda op: (self._result_bytes(op), eqn_cost(op.eqn).flops))
        fused = ", with its gradient" if group.ends_in_loss else ""
        detail = f"{self._type(largest)} in {count} tiles along {group.ways[way].description}{fused}"
        yield self._row(TILE, largest, detail, self._result_bytes(largest))
        if not group.ends_in_loss:
            segment = Translation(block, start, group.stop, self._hardware).segment
            yield from self._recomputed(ops[index] for index in sorted(segment.ancestors(segment.needs)))

    def _bodies(self, span: Span) -> Iterator[Decision]:
        block, op, checkpoints = self._block, self._block.graph.ops[span.start], span.choice.checkpoints
        if away := [op.inputs[port] for port in span.choice.offloaded_inputs]:
            largest, size = max(away, key=block.size_bytes), sum(map(block.size_bytes, away))
            detail = type_text(block.graph.avals[largest])
            yield self._row(OFFLOAD, op, detail, op.params["length"] * size, self._flops(op))
        for body, steps in zip(block.bodies(span.start), span.choice.bodies, strict=True):
            trips = body.boundary.trips
            for row in _Walk(body, self._hardware, (*self._outer, *op.callers, op.eqn)).steps(steps):
                if not ((checkpoints or away or span.choice.with_gradient) and row.action == KEEP):
                    yield dataclasses.replace(row, size_bytes=row.size_bytes * trips, flops=row.flops * trips)
        if span.choice.with_gradient:
            size = sum(map(block.gradient_bytes, set(op.inputs)))
            yield self._row(KEEP, op, "gradients made in the loop", size)
        if checkpoints:
            length, (consts, carries) = op.params["length"], scan_arity(op.eqn)
            loop = next(option for option in loop_options(length) if option.checkpoints == checkpoints)
            held = loop.carries_held * sum(map(block.size_bytes, op.inputs[consts : consts + carries]))
            detail = f"{loop.carries_held} carries for {length} steps"
            flops = (loop.replays - 1) * self._flops(op) + length * replay_of(body, _flops).cost
            yield self._row(NEST_LOOP, op, detail, held, flops)

    def _translated(self, span: Span) -> Translation:
        return Translation(self._block, span.start, span.stop, self._hardware, span.choice.tiles)

    def _ops(self, span: Span, segment: Segment, nodes: Iterable[int]) -> Iterator[Op]:
        starts = [*(span.start + node.offset for node in segment.nodes), span.stop]
        for index in sorted(nodes):
            yield from self._block.graph.ops[starts[index] : starts[index + 1]]

    def _kept(
        self, action: str, start: int, translated: Translation, slots: Iterable[int]
    ) -> Iterator[Decision]:
        segment, graph = translated.segment, self._block.graph
        for slot in sorted(slots):
            value, size = translated.values[slot], segment.slots[slot].price_bytes
            if value is None:
                op = graph.ops[start + segment.nodes[segment.producers[slot]].offset]
                yield self._row(action, op, "its derivative's own values", size)
            elif size and value not in self._counted:
                self._counted.add(value)
                op = graph.producers.get(value) or next(op for op in graph.ops[start:] if value in op.inputs)
                yield self._row(action, op, type_text(graph.avals[value]), size)

    def _recomputed(self, ops: Iterable[Op]) -> Iterator[Decision]:
        return (self._row(RECOMPUTE, op, "", 0, flops) for op in ops if (flops := self._flops(op)))

    def _type(self, op: Op) -> str:
        return "".join(type_text(self._block.graph.avals[value]) for value in op.outputs[:1])

    def _flops(self, op: Op) -> int:
        return _flops(self._block, op)

    def _result_bytes(self, op: Op) -> int:
        return sum(map(self._block.size_bytes, op.outputs))

    def _row(self, action: str, op: Op, detail: str, size_bytes: int, flops: int = 0) -> Decision:
        at = source_in(stack := stack_of((*self._outer, *op.callers, op.eqn)))
        return Decision(
            action, short_name(at.file), at.line, at.code, detail, size_bytes, flops, modules_in(stack)
        )
