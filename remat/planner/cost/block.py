"""A graph with the facts that planning needs: which values have gradients, and what keeping each costs.

A block is the whole loss, or the body of a scan, cond, shard_map or call within it. Keeping a value for the
backward pass does not always cost its size. In `scan(lambda h, x: tanh(h @ exp(w) + x), ...)`:

    w, x      nothing: they are *free*, since they are held anyway
    exp(w)    its size once, since it is *invariant*: the same on every trip
    h         its size on each trip
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jax.extend.core import JaxprEqn

from remat.compat.bodies import Body
from remat.graph.axes import with_known_operands
from remat.graph.derivatives import Residuals, reaching, residuals_of, varied_values
from remat.graph.digests import signature
from remat.graph.ir import Graph, Op, Value
from remat.graph.partitions import Partition, op_shards, shard_count, splits
from remat.graph.primitives import Kind
from remat.graph.toolkit import free_values, links, reached
from remat.planner.trace.musts import Must
from remat.planner.trace.normalise import normalised
from remat.planner.trace.program import Program


@dataclass(frozen=True)
class Boundary:
    """What a block's surroundings say of its inputs, how often they run it, and which result is the loss.

    It `is_sealed` if the compiler cannot fuse across it, as with a loop or a branch.
    """

    varied: Collection[Value]
    free: Collection[Value] = ()
    splits: Mapping[Value, Partition] = field(default_factory=dict)
    invariant: Collection[Value] = ()
    trips: int = 1
    loss: Value | None = None
    is_sealed: bool = False
    shard_maps: tuple[JaxprEqn, ...] = ()  # that enclose it


@dataclass(frozen=True, eq=False)
class Block:
    """Sizes are per device. Ops that are alike share `known_residuals`, in bodies too."""

    graph: Graph
    musts: Mapping[Value, Must]
    boundary: Boundary
    known_residuals: dict[Hashable, Residuals] = field(default_factory=dict)

    @staticmethod
    def of(program: Program, varied: Sequence[int], splits: Sequence[Partition], *, is_loss: bool) -> Block:
        graph, musts = program.normal_form
        given, loss = dict(zip(graph.inputs, splits, strict=False)), graph.outputs[0] if is_loss else None
        return Block(graph, musts, Boundary(program.values_of(varied), graph.inputs, given, loss=loss))

    def inside(self, op: Op, body: Body) -> Block:
        graph, musts = normalised(body.jaxpr)
        graph = with_known_operands(self.graph, op, graph)
        inputs, outer = dict(links(body, graph)[: len(graph.inputs)]), op.ports
        # No derivative of an op that the loss does not read is planned for.
        varied = () if self.active.isdisjoint(op.outputs) else self._varied
        # A carry that gets a tangent on any trip has one on all.
        moving = {body.carries.get(port, port) for port, value in enumerate(outer) if value in varied}
        uncarried, is_scan = inputs.keys() - body.carries.values(), op.name == "scan"
        # Inside a shard_map, types are per device already.
        split = () if op.name == "shard_map" else inputs
        boundary = Boundary(
            varied=[inputs[port] for port in inputs if port in moving],
            free=[inputs[port] for port in uncarried if is_scan or outer[port] in self.free],
            splits={inputs[port]: self.splits[outer[port]][port in body.stacked :] for port in split},
            invariant=[inputs[port] for port in uncarried if port not in body.stacked],
            trips=max(1, op.params["length"]) if is_scan else 1,
            is_sealed=op.name in ("scan", "cond"),
            shard_maps=(*self.boundary.shard_maps, *[op.eqn] * (op.name == "shard_map")),
        )
        return Block(graph, musts, boundary, self.known_residuals)

    @cached_property
    def splits(self) -> list[Partition]:
        return splits(self.graph, self.boundary.splits)

    @cached_property
    def free(self) -> set[Value]:
        held = {*self.boundary.free, *self.graph.constants}
        views = reached(self.graph.ops, held, lambda op: op.is_a(Kind.VIEW), alone=True)
        # A loop stacks whatever it makes anew on each trip, even a view.
        return views if self.boundary.trips == 1 else held | views & self.invariant

    @cached_property
    def active(self) -> frozenset[Value]:
        """The values that get a cotangent."""
        loss = self.boundary.loss
        return reaching(self.graph, self._varied, self.graph.outputs if loss is None else [loss])

    @cached_property
    def last_use(self) -> dict[Value, int]:
        """The index of the last op that reads each value; past the end for a result."""
        uses = {value: index for index, op in enumerate(self.graph.ops) for value in op.inputs}
        return uses | dict.fromkeys(self.graph.outputs, len(self.graph.ops))

    @cached_property
    def _varied(self) -> frozenset[Value]:
        return varied_values(self.graph, self.boundary.varied)

    @cached_property
    def invariant(self) -> set[Value]:
        """The values that are the same on every trip."""
        return reached(self.graph.ops, {*self.boundary.invariant, *self.graph.constants}, alone=True)

    def inputs_of(self, start: int, stop: int) -> list[Value]:
        """What a run of ops takes, constants aside."""
        return [v for v in free_values(self.graph.ops[start:stop]) if v not in self.graph.constants]

    def outputs_of(self, start: int, stop: int) -> list[Value]:
        made = (value for op in self.graph.ops[start:stop] for value in op.outputs)
        return [value for value in made if self.last_use.get(value, -1) >= stop]

    def shards(self, op: Op) -> int:
        return op_shards(op, self.splits)

    def size_bytes(self, value: Value) -> int:
        return self.graph.size_bytes(value) // shard_count(self.splits[value])

    def price_bytes(self, value: Value) -> int:
        """What keeping the value adds on each trip."""
        if value in self.free:
            return 0
        return self.size_bytes(value) // (self.boundary.trips if value in self.invariant else 1)

    def gradient_bytes(self, value: Value) -> int:
        return self.size_bytes(value) if value in self.active and value not in self.free else 0

    def must(self, op: Op) -> Must | None:
        return next((self.musts[value] for value in op.outputs if value in self.musts), None)

    def residuals(self, op: Op) -> Residuals:
        key = signature(self.graph, op), op.params.get("name"), tuple(v in self.active for v in op.ports)
        if key not in self.known_residuals:
            self.known_residuals[key] = residuals_of(self.graph, op, self.active, self.boundary.shard_maps)
        return self.known_residuals[key]

    def read_backward(self, op: Op) -> list[Value]:
        """The operands and results that the op's derivative reads."""
        residuals = self.residuals(op)
        return [*(op.inputs[i] for i in residuals.operands), *(op.outputs[i] for i in residuals.results)]
