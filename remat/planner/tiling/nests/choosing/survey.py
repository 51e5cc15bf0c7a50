"""A graph seen against a limit: which values are large, how each op splits, and what is worth remaking."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from remat.compat.bodies import scan_arity
from remat.compat.jaxprs import aval_of, inner_eqns, op_name
from remat.graph.axes import Cut, Prover
from remat.graph.axes.backward import rule_graph
from remat.graph.derivatives import varied_values
from remat.graph.ir import Graph, Op, Value, aval_bytes
from remat.graph.partitions import Partition, op_shards, shard_count, splits
from remat.graph.primitives import Kind
from remat.planner.tiling.nests.tiles.shards import in_one_shard
from remat.planner.tiling.nests.tiles.skipping import masks_in
from remat.planner.tiling.nests.tiles.steps import Step, extreme_step, time_step, whole_step
from remat.planner.tiling.nests.tiles.streaming import streamed_step
from remat.planner.trace.normalise import inner_musts

# A value that several loops read is stored up to this many times the limit, and made again beyond that.
_STORED = 4
# Unless that takes more than this many matmuls in a row. Other ops count for less.
_DEEPEST_REMAKE, _OPS_PER_MATMUL = 8, 16
_LEAST_GROWTH = 8


@dataclass(frozen=True)
class Surroundings:
    """The inputs that have derivatives, how inputs are sharded, and the values that must stay as they are.

    A graph `is_strip` if it has a few rows of a masked matrix, which the next loop should cut into squares.
    """

    varied: Collection[Value]
    splits: Mapping[Value, Partition]
    fixed: Collection[Value] = ()
    is_strip: bool = False


class Survey:
    """Sizes are per device. A value is *large* if it is over `limit`, and an op if it holds such a value."""

    def __init__(self, graph: Graph, limit: int, around: Surroundings) -> None:
        self.graph, self.limit, self._fixed = graph, limit, around.fixed
        self.splits = splits(graph, around.splits)
        self.varied = varied_values(graph, around.varied)
        self.strips = {mask.op for mask in masks_in(graph, graph.ops)} if around.is_strip else set()
        self.position = {op: number for number, op in enumerate(graph.ops)}
        self.hidden = functools.cache(self._hidden)
        self.step = functools.cache(self._step)
        self._prover = Prover(graph)
        self._axis_types = next((op.mesh.axis_types for op in reversed(graph.ops) if not op.mesh.empty), ())

    def size(self, value: Value) -> int:
        return self.graph.size_bytes(value) // shard_count(self.splits[value])

    def weight(self, op: Op) -> int:
        return max([self.hidden(op), *map(self.size, op.ports)])

    def is_large(self, op: Op) -> bool:
        return self.weight(op) > self.limit

    def _hidden(self, op: Op) -> int:
        """The largest thing within an op. A scan's derivative holds a carry for each trip."""
        eqns = [] if op.is_a(Kind.PALLAS) else list(inner_eqns(op.eqn))
        if (
            op.name == "custom_vjp_call"
            and not self.varied.isdisjoint(op.inputs)
            and (rule := rule_graph(op))
        ):
            eqns += [eqn for each in rule.ops for eqn in (each.eqn, *inner_eqns(each.eqn))]
        sizes = [aval_bytes(aval_of(var)) for eqn in eqns for var in eqn.outvars]
        for scan in () if self.varied.isdisjoint(op.inputs) else (op.eqn, *eqns):
            if op_name(scan) == "scan":
                carries = scan.outvars[: scan_arity(scan)[1]]
                sizes += [scan.params["length"] * aval_bytes(aval_of(var)) for var in carries]
        return max(sizes, default=0) // op_shards(op, self.splits)

    def _step(self, op: Op, port: int, cut: Cut | None) -> Step | None:
        """How `op` runs in a loop that has this cut of its `port`, or all of it."""
        if op.has_side_effects or inner_musts(op) or any(value in self._fixed for value in op.ports):
            return None
        if op.mesh.axis_types not in ((), self._axis_types):  # as within `auto_axes`
            return None
        if cut is None:
            return whole_step(op)
        if (step := self._along(op, port, cut)) is None or (axes := self.sharding(step)) is None:
            return None
        if axes and (local := self._along(in_one_shard(op, dict(axes)), port, cut)):
            return replace(local, op=step.op)
        return step

    def _along(self, op: Op, port: int, cut: Cut) -> Step | None:
        if (split := self._prover.split(op, port, cut)) and not split.drawback:
            return streamed_step(self.graph, plain := Step(op, split)) or plain
        return extreme_step(op, port, cut) or time_step(op, port, cut)

    def sharding(self, step: Step) -> tuple[tuple[str, int], ...] | None:
        """The mesh axes that split the step's rows, or None if a loop cannot keep each device to its own."""
        found = set()
        for value, cut in zip(step.op.ports, step.split.ports, strict=True):
            if isinstance(cut, Cut) and (axes := self.splits[value][cut.axis]):
                aval, shards = self.graph.avals[value], shard_count((axes,))
                if cut.outer % shards:
                    if cut.outer > 1 or step.is_sequential or len(cut.rows(aval.shape)) % shards:
                        return None
                    found.add(axes)
        return None if len(found) > 1 else next(iter(found), ())

    def cuts(self, value: Value) -> Iterator[Cut]:
        """Each axis of a value, and each factor that some reshape splits from an axis of that length."""
        for axis, length in enumerate(getattr(self.graph.avals[value], "shape", ())):
            if length > 1:
                yield from (Cut(axis, outer, inner) for outer, inner in [(1, 1), *self._factors[length]])

    @functools.cached_property
    def _factors(self) -> dict[int, dict[tuple[int, int], None]]:
        found: dict[int, dict[tuple[int, int], None]] = defaultdict(dict)
        for op in self.graph.ops:
            for port, shape in enumerate(op.shapes) if op.name == "reshape" else ():
                for axis in (axis for axis, length in enumerate(shape) if length > 1):
                    split = self._prover.split(op, port, Cut(axis))
                    if split and isinstance(cut := split.ports[1 - port], Cut) and cut.outer * cut.inner > 1:
                        found[op.shapes[1 - port][cut.axis]][cut.outer, cut.inner] = None
        return found

    @functools.cached_property
    def generated(self) -> set[Value]:
        """The large values, such as masks, that cheap ops make from much smaller ones."""
        return self.grown(lambda op: op.is_a(Kind.FUSIBLE) and not op.is_a(Kind.RANDOM))

    def grown(self, through: Callable[[Op], bool]) -> set[Value]:
        """The large values that such ops make from much smaller ones."""
        sources: dict[Value, int] = {}
        for op in self.graph.ops:
            if through(op) and not op.traits.bodies and self.step(op, 0, None):
                source = max((sources.get(value, self.size(value)) for value in op.inputs), default=0)
                least = max(self.limit + 1, _LEAST_GROWTH * source)
                sources.update((value, source) for value in op.outputs if self.size(value) >= least)
        return set(sources)

    @functools.cached_property
    def remade(self) -> set[Value]:
        """What several loops should each make: it is too large to store, or cheap to make from as little."""
        remade: set[Value] = set()
        anchors: dict[Value, set[Value]] = defaultdict(set)
        depths: dict[Value, float] = defaultdict(float)
        for op in self.graph.ops:
            is_cheap = op.is_a(Kind.FUSIBLE | Kind.REDUCTION | Kind.GATHER | Kind.RANDOM | Kind.RANDOM_BITS)
            behind = set().union(*(anchors[value] for value in op.inputs))
            depth = max((depths[value] for value in op.inputs), default=0)
            depth += 1 / _OPS_PER_MATMUL if is_cheap else 1
            for value in op.outputs:
                size = self.size(value)
                follows = is_cheap and 2 * sum(map(self.size, behind)) <= 3 * size
                anchors[value] = behind if follows else {value}
                is_huge = size > _STORED * self.limit
                depths[value] = depth if is_huge or follows else 0
                if (follows and size > self.limit) or (is_huge and depth <= _DEEPEST_REMAKE):
                    remade.add(value)
        return remade
