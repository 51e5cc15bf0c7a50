"""Scans that only add up a loss, whose gradient can be made in the same loop: gradient accumulation."""

from __future__ import annotations

from remat.compat.bodies import scan_arity
from remat.graph.ir import Graph, Value, is_inexact
from remat.graph.toolkit import reached
from remat.planner.options.tiled import TiledBlock
from remat.planner.tiling.loop import scales_safely
from remat.planner.tiling.ways import has_backward_rule


def total_of(block: TiledBlock, index: int) -> int | None:
    """The number of the scan's only result with a gradient, if that is a sum of terms that read no carry.

    It is a scalar, or has an entry for each shard and is only summed.
    """
    op = block.graph.ops[index]
    if op.name != "scan" or block.boundary.loss is None or has_backward_rule(op) or not scales_safely([op]):
        return None
    (consts, carries), body = scan_arity(op.eqn), block.bodies(index)[0].graph
    active = [number for number, value in enumerate(op.outputs) if value in block.active]
    if len(active) != 1 or (number := active[0]) >= carries or op.avals[consts + number].dtype.kind == "c":
        return None
    if op.shapes[consts + number] and not _is_only_summed(block.graph, op.outputs[number]):
        return None
    add, before = body.producers.get(body.outputs[number]), body.inputs[consts + number]
    if add is None or add.name != "add" or add.inputs.count(before) != 1:
        return None
    carried = reached(
        body.ops, (v for v in body.inputs[consts : consts + carries] if is_inexact(body.avals[v]))
    )
    return number if carried.intersection(add.inputs) == {before} else None


def _is_only_summed(graph: Graph, value: Value) -> bool:
    readers = (op for op in graph.ops if value in op.inputs)
    return value not in graph.outputs and all(op.name == "reduce_sum" and not op.shapes[-1] for op in readers)
