"""A run of a block's ops, translated into the solver's terms."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from remat.compat.jaxprs import inner_eqns
from remat.graph.costs import eqn_cost
from remat.graph.ir import Op, Value
from remat.graph.partitions import shard_count
from remat.graph.primitives import Kind, is_a
from remat.graph.toolkit import (
    free_values,
)
from remat.planner.cost.block import Block
from remat.planner.solver.segment import Fusion, Node, Segment, Slot
from remat.planner.solver.steps import Tiles
from remat.planner.tiling import Group, Way
from remat.targets.chips import Hardware

_FLOPS_PER_TRANSCENDENTAL = 8
_TILE_SLOWDOWN = 0.25  # of a group's forward time: slices are copied, and small matmuls fill a device less
_FUSIONS = {
    Kind.VIEW: Fusion.ALIAS,
    Kind.MOVE | Kind.ARITHMETIC: Fusion.CHEAP,
    Kind.TRANSCENDENTAL | Kind.RANDOM_BITS: Fusion.COSTLY,
    Kind.REDUCTION: Fusion.REDUCTION,
}


@dataclass(frozen=True)
class Model:
    """A segment, and for each of its slots the value of the block, or None for an op's private residuals."""

    segment: Segment
    values: tuple[Value | None, ...]


def region_inputs(block: Block, start: int, stop: int) -> list[Value]:
    return [value for value in free_values(block.graph.ops[start:stop]) if value not in block.graph.constants]


def region_outputs(block: Block, start: int, stop: int) -> list[Value]:
    made = (value for op in block.graph.ops[start:stop] for value in op.outputs)
    return [value for value in made if block.last_use.get(value, -1) >= stop]


def model_of(
    block: Block,
    start: int,
    stop: int,
    hardware: Hardware,
    *,
    tiles: Sequence[Tiles] = (),
    prepaid: Collection[Value] = (),
) -> Model:
    """Ops `start` to `stop` as a segment. Keeping a `prepaid` input is charged elsewhere."""
    builder = _Builder(block, hardware)
    for value in region_inputs(block, start, stop):
        builder.declare(value, prepaid=value in prepaid)
    tiled = {start + entry.offset: entry for entry in tiles}
    index = start
    while index < stop:
        if entry := tiled.get(index):
            group = block.groups[index]
            builder.add_group(entry.offset, group, group.ways[entry.way], entry.count)
            index = group.stop
        else:
            builder.add_op(index - start, block.graph.ops[index])
            index += 1
    outputs = builder.local(region_outputs(block, start, stop))
    segment = Segment(tuple(builder.slots), tuple(builder.nodes), outputs, hardware.flops_per_byte)
    return Model(segment, tuple(builder.values))


def op_cost(block: Block, op: Op, hardware: Hardware) -> int:
    """The time of one device's arithmetic and communication."""
    cost = eqn_cost(op.eqn)
    flops = cost.flops * (_FLOPS_PER_TRANSCENDENTAL if op.is_a(Kind.TRANSCENDENTAL) else 1)
    for number_format, matmul_flops in cost.matmul_flops_by_format.items():
        flops += round(matmul_flops * (hardware.slowdown(number_format) - 1))
    sent_bytes = cost.collective_bytes + _implied_collective_bytes(block, op)
    return flops // block.shards(op) + sent_bytes * hardware.flops_per_link_byte


def _implied_collective_bytes(block: Block, op: Op) -> int:
    """A result that is split over fewer devices than its op takes a gather or an all-reduce."""
    if op.outputs and shard_count(block.split(op.outputs[0])) < block.shards(op):
        return block.size_bytes(op.outputs[0])
    return 0


def _fusion(op: Op) -> Fusion:
    if op.is_a(Kind.CUSTOM_RULE) and not _has_kernel(op):
        return Fusion.COSTLY
    return next((fusion for kinds, fusion in _FUSIONS.items() if op.is_a(kinds)), Fusion.OPAQUE)


def _has_kernel(op: Op) -> bool:
    """Whether its body has a matmul, a Pallas call or an op with no price, none of which fuses."""
    return eqn_cost(op.eqn).matmul_flops > 0 or any(is_a(eqn, Kind.PALLAS) for eqn in inner_eqns(op.eqn))


