"""Where to cut a block into segments: between its matmuls, where few bytes cross.

What crosses a cut is kept, and within a segment the solver is free. No architecture is recognised by pattern.
Between each two *anchors*, which are matmuls if there are any, the narrowest place is a candidate. It is
dropped if it lies in a *hump*, with narrower places close by on both sides. So a transformer is cut on its
residual stream:

    | qkv . scores . values . out | up . down | qkv ...          | is a cut, and . a place in a hump
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from remat.compat.jaxprs import inner_eqns, op_name
from remat.graph.costs import eqn_cost
from remat.graph.ir import Value
from remat.graph.toolkit import REBUILDABLE
from remat.planner.options.tiled import TiledBlock
from remat.planner.trace.musts import Must
from remat.planner.trace.normalise import inner_musts

_WIDEST_HUMP = 12  # in anchors; attention with separate projections, or a gated MLP, stays whole
_MARGIN = 1.25
_MOST_SEGMENTS = 512
_LEAST_FINE_CUTS = 8  # more than a normalisation and an activation give


@dataclass(frozen=True)
class _Gap:
    """A place for a cut, before op number `position`, and the values that would cross it."""

    position: int
    live: frozenset[Value]


def segment_bounds(block: TiledBlock, *, finely: bool = False) -> list[tuple[int, int]]:
    """The (start, stop) of each segment. `finely` also cuts the short stretches that have no matmul."""
    ops = block.graph.ops
    liveness = _Liveness(block)
    forced = {0, len(ops)}
    forced.update(p for index in range(len(ops)) if stands_alone(block, index) for p in (index, index + 1))
    forced.update(
        p for group in block.groups.values() if group.ends_in_loss for p in (group.start, group.stop)
    )
    forced.update(p for p in range(1, len(ops)) if ops[p].mesh != ops[p - 1].mesh and liveness.allowed[p])
    matmuls = [index for index, op in enumerate(ops) if eqn_cost(op.eqn).matmul_flops]
    cuts: list[int] = []
    for start, stop in itertools.pairwise(sorted(forced)):
        coarse = [start, *liveness.cuts(start, stop, matmuls), stop]
        for first, last in itertools.pairwise(coarse):
            # A long stretch with no matmuls, as in a simulation, is cut at its nonlinear ops instead.
            fine = liveness.cuts(first, last, _keeping_much(block, first, last))
            cuts += [first, *(fine if finely or len(fine) >= _LEAST_FINE_CUTS else ())]
    stride = -(-len(cuts) // _MOST_SEGMENTS) or 1
    return list(itertools.pairwise(sorted(forced.union(cuts[::stride]))))


def stands_alone(block: TiledBlock, index: int) -> bool:
    """Whether an op is a segment by itself: it must run only once, or has much to plan inside it."""
    op = block.graph.ops[index]
    if op.has_side_effects:
        return True
    if op.name not in REBUILDABLE or any(g.start <= index < g.stop for g in block.groups.values()):
        return False
    residuals = block.residuals(op)
    own_bytes = sum(block.graph.size_bytes(value) for value in op.outputs)
    return (
        bool(inner_musts(op))
        or any(op_name(eqn) == "checkpoint" for eqn in inner_eqns(op.eqn))  # which hides what the body needs
        or residuals.private_bytes > own_bytes
        or (op.name == "shard_map" and residuals.private_bytes > 0)
    )


def _keeping_much(block: TiledBlock, start: int, stop: int) -> list[int]:
    """The ops whose derivatives read a value of about the largest size that any of them reads."""
    sizes = [
        max(map(block.price_bytes, block.read_backward(op)), default=0) for op in block.graph.ops[start:stop]
    ]
    least = max(sizes) / 4
    return [index for index, size in enumerate(sizes, start) if size > least]


class _Liveness:
    """Which values are live before each op."""

    def __init__(self, block: TiledBlock) -> None:
        self._block, graph = block, block.graph
        born = dict.fromkeys(graph.inputs, 0) | {
            v: i for i, op in enumerate(graph.ops, 1) for v in op.outputs
        }
        lives = [(v, first, block.last_use.get(v, -1)) for v, first in born.items() if v not in block.free]
        self._values, self._first, self._last = np.array(lives, np.int64).reshape(-1, 3).T
        self._crossing_bytes = self._summed([block.size_bytes(int(value)) for value in self._values])
        # What crosses a cut is kept, so a value that must be recomputed should not.
        self._marked = self._summed([block.musts.get(int(v)) is Must.RECOMPUTE for v in self._values]) > 0
        self.allowed = np.ones(len(graph.ops) + 1, bool)
        for group in block.groups.values():
            self.allowed[group.start + 1 : group.stop] = False

    def _summed(self, weights: Sequence[int]) -> np.ndarray:
        """For each position, the total weight of the values that are live there."""
        changes = np.zeros(len(self._block.graph.ops) + 2, np.int64)
        live = self._first <= self._last
        np.add.at(changes, self._first[live], np.array(weights, np.int64)[live])
        np.subtract.at(changes, self._last[live] + 1, np.array(weights, np.int64)[live])
        return np.cumsum(changes)

    def cuts(self, start: int, stop: int, anchors: Sequence[int]) -> list[int]:
        """The narrowest place between each two anchors, unless it lies inside a hump such as attention."""
        inside = [index for index in anchors if start <= index < stop]
        gaps = [self._gap(position) for position in (start, *self._narrowest(inside), stop)]
        return [gaps[i].position for i in range(1, len(gaps) - 1) if not self._in_hump(gaps, i)]

    def _narrowest(self, anchors: Sequence[int]) -> Iterator[int]:
        for before, after in itertools.pairwise(anchors):
            if places := [p for p in range(before + 1, after + 1) if self.allowed[p]]:
                yield min(places, key=lambda p: (self._marked[p], self._crossing_bytes[p]))

    def _gap(self, position: int) -> _Gap:
        live = self._values[(self._first <= position) & (position <= self._last)]
        return _Gap(position, frozenset(live.tolist()))

    def _in_hump(self, gaps: Sequence[_Gap], index: int) -> bool:
        here = gaps[index]
        before = range(index - 1, max(-1, index - _WIDEST_HUMP), -1)
        after = range(index + 1, min(len(gaps), index + _WIDEST_HUMP))
        left = next((i for i in before if self._is_wider(here, gaps[i])), None)
        right = next((i for i in after if self._is_wider(here, gaps[i])), None)
        if left is None or right is None or right - left > _WIDEST_HUMP:
            return False
        # The wide middle of a plain chain is no hump: there, one value carries everything across.
        ahead = gaps[min(left + _WIDEST_HUMP, len(gaps) - 1)].live & gaps[right].live
        least = self._bytes(gaps[right].live - here.live) / 2
        carriers = [value for value in here.live - ahead if self._block.gradient_bytes(value) > least]
        return right - left == 2 or len(carriers) > 1

    def _is_wider(self, a: _Gap, b: _Gap) -> bool:
        """Values that cross both, such as long skip connections, do not count."""
        return self._bytes(a.live - b.live) > _MARGIN * self._bytes(b.live - a.live)

    def _bytes(self, values: frozenset[Value]) -> int:
        return sum(map(self._block.size_bytes, values))
