"""A graph with the facts that planning needs: gradients, sizes per device, tileable groups and bodies."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from remat.compat.bodies import scan_arity
from remat.compat.jaxprs import inner_eqns, inner_jaxprs, op_name, op_params
from remat.graph.axes import with_known_operands
from remat.graph.derivatives import Residuals, reaching, residuals_of, varied_values
from remat.graph.digests import signature
from remat.graph.ir import Graph, Op, Value
from remat.graph.partitions import Partition, op_shards, shard_count, splits
from remat.graph.primitives import Kind
from remat.graph.toolkit import reached
from remat.planner.solver.segment import Must
from remat.planner.tiling import Group, find_groups
from remat.planner.trace.normalise import MUSTS, normalised

HAS_BODIES = frozenset({"scan", "cond", "shard_map", "jit"})

# Tiling looks at values of at least this share of the largest.
_TILEABLE_SHARE = 1 / 256
_LEAST_TILEABLE_BYTES = 4096


class Block:
    """The whole loss, or the body of a scan, cond, shard_map or call within it.

    `varied` are the values being differentiated, and `free` those that cost nothing to keep. A body that
    runs `trips` times keeps its values once per trip, but for those that depend only on `invariant` ones.
    """

    def __init__(
        self,
        graph: Graph,
        musts: Mapping[Value, Must],
        *,
        varied: Collection[Value],
        free: Collection[Value],
        given_splits: Mapping[Value, Partition],
        loss: Value | None = None,
        trips: int = 1,
        invariant: Collection[Value] = (),
        tile: bool = True,
        residual_cache: dict[Any, Residuals] | None = None,
    ) -> None:
        self.trips, self.tile, self.loss = trips, tile, loss
        self._splits = splits(graph, given_splits)
        self.groups: dict[int, Group] = {}
        self._refusals: dict[Value, str] = {}
        if tile:
            graph = self._with_groups(graph, musts, loss)
            self._splits = splits(graph, given_splits)
        self.graph, self.musts = graph, musts
        self.free = reached(graph.ops, {*free, *graph.constants}, lambda op: op.is_a(Kind.VIEW), alone=True)
        self._varied = varied_values(graph, varied)
        self.active = reaching(graph, self._varied, graph.outputs if loss is None else [loss])
        self._invariant = reached(graph.ops, {*invariant, *graph.constants}, alone=True)
        self._residuals = {} if residual_cache is None else residual_cache
        self._bodies: dict[int, tuple[Block, ...]] = {}

    def _with_groups(self, graph: Graph, musts: Mapping[Value, Must], loss: Value | None) -> Graph:
        largest = max((graph.size_bytes(value) for op in graph.ops for value in op.outputs), default=0)
        found = find_groups(
            graph,
            loss=loss,
            is_sharded=lambda value, axis: value < len(self._splits) and bool(self._splits[value][axis]),
            min_bytes=max(int(largest * _TILEABLE_SHARE), _LEAST_TILEABLE_BYTES),
        )
        self._refusals = dict(found.refusals)
        for group in found.groups:
            made = {value for op in found.graph.ops[group.start : group.stop] for value in op.outputs}
            # A tile's loop would replay what must be saved, or with the loss in it, skip a replay.
            if made.isdisjoint(musts):
                self.groups[group.start] = group
        return found.graph

    @cached_property
    def last_use(self) -> dict[Value, int]:
        """The index of the last op that reads each value; past the end for a result."""
        uses = {value: index for index, op in enumerate(self.graph.ops) for value in op.inputs}
        return uses | dict.fromkeys(self.graph.outputs, len(self.graph.ops))

    def why_whole(self, value: Value) -> str:
        """Why a plan that leaves `value` whole does not tile it."""
        if not self.tile:
            return "Tiling is turned off."
        if any(value in way.sliced for group in self.groups.values() for way in group.ways):
            return "It can be tiled, but that was not the cheapest way to meet the budget."
        return self._refusals.get(value, "No part of the graph around it is both separable and worth a loop.")

    def split(self, value: Value) -> Partition:
        return self._splits[value]

    def shards(self, op: Op) -> int:
        return op_shards(op, self._splits)

    def size_bytes(self, value: Value) -> int:
        return self.graph.size_bytes(value) // shard_count(self._splits[value])

    def price_bytes(self, value: Value) -> int:
        """What keeping the value adds, per device and per trip."""
        if value in self.free:
            return 0
        return self.size_bytes(value) // (self.trips if value in self._invariant else 1)

    def gradient_bytes(self, value: Value) -> int:
        return self.size_bytes(value) if value in self.active and value not in self.free else 0

    def must(self, op: Op) -> Must | None:
        return next((self.musts[value] for value in op.outputs if value in self.musts), None)

    def residuals(self, op: Op) -> Residuals:
        varied = tuple(value in self.active for value in (*op.inputs, *op.outputs))
        key = signature(self.graph, op), op.params.get("name"), varied
        if key not in self._residuals:
            self._residuals[key] = residuals_of(self.graph, op, self.active)
        return self._residuals[key]

    def bodies(self, index: int) -> tuple[Block, ...]:
        if index not in self._bodies:
            op = self.graph.ops[index]
            self._bodies[index] = tuple(self._body(op, jaxpr) for jaxpr in inner_jaxprs(op.eqn))
        return self._bodies[index]

    def _body(self, op: Op, jaxpr: Any) -> Block:
        graph, musts = normalised(jaxpr)
        graph = with_known_operands(self.graph, op, graph)
        outer = dict(zip(graph.inputs, op.inputs[op.name == "cond" :], strict=True))
        # No derivative of an op that the loss does not read is planned for.
        moving = self._varied if not self.active.isdisjoint(op.outputs) else frozenset()
        varied = {inner for inner, value in outer.items() if value in moving}
        free = {inner for inner, value in outer.items() if value in self.free}
        # A scan drops the leading dimension of what it scans over. Inside a shard_map, types are per device.
        given = {
            i: self._splits[v][self.graph.avals[v].ndim - graph.avals[i].ndim :]
            for i, v in outer.items()
            if self._splits[v]
        }
        consts, carries = scan_arity(op.eqn) if op.name == "scan" else (0, 0)
        if op.name == "scan":
            # A carry that gets a tangent on any trip has one on all.
            carried = dict(zip(graph.inputs[consts : consts + carries], op.outputs, strict=False))
            varied |= {inner for inner, final in carried.items() if final in moving}
            free = set(graph.inputs).difference(carried)
        return Block(
            graph,
            musts,
            varied=varied,
            free=free,
            given_splits={} if op.name == "shard_map" else given,
            trips=max(1, op.params["length"]) if op.name == "scan" else 1,
            invariant=graph.inputs[:consts],
            tile=self.tile,
            residual_cache=self._residuals,
        )


def inner_musts(op: Op) -> set[Must]:
    """The MUST_ choices made anywhere inside an op."""
    labels = {op_params(eqn)["name"] for eqn in inner_eqns(op.eqn) if op_name(eqn) == "name"}
    return {must for label, must in MUSTS.items() if label in labels}
