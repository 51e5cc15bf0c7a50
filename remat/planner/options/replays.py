"""What a checkpoint round a whole body replays: only the ops that lead to its residuals.

Attention's `softmax(q @ k.T) @ v` replays the first matmul and not the second. A running sum is never read by
its own derivative, so a scan that replays each trip need not keep it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from remat.graph.ir import Op, Value, flatten
from remat.graph.primitives import Kind
from remat.graph.toolkit import bodies_of, free_values, links
from remat.planner.cost.times import op_cost
from remat.planner.options.tiled import TiledBlock
from remat.planner.solver.steps import Choice, Span, Steps
from remat.targets.chips import Hardware

Price: TypeAlias = Callable[[TiledBlock, Op], int]


class Replay(NamedTuple):
    cost: int
    reads: set[Value]


def with_traffic(block: TiledBlock, op: Op, hardware: Hardware) -> int:
    """An op's time, with each buffer that it makes written and read, as a segment counts it."""
    if op.name in ("scan", "cond"):
        bodies = block.bodies(block.graph.ops.index(op))
        return max(
            body.boundary.trips * sum(with_traffic(body, each, hardware) for each in body.graph.ops)
            for body in bodies
        )
    made = 0 if op.is_a(Kind.VIEW | Kind.MOVE | Kind.ARITHMETIC) else sum(map(block.size_bytes, op.outputs))
    return op_cost(block, op, hardware) + 2 * hardware.flops_per_byte * made


def replay_of(block: TiledBlock, price: Price, results: Iterable[Value] = ()) -> Replay:
    """One run of the ops that make the block's residuals and these `results`."""
    cost, wanted = 0, set(results)
    for index, op in reversed(list(enumerate(block.graph.ops))):
        if op.name == "cond" and not (wanted | block.active).isdisjoint(op.outputs):
            costs = []
            for body, branch in zip(bodies_of(op), block.bodies(index), strict=True):
                ports = [(op.ports[port], value) for port, value in links(body, branch.graph)]
                inputs, outputs = ports[: len(branch.graph.inputs)], ports[len(branch.graph.inputs) :]
                replay = replay_of(branch, price, [inner for outer, inner in outputs if outer in wanted])
                wanted.update([op.inputs[0], *(outer for outer, inner in inputs if inner in replay.reads)])
                costs.append(replay.cost)
            cost += max(costs)
            continue
        wanted.update(block.read_backward(op))
        if block.residuals(op).private_bytes or not wanted.isdisjoint(op.outputs):
            cost += price(block, op)
            wanted.update(_read_forward(op))
    return Replay(cost, wanted)


def unreplayed_reads(block: TiledBlock, steps: Steps) -> set[Value]:
    """What the backward pass may read of a block under these steps, if no checkpoint is round it all."""
    reads = set[Value]()
    for step in steps:
        is_plain = isinstance(step, Span) and step.choice == Choice()
        for op in block.graph.ops[step.start : step.stop]:
            reads.update(block.read_backward(op) if is_plain else op.inputs)
    return reads


def _read_forward(op: Op) -> Sequence[Value]:
    """A call with a custom rule may take an operand for the sake of its tangent alone."""
    if not op.is_a(Kind.CUSTOM_RULE):
        return op.inputs
    (body,) = bodies_of(op)
    graph = flatten(body.jaxpr)
    read = {*graph.outputs, *free_values(graph.ops)}
    return [op.inputs[port] for port, value in zip(body.inputs, graph.inputs, strict=True) if value in read]
