"""A block with the groups of ops that a plan may run in tiles. Steps number the ops of this form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from remat.graph.ir import Value
from remat.graph.toolkit import bodies_of
from remat.planner.cost.block import Block
from remat.planner.solver.steps import Steps, Tiles, spans_of
from remat.planner.tiling import Group, Tilings, find_groups
from remat.planner.tiling.nests import Nesting, Surroundings, TiledLine, why_whole

# Tiling looks at values of at least this share of the largest.
_TILEABLE_SHARE = 1 / 256
_LEAST_TILEABLE_BYTES = 4096


@dataclass(frozen=True, eq=False)
class TiledBlock(Block):
    """`tilings` is None if tiling is turned off, or if the graph is in nests that tile these `lines`."""

    tilings: Tilings | None = None
    lines: Sequence[TiledLine] = ()
    limit_bytes: int = 0
    _bodies: dict[int, tuple[TiledBlock, ...]] = field(default_factory=dict)

    @cached_property
    def groups(self) -> dict[int, Group]:
        """By first op. One with a MUST_ choice is left out: its loop would replay, or skip a replay."""
        found = self.tilings.groups if self.tilings else ()
        return {g.start: g for g in found if not any(map(self.must, self.graph.ops[g.start : g.stop]))}

    def bodies(self, index: int) -> tuple[TiledBlock, ...]:
        if index not in self._bodies:
            op, tile = self.graph.ops[index], self.tilings is not None
            bodies = (tiled(self.inside(op, body), tile) for body in bodies_of(op))
            self._bodies[index] = tuple(
                replace(body, lines=self.lines, limit_bytes=self.limit_bytes) for body in bodies
            )
        return self._bodies[index]

    def pieces(self, start: int, stop: int, tiles: Sequence[Tiles]) -> Iterator[tuple[int, Tiles | None]]:
        """The index of each lone op in a run, and of the first op of each group that `tiles` names."""
        by_start, index = {start + each.offset: each for each in tiles}, start
        while index < stop:
            yield index, by_start.get(index)
            index = self.groups[index].stop if index in by_start else index + 1

    def ends_in_loss(self, start: int, tiles: Sequence[Tiles]) -> bool:
        """Whether one of a run's tiled groups has the loss in its loop."""
        return any(self.groups[start + each.offset].ends_in_loss for each in tiles)

    def reduces_on_each_trip(self, steps: Steps) -> bool:
        """Whether a tiled group adds up a gradient across devices within its loop."""

        def axes(values: Iterable[Value]) -> set[str]:
            return {name for value in values for split in self.splits[value] for name, _ in split}

        for span in spans_of(*steps):
            bodies = self.bodies(span.start) if span.choice.bodies else ()
            if any(map(TiledBlock.reduces_on_each_trip, bodies, span.choice.bodies)):
                return True
            for tiles in span.choice.tiles:
                group = self.groups[span.start + tiles.offset]
                sliced = group.ways[tiles.way].sliced
                moving = self.active.intersection(self.inputs_of(group.start, group.stop))
                if any(axes(sliced) - axes([value]) for value in moving):
                    return True
        return False

    def why_whole(self, value: Value) -> str:
        """Why a plan that leaves `value` whole does not tile it."""
        if self.lines:
            is_small = self.size_bytes(value) <= self.limit_bytes
            return "It is no larger than a tile." if is_small else why_whole(self.graph, value)
        if self.tilings is None:
            return "Tiling is turned off."
        if any(value in way.sliced for group in self.groups.values() for way in group.ways):
            return "It can be tiled, but that was not the cheapest way to meet the budget."
        return self.tilings.refusals.get(
            value, "No part of the graph around it is both separable and worth a loop."
        )


def tiled(block: Block, tile: bool) -> TiledBlock:
    graph, tilings = block.graph, None
    if tile:
        largest = max((graph.size_bytes(value) for op in graph.ops for value in op.outputs), default=0)
        tilings = find_groups(
            graph,
            loss=block.boundary.loss,
            is_sharded=lambda value, axis: value < len(block.splits) and bool(block.splits[value][axis]),
            min_bytes=max(int(largest * _TILEABLE_SHARE), _LEAST_TILEABLE_BYTES),
        )
        graph = tilings.graph
    return TiledBlock(graph, block.musts, block.boundary, block.known_residuals, tilings)


def in_nests(block: Block, limit_bytes: int) -> TiledBlock:
    boundary, nesting = block.boundary, Nesting(limit_bytes)
    graph = nesting.of(block.graph, Surroundings(boundary.varied, boundary.splits, block.musts))
    return TiledBlock(
        graph, block.musts, boundary, block.known_residuals, None, nesting.notes.lines, limit_bytes
    )
