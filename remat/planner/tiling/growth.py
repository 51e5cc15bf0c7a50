"""Which ops belong with a large value."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from remat.graph.ir import Op, Value
from remat.graph.linearity import is_affine_op
from remat.graph.primitives import Kind
from remat.graph.toolkit import makers
from remat.planner.tiling.draft import Draft

MOST_OPS = 400

_SHRINKING = Kind.MATMUL | Kind.REDUCTION | Kind.GATHER


@dataclass(frozen=True)
class Cluster:
    """Values of about one size, and every op that touches them or lies between those that do."""

    values: frozenset[Value]
    ops: frozenset[Op]


def cluster_around(draft: Draft, seed: Value, tried: Collection[Value]) -> Cluster:
    """Grow a cluster from `seed`. It has no ops if it sprawls, or if another group lies within it."""
    for stay_near in (False, True):
        values, touching = _touching(draft, seed, tried, stay_near)
        between = _between(draft, touching) if len(touching) <= MOST_OPS else None
        if between is None or any(op in draft.claimed for op in between):
            continue
        # A matmul in between means that some value, such as a learned bias, is shared by several layers.
        if stay_near or not any(op.is_a(Kind.MATMUL) for op in between):
            return Cluster(frozenset(values), frozenset(touching | between))
    return Cluster(frozenset(values), frozenset())


def _touching(
    draft: Draft, seed: Value, tried: Collection[Value], stay_near: bool
) -> tuple[set[Value], set[Op]]:
    size = draft.count(seed)

    def is_far(value: Value, reader: Op) -> bool:
        return stay_near and draft.depth_at(reader) - draft.depth[value] >= 2

    def joins(value: Value, op: Op) -> bool:
        # The halves of a gated MLP join, but not the small side of a matmul.
        if (2 if op.is_a(_SHRINKING) else 4) * draft.count(value) <= size:
            return False
        if value in values or value in tried or value in draft.views:
            return False
        if value in op.outputs:
            return True
        cheap = value in draft.passive or (value in draft.generated and seed not in draft.generated)
        return not cheap and not is_far(value, op) and draft.producers[value] not in draft.claimed

    values, stack = {seed}, [seed]
    ops: set[Op] = set()
    while stack and len(ops) <= MOST_OPS:
        value = stack.pop()
        for op in (draft.producers[value], *(op for op in draft.readers[value] if not is_far(value, op))):
            if op not in ops and op not in draft.claimed:
                ops.add(op)
                joined = [other for other in (*op.inputs, *op.outputs) if joins(other, op)]
                values.update(joined)
                stack += joined
    return values, ops


def _between(draft: Draft, ops: set[Op]) -> set[Op] | None:
    """The other ops on paths from one of `ops` to another, or None if there are too many to look at."""
    last = max(map(draft.position.__getitem__, ops))
    below = list(itertools.islice(_below(draft, ops, last), 10 * MOST_OPS + 1))
    read = [value for op in ops for value in op.inputs]
    return None if len(below) > 10 * MOST_OPS else set(makers(draft.in_order(below), read))


def _below(draft: Draft, ops: Collection[Op], stop: int) -> Iterator[Op]:
    """The other ops before position `stop` that depend on `ops`. Unlike `reached`, it can be cut short."""
    seen, queue = set(ops), sorted(draft.position[op] for op in ops)
    while queue:
        for value in draft.graph.ops[heapq.heappop(queue)].outputs:
            for reader in draft.readers[value]:
                if reader not in seen and draft.position[reader] < stop:
                    seen.add(reader)
                    heapq.heappush(queue, draft.position[reader])
                    yield reader


def path_to_loss(draft: Draft, ops: Collection[Op], loss: Value) -> tuple[set[Op], list[Op]] | None:
    """The ops from `ops` to the loss: those that must join the loop, and the affine tail that follows it."""
    below = []
    for op in _below(draft, ops, len(draft.graph.ops)):
        if op in draft.claimed:
            return None
        below.append(op)
    path = set(makers(draft.in_order(below), [loss]))
    if not path and draft.producers.get(loss) not in ops:
        return None
    varying = {value for op in (*ops, *path) for value in op.outputs}
    tail: set[Op] = set()
    for op in reversed(draft.in_order(path)):
        readers = (reader for value in op.outputs for reader in draft.readers[value] if reader in path)
        if tail.issuperset(readers) and is_affine_op(op, varying):
            tail.add(op)
    return path - tail, draft.in_order(tail)
