"""How much of a block's time goes to tiles that a causal or windowed mask hides. Only nests skip those."""

from __future__ import annotations

from remat.graph.ir import Graph, Value
from remat.graph.toolkit import REBUILDABLE, free_values, makers
from remat.planner.cost.times import op_cost
from remat.planner.options.tiled import TiledBlock
from remat.planner.tiling.nests import LEAST_SKIPPED_LENGTH, ORDERINGS, masks_in
from remat.targets.chips import Hardware

_HIDDEN_SHARE = 7 / 16  # of a triangle's 8 by 8 tiles


def hidden_cost(block: TiledBlock, hardware: Hardware) -> int:
    """An estimate for the forward pass. What a mask from data hides is unknown, and counts for nothing."""
    graph, cost = block.graph, 0
    for group in block.groups.values():
        ops = graph.ops[group.start : group.stop]
        flags = [mask.op.inputs[0] for mask in masks_in(graph, ops)]
        if any(_is_banded(graph, value) for value in flags):
            cost += int(_HIDDEN_SHARE * sum(op_cost(block, op, hardware) for op in ops))
    for index, op in enumerate(graph.ops):
        if op.name in REBUILDABLE:
            cost += max(body.boundary.trips * hidden_cost(body, hardware) for body in block.bodies(index))
    return cost


def _is_banded(graph: Graph, flags: Value) -> bool:
    """Whether a mask puts long runs of indices in order, as `row >= column` does."""

    def is_index(value: Value) -> bool:
        return set(graph.inputs).isdisjoint([value, *free_values(makers(graph.ops, [value]))])

    return any(
        op.name in ORDERINGS
        and sum(length >= LEAST_SKIPPED_LENGTH for length in op.shapes[-1]) > 1
        and all(map(is_index, op.inputs))
        for op in makers(graph.ops, [flags])
    )
