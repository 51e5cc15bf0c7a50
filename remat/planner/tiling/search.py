"""Dividing a graph into tileable groups, largest value first."""

from __future__ import annotations

import contextlib
import graphlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from remat.graph.axes import without_tables
from remat.graph.ir import Graph, Op, Value
from remat.graph.primitives import Kind
from remat.graph.toolkit import free_values, needed_ops
from remat.planner.tiling.draft import Draft, meshes_of
from remat.planner.tiling.groups import Group, Tilings, Way
from remat.planner.tiling.growth import cluster_around, path_to_loss
from remat.planner.tiling.loop import scales_safely
from remat.planner.tiling.staging import with_staged_reductions
from remat.planner.tiling.ways import LoopOps, find_ways, has_custom_vjp

_NO_BOUNDARY = "The values around it are about as large, so a loop over tiles would save little."
_INTERLEAVED = "Its ops are interleaved with side effects, or with those of another tiled part."
_TWO_MESHES = "A loop round it would begin and end on different meshes, as at the edge of auto_axes."
_RANDOM = "It is made of random bits, which only nests of loops draw a tile at a time."
_PASSIVE = "It is made from integers or constants alone, and no tiled part can make it piece by piece."
_VIEW = "It is an argument of the function, rearranged or cast."
_RECOMPUTED_VJP = "A function with a custom_vjp rule is tiled only in a part that ends in the loss."


@dataclass(frozen=True, eq=False)
class _ProvedLoop:
    """A proved loop, and the ops of the draft that it and its `tail` stand for."""

    loop: LoopOps
    ways: tuple[Way, ...]
    replaces: frozenset[Op]
    tail: Sequence[Op] = ()
    loss: Value | None = None

    @property
    def ops(self) -> list[Op]:
        return [*self.loop.ops, *self.tail]


def find_groups(
    graph: Graph,
    *,
    loss: Value | None,
    is_sharded: Callable[[Value, int], bool],
    min_bytes: int,
) -> Tilings:
    """The groups around values of at least `min_bytes`, and why the other such values stay whole.

    `loss` is the scalar that will be differentiated, if the graph has one. Dead ops are dropped, and a
    group's copies of cheap ops make new values.
    """
    graph = with_staged_reductions(without_tables(graph, min_bytes), min_bytes)
    draft = Draft(graph, graph.outputs if loss is None else (*graph.outputs, loss))
    search = _Grouping(draft, is_sharded)
    # A generated value is a seed only if some reader is left once the groups have taken their copies.
    for generated in (False, True):
        for seed in _large_values(draft, search.live_ops(), min_bytes):
            if (seed in draft.generated) == generated:
                search.try_seed(seed)
    if loss is not None:
        search.reach_loss(loss)
    search.drop_recomputed_vjps()

    ops, groups = search.arrange()
    tiled = {value for group in groups for op in ops[group.start : group.stop] for value in op.outputs}
    refusals = {v: search.reason(v) for v in _large_values(draft, ops, min_bytes) if v not in tiled}
    return Tilings(replace(graph, avals=tuple(draft.avals), ops=ops), groups, refusals)


def _large_values(draft: Draft, ops: Iterable[Op], min_bytes: int) -> list[Value]:
    size = draft.graph.size_bytes
    large = [v for op in ops for v in op.outputs if size(v) >= min_bytes and draft.count(v) > 1]
    return sorted(large, key=lambda value: -size(value))


