"""A run of a block's ops, translated into the solver's terms.

Each value becomes a slot and each op a node, numbered from the start of the run, so two layers that are alike
give equal segments. A tiled group becomes one node, whose scratch space is the working set of one tile.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from remat.compat.jaxprs import inner_eqns
from remat.graph.costs import eqn_cost
from remat.graph.ir import Op, Value
from remat.graph.primitives import Kind, is_a
from remat.planner.cost.times import op_cost
from remat.planner.options.tiled import TiledBlock
from remat.planner.solver.segment import Fusion, Node, Segment, Slot
from remat.planner.solver.steps import Tiles
from remat.planner.tiling import Group
from remat.targets.chips import Hardware

_FUSIONS = {
    Kind.VIEW: Fusion.ALIAS,
    Kind.MOVE | Kind.ARITHMETIC: Fusion.CHEAP,
    Kind.TRANSCENDENTAL | Kind.RANDOM_BITS: Fusion.COSTLY,
    Kind.REDUCTION: Fusion.REDUCTION,
}


class Translation:
    """Ops `start` to `stop` as a `segment`. Keeping a `prepaid` input is charged elsewhere.

    `values` has the block's value for each slot, or None for an op's private residuals.
    """

    def __init__(
        self,
        block: TiledBlock,
        start: int,
        stop: int,
        hardware: Hardware,
        tiles: Sequence[Tiles] = (),
        prepaid: Collection[Value] = (),
    ) -> None:
        self._block, self._hardware = block, hardware
        self._numbers: dict[Value, int] = {}
        self._slots: list[Slot] = []
        self.values: list[Value | None] = []
        for value in block.inputs_of(start, stop):
            self._declare(value, prepaid=value in prepaid)
        nodes = tuple(
            self._of_group(each, block.groups[index])
            if each
            else self._of_op(index - start, block.graph.ops[index])
            for index, each in block.pieces(start, stop, tiles)
        )
        outputs = self._local(block.outputs_of(start, stop))
        self.segment = Segment(
            tuple(self._slots), nodes, outputs, hardware.flops_per_byte, block.boundary.is_sealed
        )

    def _local(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple(self._numbers[value] for value in values if value in self._numbers)

    def _declare(self, value: Value, *, prepaid: bool = False) -> int:
        block = self._block
        self._numbers[value] = len(self._slots)
        self.values.append(value)
        price = 0 if prepaid else block.price_bytes(value)
        self._slots.append(Slot(block.size_bytes(value), price, block.gradient_bytes(value)))
        return self._numbers[value]

    def _private(self, size_bytes: int) -> tuple[int, ...]:
        if not size_bytes:
            return ()
        self.values.append(None)
        self._slots.append(Slot(size_bytes, size_bytes, 0))
        return (len(self._slots) - 1,)

    def _of_op(self, offset: int, op: Op) -> Node:
        block, residuals = self._block, self._block.residuals(op)
        outputs = tuple(map(self._declare, op.outputs))
        private = self._private(residuals.private_bytes // block.shards(op))
        # A matmul's backward pass often begins with a transposed copy of one side.
        copied = max(map(block.gradient_bytes, op.ports)) if op.is_a(Kind.MATMUL) else 0
        return Node(
            offset,
            inputs=self._local(op.inputs),
            outputs=outputs + private,
            needs=self._local(block.read_backward(op)) + private,
            cost=op_cost(block, op, self._hardware),
            fusion=_fusion(op),
            derived_bytes=residuals.derived_bytes // block.shards(op),
            scratch_bytes=copied,
            must=block.must(op),
        )

    def _of_group(self, tiles: Tiles, group: Group) -> Node:
        block, hardware, way, count = self._block, self._hardware, group.ways[tiles.way], tiles.count
        whole = Translation(block, group.start, group.stop, hardware)
        inputs = block.inputs_of(group.start, group.stop)
        replayed = whole.segment.ancestors(whole.segment.needs)
        tile = _one_tile(whole, way.sliced, share=-(-way.length // count) / way.length)
        # Every trip reads the inputs that are not sliced, and adds to their gradients.
        shared = [value for value in inputs if value not in way.sliced]
        summed_bytes = sum(block.size_bytes(value) for value in shared if value in block.active)
        trip_bytes = sum(map(block.size_bytes, shared)) + summed_bytes
        overhead = count * (hardware.flops_per_loop_trip + hardware.flops_per_byte * trip_bytes)
        forward = whole.segment.cost(range(len(whole.segment.nodes)))
        ops = block.graph.ops[group.start : group.stop]
        convolving = sum(op_cost(block, op, hardware) for op in ops if op.name == "conv_general_dilated")
        overhead += round(convolving * hardware.convolution_tile_slowdown)
        slowdown = round((forward - convolving) * hardware.tile_slowdown)
        outputs = tuple(map(self._declare, block.outputs_of(group.start, group.stop)))
        # With the loss in the loop, what is kept is the finished gradient of each input.
        gradients = self._private(sum(map(block.gradient_bytes, inputs))) if group.ends_in_loss else ()
        return Node(
            tiles.offset,
            inputs=self._local(inputs),
            outputs=outputs + gradients,
            needs=gradients if group.ends_in_loss else self._local(inputs),
            cost=forward,
            scratch_bytes=tile.working_bytes(replayed) + summed_bytes,
            surcharge=overhead + (0 if group.ends_in_loss else whole.segment.cost(replayed) + slowdown),
        )


def _one_tile(whole: Translation, sliced: Mapping[Value, int], share: float) -> Segment:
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


def _fusion(op: Op) -> Fusion:
    if op.is_a(Kind.CUSTOM_RULE) and not _has_kernel(op):
        return Fusion.COSTLY
    return next((fusion for kinds, fusion in _FUSIONS.items() if op.is_a(kinds)), Fusion.OPAQUE)


def _has_kernel(op: Op) -> bool:
    """Whether its body has a matmul, a Pallas call or an op with no price, none of which fuses."""
    return eqn_cost(op.eqn).matmul_flops > 0 or any(is_a(eqn, Kind.PALLAS) for eqn in inner_eqns(op.eqn))
