"""How long an op takes on one device, in units of one FLOP of its fastest matmuls.

Only ratios matter to the solver. Traffic to memory is left out here, since it depends on what fuses.
"""

from __future__ import annotations

from remat.graph.costs import eqn_cost
from remat.graph.ir import Op
from remat.graph.partitions import shard_count
from remat.graph.primitives import Kind
from remat.planner.cost.block import Block
from remat.targets.chips import Hardware

_FLOPS_PER_TRANSCENDENTAL = 8


def op_cost(block: Block, op: Op, hardware: Hardware) -> int:
    """The time of one device's arithmetic and communication."""
    cost, shards = eqn_cost(op.eqn), block.shards(op)
    flops = cost.flops * (_FLOPS_PER_TRANSCENDENTAL if op.is_a(Kind.TRANSCENDENTAL) else 1)
    for number_format, matmul_flops in cost.matmul_flops_by_format.items():
        flops += round(matmul_flops * (hardware.slowdown(number_format) - 1))
    # A result that is split over fewer devices than its op takes a gather or an all-reduce.
    gathered = [value for value in op.outputs[:1] if shard_count(block.splits[value]) < shards]
    sent_bytes = cost.collective_bytes + sum(map(block.size_bytes, gathered))
    return flops // shards + sent_bytes * hardware.flops_per_link_byte