class _Builder:
    def __init__(self, block: Block, hardware: Hardware) -> None:
        self._block, self._hardware = block, hardware
        self._numbers: dict[Value, int] = {}
        self.values: list[Value | None] = []
        self.slots: list[Slot] = []
        self.nodes: list[Node] = []

    def local(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple(self._numbers[value] for value in values if value in self._numbers)

    def declare(self, value: Value, *, prepaid: bool = False) -> int:
        block = self._block
        self._numbers[value] = len(self.slots)
        self.values.append(value)
        price = 0 if prepaid else block.price_bytes(value)
        self.slots.append(Slot(block.size_bytes(value), price, block.gradient_bytes(value)))
        return self._numbers[value]

    def _private(self, size_bytes: int) -> tuple[int, ...]:
        if not size_bytes:
            return ()
        self.values.append(None)
        self.slots.append(Slot(size_bytes, size_bytes, 0))
        return (len(self.slots) - 1,)

    def add_op(self, offset: int, op: Op) -> None:
        block, residuals = self._block, self._block.residuals(op)
        outputs = tuple(map(self.declare, op.outputs))
        private = self._private(residuals.private_bytes // block.shards(op))
        read = [*(op.inputs[i] for i in residuals.operands), *(op.outputs[i] for i in residuals.results)]
        # A matmul's backward pass often begins with a transposed copy of one side.
        copied = max(map(block.gradient_bytes, (*op.inputs, *op.outputs))) if op.is_a(Kind.MATMUL) else 0
        self.nodes.append(
            Node(
                offset,
                inputs=self.local(op.inputs),
                outputs=outputs + private,
                needs=self.local(read) + private,
                cost=op_cost(block, op, self._hardware),
                fusion=_fusion(op),
                derived_bytes=residuals.derived_bytes // block.shards(op),
                scratch_bytes=copied,
                must=block.must(op),
            )
        )

    def add_group(self, offset: int, group: Group, way: Way, count: int) -> None:
        block, hardware = self._block, self._hardware
        whole = model_of(block, group.start, group.stop, hardware)
        inputs = region_inputs(block, group.start, group.stop)
        replayed = whole.segment.ancestors(whole.segment.needs)
        tile = _one_tile(whole, way.sliced, share=-(-way.length // count) / way.length)
        # Every trip reads the inputs that are not sliced, and adds to their gradients.
        shared = [value for value in inputs if value not in way.sliced]
        summed_bytes = sum(block.size_bytes(value) for value in shared if value in block.active)
        trip_bytes = sum(map(block.size_bytes, shared)) + summed_bytes
        overhead = count * (hardware.flops_per_loop_trip + hardware.flops_per_byte * trip_bytes)
        forward = whole.segment.cost(range(len(whole.segment.nodes)))
        slowdown = round(forward * _TILE_SLOWDOWN)
        outputs = tuple(map(self.declare, region_outputs(block, group.start, group.stop)))
        # With the loss in the loop, what is kept is the finished gradient of each input.
        gradients = self._private(sum(map(block.gradient_bytes, inputs))) if group.ends_in_loss else ()
        self.nodes.append(
            Node(
                offset,
                inputs=self.local(inputs),
                outputs=outputs + gradients,
                needs=gradients if group.ends_in_loss else self.local(inputs),
                cost=forward,
                scratch_bytes=tile.working_bytes(replayed) + summed_bytes,
                surcharge=overhead + (0 if group.ends_in_loss else whole.segment.cost(replayed) + slowdown),
            )
        )


def _one_tile(whole: Model, sliced: Mapping[Value, int], share: float) -> Segment:
    def shrunk(slot: Slot, value: Value | None) -> Slot:
        scale = share if value is None or value in sliced else 1
        return Slot(int(slot.size_bytes * scale), 0, int(slot.gradient_bytes * scale))

    segment = whole.segment
    return dataclasses.replace(
        segment,
        slots=tuple(map(shrunk, segment.slots, whole.values)),
        nodes=tuple(
            dataclasses.replace(n, scratch_bytes=int(n.scratch_bytes * share)) for n in segment.nodes
        ),
    )
