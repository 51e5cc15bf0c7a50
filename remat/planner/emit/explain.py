"""What a plan keeps, recomputes and tiles, by source line."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from remat._units import show_bytes
from remat.compat.bodies import scan_arity
from remat.display.tables import printable
from remat.graph.costs import eqn_cost
from remat.graph.digests import type_text
from remat.graph.ir import Graph, Op, Value
from remat.graph.primitives import Kind, names_of
from remat.graph.sources import Source, short_name
from remat.loops.arithmetic import loop_options
from remat.planner.options.segments import Translation
from remat.planner.options.tiled import TiledBlock
from remat.planner.solver.options import plain_kept
from remat.planner.solver.segment import Segment
from remat.planner.solver.steps import Nest, Span, Steps, spans_of
from remat.targets.chips import Hardware

KEEP, OFFLOAD, RECOMPUTE, TILE, NEST_LOOP = "keep", "offload", "recompute", "tile", "nest loop"
_VIEWS = names_of(Kind.VIEW) | {"broadcast_in_dim", "iota"}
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


def decisions(block: TiledBlock, steps: Steps, hardware: Hardware) -> tuple[Decision, ...]:
    """One row for each action and source line, the largest first within each action."""
    grouped: dict[tuple[str, str, int], list[Decision]] = {}
    for row in _Walk(block, hardware).steps(steps):
        grouped.setdefault((row.action, row.file, row.line), []).append(row)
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


def notes(block: TiledBlock, steps: Steps) -> tuple[str, ...]:
    """Why the largest whole value was not tiled."""
    whole = [value for value in _values(block, steps) if value.tiles == 1]
    largest = max(whole, key=lambda value: value.size_bytes, default=None)
    if largest is None or largest.type.endswith("[]"):
        return ()
    return (f"The largest untiled value is {largest.type} at {largest.op.source}. {largest.why_whole}",)


def guesses(graph: Graph) -> tuple[str, ...]:
    guessed = sorted({name for op in graph.ops for name in eqn_cost(op.eqn).guessed})
    return (
        (f"The cost of {', '.join(guessed)} is unknown, so a fallback guess stands in.",) if guessed else ()
    )


def floor_causes(block: TiledBlock, steps: Steps, hardware: Hardware) -> list[str]:
    """The lines with the largest working values and the most kept bytes."""
    by_line = {value.op.source: value for value in sorted(_values(block, steps), key=lambda v: v.size_bytes)}
    tiles = {source: f" in {v.tiles} tiles" if v.tiles > 1 else "" for source, v in by_line.items()}
    working = [(v.size_bytes, f"{at}: works on {v.type}{tiles[at]}", at.code) for at, v in by_line.items()]
    rows = [row for row in decisions(block, steps, hardware) if row.action in (KEEP, NEST_LOOP)]
    kept = [(row.size_bytes, f"{Source(row.file, row.line)}: keeps {row.detail}", row.code) for row in rows]
    worst = sorted(working + kept, reverse=True)[:4]
    return [printable(f"{text}, {show_bytes(size)}    {code}".rstrip()) for size, text, code in worst]


@dataclass(frozen=True)
class _Made:
    """A value as a plan makes it: whole, or one of its tiles."""

    op: Op
    type: str
    size_bytes: int
    tiles: int
    why_whole: str


def _values(block: TiledBlock, steps: Steps) -> Iterator[_Made]:
    for span in (s for step in steps for s in spans_of(step)):
        for number, inner in enumerate(span.choice.bodies):
            yield from _values(block.bodies(span.start)[number], inner)
        counts: dict[Value, int] = {}
        for tiles in span.choice.tiles:
            group = block.groups[span.start + tiles.offset]
            counts |= dict.fromkeys(group.ways[tiles.way].sliced.keys() - group.outputs, tiles.count)
        for op in block.graph.ops[span.start : span.stop]:
            for value in () if op.name in _VIEWS else op.outputs:
                count, text = counts.get(value, 1), type_text(block.graph.avals[value])
                yield _Made(op, text, block.size_bytes(value) // count, count, block.why_whole(value))


class _Walk:
    """The rows of some steps, before they are merged by line. A kept value counts once."""

    def __init__(self, block: TiledBlock, hardware: Hardware) -> None:
        self._block, self._hardware = block, hardware
        self._counted: set[Value] = set()

    def steps(self, steps: Steps) -> Iterator[Decision]:
        for step in steps:
            yield from self._nest(step) if isinstance(step, Nest) else self._span(step)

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
            yield _row(KEEP, op, self._type(op), node.derived_bytes)
        yield from self._recomputed(self._ops(span, segment, replayed))
        for tiles in choice.tiles:
            yield from self._tiled(span.start + tiles.offset, tiles.way, tiles.count)

    def _tiled(self, start: int, way: int, count: int) -> Iterator[Decision]:
        block, group = self._block, self._block.groups[start]
        ops = block.graph.ops[start : group.stop]
        largest = max(ops, key=lambda op: (self._result_bytes(op), eqn_cost(op.eqn).flops))
        fused = ", with its gradient" if group.ends_in_loss else ""
        detail = f"{self._type(largest)} in {count} tiles along {group.ways[way].description}{fused}"
        yield _row(TILE, largest, detail, self._result_bytes(largest))
        if not group.ends_in_loss:
            segment = Translation(block, start, group.stop, self._hardware).segment
            yield from self._recomputed(ops[index] for index in sorted(segment.ancestors(segment.needs)))

    def _bodies(self, span: Span) -> Iterator[Decision]:
        block, op, checkpoints = self._block, self._block.graph.ops[span.start], span.choice.checkpoints
        for body, steps in zip(block.bodies(span.start), span.choice.bodies, strict=True):
            trips = body.boundary.trips
            for row in _Walk(body, self._hardware).steps(steps):
                if not (checkpoints and row.action == KEEP):
                    yield dataclasses.replace(row, size_bytes=row.size_bytes * trips, flops=row.flops * trips)
        if checkpoints:
            length, (consts, carries) = op.params["length"], scan_arity(op.eqn)
            loop = next(option for option in loop_options(length) if option.checkpoints == checkpoints)
            held = loop.carries_held * sum(map(block.size_bytes, op.inputs[consts : consts + carries]))
            detail = f"{loop.carries_held} carries for {length} steps"
            yield _row(NEST_LOOP, op, detail, held, round(loop.replays * self._flops(op)))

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
                yield _row(action, op, "its derivative's own values", size)
            elif size and value not in self._counted:
                self._counted.add(value)
                op = graph.producers.get(value) or next(op for op in graph.ops[start:] if value in op.inputs)
                yield _row(action, op, type_text(graph.avals[value]), size)

    def _recomputed(self, ops: Iterable[Op]) -> Iterator[Decision]:
        return (_row(RECOMPUTE, op, "", 0, flops) for op in ops if (flops := self._flops(op)))

    def _type(self, op: Op) -> str:
        return "".join(type_text(self._block.graph.avals[value]) for value in op.outputs[:1])

    def _flops(self, op: Op) -> int:
        return eqn_cost(op.eqn).flops // self._block.shards(op)

    def _result_bytes(self, op: Op) -> int:
        return sum(map(self._block.size_bytes, op.outputs))


def _row(action: str, op: Op, detail: str, size_bytes: int, flops: int = 0) -> Decision:
    source = op.source
    return Decision(action, short_name(source.file), source.line, source.code, detail, size_bytes, flops)
