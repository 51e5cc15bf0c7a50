"""A short run of ops, and what it holds and costs for a given set of replayed ops.

To *replay* an op is to recompute it in the backward pass. The derivatives of `y = sin(h)`, `h = x @ w` need
`h`, `x` and `w`. With nothing replayed all three are kept; with the matmul replayed, only `x` and `w` are.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from remat.planner.solver.steps import Choice
from remat.planner.trace.musts import Must


class Fusion(enum.Enum):
    """When the compiler gives an op's result a buffer of its own."""

    ALIAS = "never"
    CHEAP = "only for a reader that cannot fuse it"
    COSTLY = "also when the backward pass reads it"
    REDUCTION = "always, though it fuses its operands"
    OPAQUE = "always, and its operands too"


@dataclass(frozen=True)
class Slot:
    """A value. `price_bytes` is what keeping it adds, which is nothing for an argument of the step."""

    size_bytes: int
    price_bytes: int
    gradient_bytes: int


@dataclass(frozen=True)
class Node:
    """An op, or a tiled group of ops. Costs are times, in units of one FLOP."""

    offset: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    needs: tuple[int, ...]
    cost: int
    fusion: Fusion = Fusion.OPAQUE
    derived_bytes: int = 0  # residuals that a region derives again from `needs`, and plain JAX keeps
    scratch_bytes: int = 0
    surcharge: int = 0  # paid whatever is kept, such as the replay inside each tile
    must: Must | None = None


@dataclass(frozen=True)
class Segment:
    """Nodes in execution order, over values numbered from 0 with the inputs first."""

    slots: tuple[Slot, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    flops_per_byte: int = 0
    # Of a loop or a branch, which returns its residuals, so that nothing fuses with them.
    in_body: bool = False

    @cached_property
    def producers(self) -> dict[int, int]:
        return {value: index for index, node in enumerate(self.nodes) for value in node.outputs}

    @cached_property
    def needs(self) -> frozenset[int]:
        """What the derivative rules read."""
        return frozenset(value for node in self.nodes for value in node.needs)

    @cached_property
    def _buffers(self) -> frozenset[int]:
        """The values that take memory when their op runs."""
        wanted: set[int] = set()
        buffers: set[int] = set()
        for node in reversed(self.nodes):
            if node.fusion is Fusion.ALIAS:
                if not wanted.isdisjoint(node.outputs):
                    wanted.update(node.inputs)
                continue
            if node.fusion is Fusion.OPAQUE:
                wanted.update(node.inputs)
            fuses = node.fusion in (Fusion.CHEAP, Fusion.COSTLY)
            stays = node.fusion is Fusion.COSTLY and not self.needs.isdisjoint(node.outputs)
            buffers.update(value for value in node.outputs if not fuses or stays or value in wanted)
        return frozenset(buffers)

    def buffer_bytes(self, node: Node) -> int:
        return sum(self.slots[value].size_bytes for value in node.outputs if value in self._buffers)

    def ancestors(self, values: Iterable[int], saved: Collection[int] = ()) -> frozenset[int]:
        """The nodes that must run to make `values`, given the results of the `saved` nodes."""
        wanted, found = set(values), set()
        for index, node in reversed(list(enumerate(self.nodes))):
            if index not in saved and not wanted.isdisjoint(node.outputs):
                found.add(index)
                wanted.update(node.inputs)
        return frozenset(found)

    def replayed(self, choice: Choice) -> frozenset[int]:
        """The nodes that run again in the backward pass under `choice`."""
        held = {i for i, node in enumerate(self.nodes) if node.offset in choice.saved + choice.offloaded}
        return self.ancestors(self.needs, held) if choice.region else frozenset()

    def kept(self, replayed: Collection[int]) -> frozenset[int]:
        """What the backward pass reads and the `replayed` nodes do not make."""
        read = self.needs.union(*(self.nodes[index].inputs for index in replayed))
        return frozenset(value for value in read if self.producers.get(value) not in replayed)

    def price_bytes(self, values: Iterable[int]) -> int:
        return sum(self.slots[value].price_bytes for value in values)

    def cost(self, nodes: Iterable[int]) -> int:
        """The time to run `nodes`, with each buffer that they make written once and read once."""
        return sum(self._costs[index] for index in nodes)

    @cached_property
    def _costs(self) -> list[int]:
        return [node.cost + 2 * self.flops_per_byte * self.buffer_bytes(node) for node in self.nodes]

    def working_bytes(self, replayed: Iterable[int]) -> int:
        """The estimated peak of this segment's backward pass, beyond what it kept."""
        return sum(self.buffer_bytes(self.nodes[index]) for index in replayed) + self._cotangent_peak_bytes

    @cached_property
    def _cotangent_peak_bytes(self) -> int:
        live = set(self.outputs)
        peak = sum(self.slots[value].gradient_bytes for value in live)
        for node in reversed(self.nodes):
            live.update(node.inputs)
            # Between buffers, a cotangent exists only inside a fusion.
            if node.fusion is Fusion.OPAQUE:
                held = sum(self.slots[value].gradient_bytes for value in live)
                peak = max(peak, held + node.scratch_bytes)
            peak = max(peak, self.buffer_bytes(node))
            live.difference_update(node.outputs)
        return peak
