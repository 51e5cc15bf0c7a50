"""What tiling offers the planner."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from remat.graph.axes import Separation
from remat.graph.ir import Graph, Op, Value

MOST_TILES = 1024


@dataclass(frozen=True, eq=False)
class RowSpan:
    """Rows over which the loop has the same `results` to make. Only `x[1:]` and its like give several."""

    rows: range
    results: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Way:
    """An axis along which a group was proved separable.

    `description` names it in the group's largest value. `sliced` gives the axis of each value that shrinks
    with the tile, inputs and outputs included. The `summed` outputs are added over tiles. The `hoisted` ops
    lack the axis, and run once before the loop.
    """

    length: int
    description: str
    sliced: Mapping[Value, int]
    summed: tuple[Value, ...]
    hoisted: tuple[Op, ...]
    spans: tuple[RowSpan, ...]
    separation: Separation

    def tile_counts(self) -> tuple[int, ...]:
        """Rising tile counts, about one per doubling."""
        return tile_counts(self.length)


@dataclass(frozen=True, eq=False)
class Group:
    """The ops `start` to `stop` of a graph, built around the value `largest`.

    `outputs` are read after the group. If it ends in the loss, the ops from `tail` on follow the loop, and
    `loss` is an affine function of the loop's results.
    """

    start: int
    stop: int
    largest: Value
    outputs: tuple[Value, ...]
    ways: tuple[Way, ...]
    tail: int
    loss: Value | None

    @property
    def ends_in_loss(self) -> bool:
        return self.loss is not None


@dataclass(frozen=True, eq=False)
class Tilings:
    """A graph reordered so that each group is contiguous.

    `refusals` tells the user why each large value outside the groups stays whole, largest first.
    """

    graph: Graph
    groups: tuple[Group, ...]
    refusals: Mapping[Value, str]


@functools.lru_cache(maxsize=256)
def tile_counts(length: int) -> tuple[int, ...]:
    """Near each power of two, the count whose equal tiles cover `length` rows with the least to spare.

    >>> tile_counts(12), tile_counts(100), tile_counts(61)
    ((2, 3, 4, 6, 12), (2, 4, 10, 20, 25, 50, 100), (2, 3, 7, 21, 31, 61))
    """
    if length <= 16:
        divisors = {count for count in range(2, length + 1) if length % count == 0}
        if len(divisors) > 1:
            return tuple(sorted(divisors))
    counts = {length} if length <= MOST_TILES else set()
    for power in range(1, min(length, MOST_TILES).bit_length()):
        near = range(math.ceil(0.75 * 2**power), min(3 * 2 ** (power - 1), length + 1, MOST_TILES + 1))
        best = min(near, key=lambda count: (-length % count, abs(count - 2**power)))
        counts.add(math.ceil(length / math.ceil(length / best)))
    return tuple(sorted(counts))