class _Grouping:
    def __init__(self, draft: Draft, is_sharded: Callable[[Value, int], bool]) -> None:
        self.draft, self.is_sharded = draft, is_sharded
        self.candidates: list[_ProvedLoop] = []
        self.reasons: dict[Value, str] = {}

    def try_seed(self, seed: Value) -> None:
        draft = self.draft
        if seed in self.reasons or seed in draft.views or seed in draft.passive or seed in draft.originals:
            return
        if draft.producers[seed] in draft.claimed:
            return
        cluster = cluster_around(draft, seed, self.reasons)
        found = self._prove(seed, cluster.values, cluster.ops) if cluster.ops else _NO_BOUNDARY
        if isinstance(found, str):
            self.reasons.update(dict.fromkeys(cluster.values, found))
        else:
            self.candidates.append(found)
            draft.claim(found.replaces, found.ops)

    def reach_loss(self, loss: Value) -> None:
        """Extend the largest group that can be extended to the loss. Groups cannot share their tails."""
        draft, size = self.draft, self.draft.graph.size_bytes
        for old in sorted(self.candidates, key=lambda candidate: -size(candidate.loop.seed)):
            if (path := path_to_loss(draft, old.replaces, loss)) is None:
                continue
            joining, tail = path
            ops = old.replaces | joining
            if len(meshes_of(draft.graph, (value for op in tail for value in op.ports))) > 1:
                continue
            if sum(size(value) for op in joining for value in op.outputs) > size(old.loop.seed):
                continue
            new = self._prove(old.loop.seed, old.loop.large, ops) if joining else old
            if not isinstance(new, str) and _scales_safely(new, tail):
                ending = replace(new, replaces=ops.union(tail), tail=tail, loss=loss)
                self.candidates[self.candidates.index(old)] = ending
                draft.claim(ending.replaces, ending.ops)
                return

    def drop_recomputed_vjps(self) -> None:
        """A recomputed loop runs the function, where a second derivative must follow the forward rule."""
        kept = []
        for found in self.candidates:
            ways = [way for way in found.ways if not any(map(has_custom_vjp, way.separation.splits))]
            if found.loss is not None or ways:
                kept.append(found if found.loss is not None else replace(found, ways=tuple(ways)))
            else:
                self.draft.claimed -= found.replaces
                self.reasons.update(dict.fromkeys(found.loop.large, _RECOMPUTED_VJP))
        self.candidates = kept

    def _prove(self, seed: Value, large: Iterable[Value], ops: frozenset[Op]) -> _ProvedLoop | str:
        draft, count = self.draft, self.draft.count
        results = draft.results(ops)
        passed_on = [value for value in results if draft.is_read_outside(value, ops)]
        if 2 * sum(map(count, passed_on)) > count(seed) or set(results).issuperset(large):
            return _NO_BOUNDARY
        loop = LoopOps(seed, frozenset(large), *draft.with_copies(ops, count(seed)), results)
        expands = all(2 * count(value) <= count(seed) for value in free_values(loop.ops))
        if not expands and not any(op.is_a(Kind.MATMUL) for op in ops):
            return _NO_BOUNDARY
        if len(meshes_of(draft.graph, (*free_values(loop.ops), *results))) > 1:
            return _TWO_MESHES
        ways = find_ways(draft, loop, self.is_sharded)
        return ways if isinstance(ways, str) else _ProvedLoop(loop, ways, ops)

    def reason(self, value: Value) -> str:
        if value in self.reasons or value in self.draft.views:
            return self.reasons.get(value, _VIEW)
        if value not in self.draft.passive:
            return _INTERLEAVED
        return _RANDOM if value in self.draft.random else _PASSIVE

    def live_ops(self) -> list[Op]:
        """The ops outside the groups that something still needs."""
        read = [value for candidate in self.candidates for value in free_values(candidate.ops)]
        outside = [op for op in self.draft.graph.ops if op not in self.draft.claimed]
        return list(needed_ops(outside, [*self.draft.wanted, *read]))

    def arrange(self) -> tuple[tuple[Op, ...], tuple[Group, ...]]:
        """Order the ops as nearly as before with each group contiguous, giving up a group that cannot be."""
        position = self.draft.position
        while True:
            placed: dict[int, Sequence[Op]] = {position[op]: [op] for op in self.live_ops()}
            ends = {max(map(position.__getitem__, found.replaces)): found for found in self.candidates}
            placed.update((end, found.ops) for end, found in ends.items())
            order = _topological(placed)
            if len(order) == len(placed):
                break
            stuck = ends[min(set(ends) - set(order))]
            self.candidates.remove(stuck)
            self.draft.claimed -= stuck.replaces

        ops: list[Op] = []
        groups = []
        for key in order:
            start = len(ops)
            ops += placed[key]
            if found := ends.get(key):
                outputs, tail = tuple(self.draft.results(found.replaces)), len(ops) - len(found.tail)
                groups.append(Group(start, len(ops), found.loop.seed, outputs, found.ways, tail, found.loss))
        return tuple(ops), tuple(groups)


def _scales_safely(found: _ProvedLoop, tail: Sequence[Op]) -> bool:
    splits = (split for way in found.ways for split in way.separation.splits.values())
    return scales_safely({*found.loop.ops, *tail, *(op for split in splits for op in split.enclosed)})


def _topological(blocks: dict[int, Sequence[Op]]) -> list[int]:
    """The keys of the blocks, each as early as its inputs and earlier side effects allow, lowest first."""
    makers = {value: key for key, ops in blocks.items() for op in ops for value in op.outputs}
    needs = {key: {makers[v] for v in free_values(ops) if v in makers} for key, ops in blocks.items()}
    effects = sorted(key for key, ops in blocks.items() if any(op.has_side_effects for op in ops))
    for earlier, later in itertools.pairwise(effects):
        needs[later].add(earlier)
    sorter = graphlib.TopologicalSorter(needs)
    with contextlib.suppress(graphlib.CycleError):  # it still gives all that no cycle holds up
        sorter.prepare()
    ready, order = sorted(sorter.get_ready()), []
    while ready:
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
        for key in sorter.get_ready():
            heapq.heappush(ready, key)
    return order
