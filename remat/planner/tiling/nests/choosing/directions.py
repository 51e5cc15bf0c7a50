"""Which axis a loop should run along, judged by following each one back from the op that ends the loop.

For a transformer's layer, the batch needs nothing whole, the tokens need the keys and values, and the
features need the MLP's hidden activations. So the batch is best, and at batch 1 the tokens are.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection
from typing import NamedTuple

from remat.graph.axes import Cut
from remat.graph.ir import Op, Value
from remat.graph.primitives import Kind
from remat.planner.tiling.nests.choosing.survey import Survey
from remat.planner.tiling.nests.tiles.steps import Step
from remat.planner.tiling.nests.tiles.streaming import Rescaled

_HORIZON = 256  # ops


class Outlook(NamedTuple):
    """What a loop along one axis would bring. The least is the best."""

    whole_bytes: int  # of the largest value that would still exist whole
    crosses_shards: bool  # so that each trip would communicate
    is_thin: bool  # so that a mask would never hide a whole tile
    is_short: bool  # so that one row is still over the limit
    moved_bytes: int  # by reading the unsliced values on each trip, and by further passes
    avoided_bytes: int

    def is_much_better(self, other: Outlook) -> bool:
        return self[:3] < other[:3] or (self[:4] <= other[:4] and 8 * self.moved_bytes < other.moved_bytes)


def best_step(survey: Survey, op: Op, wanted: Collection[Value]) -> tuple[Step, Outlook] | None:
    """The best way for `op` to end a loop that makes `wanted`, if any avoids a large value."""
    offers = (survey.step(op, port, cut) for port, value in enumerate(op.ports) for cut in survey.cuts(value))
    steps = {step.split.ports: step for step in offers if step}
    found = ((step, outlook(survey, step, rows)) for step in steps.values() if (rows := step.rows(wanted)))
    useful = (each for each in found if each[1].avoided_bytes > survey.limit)
    return min(useful, key=lambda each: each[1], default=None)


def outlook(survey: Survey, last: Step, rows: range) -> Outlook:
    """Once it has met a large value it stops at small ones, where another loop can take over."""
    graph, size = survey.graph, survey.size
    whole, avoided, is_thin = 0, 0, False
    shared = {value for value, cut in last.makes() if not isinstance(cut, Cut)}
    order, seen = itertools.count(), set[tuple[Value, Cut | None]]()
    queue = [(0, next(order), last)]
    while queue and len(seen) < _HORIZON:
        *_, step = heapq.heappop(queue)
        if not step.is_sequential:
            avoided = max(avoided, survey.hidden(step.op))
        is_thin |= step.op in survey.strips and len(rows) < max(step.op.shapes[-1])
        for value, cut in step.reads():
            op = graph.producers.get(value)
            if cut is None and value not in survey.generated:
                shared.add(value)
            is_small = size(value) <= survey.limit
            if op is None or (is_small and (avoided > survey.limit or not cut)) or (value, cut) in seen:
                continue
            seen.add((value, cut))
            if cut and (maker := survey.step(op, op.ports.index(value), cut)):
                avoided = max(avoided, size(value))
                heapq.heappush(queue, (-survey.position[op], next(order), maker))
            elif not is_small and (cut or value not in survey.generated):
                whole = max(whole, size(value))
    wanted = -(-avoided // survey.limit)
    passes = sum(_is_reduced(survey, value, avoided) for value in shared if value not in last.op.outputs)
    moved = 3 * min(wanted, len(rows)) * sum(map(size, shared)) + 4 * passes * avoided
    # Rescaling costs time too, and the loop cannot go on to what reads the product.
    moved *= 1 + isinstance(last.fold, Rescaled)
    is_sharded = any(map(any, (survey.splits[value] for value in last.op.ports)))
    return Outlook(
        whole, is_sharded and not survey.sharding(last), is_thin, wanted > len(rows), moved, avoided
    )


def _is_reduced(survey: Survey, value: Value, large_bytes: int) -> bool:
    """Whether `value` is a statistic of something about that large, and so takes a pass to make."""
    while (op := survey.graph.producers.get(value)) and op.inputs and op.is_a(Kind.FUSIBLE):
        value = max(op.inputs, key=survey.size)
    return bool(op and op.is_a(Kind.REDUCTION) and 4 * survey.weight(op) >= large_bytes)
