"""A microbatch's graph as a chain of ops that can be cut into stages.

The chain holds the ops where parameters meet data, in program order. The others, such as casts of weights,
masks and shifted labels, belong to no place: each stage that needs one makes it from its own inputs.

    the chain            h = x @ a         |  y = tanh(h) @ b   |  sum(y * mask)
    made where needed    a = cast(w0)      |  b = cast(w1)      |  mask = labels > 0

A stage that reads carried state needs the new value for its next microbatch, before later stages have run. So
no cut comes between the first reader and an op of the chain that makes that value. One that is made outside
the chain, as a random stream's counter is, each reader makes for itself.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from remat._types import Array
from remat.compat.jaxprs import inner_eqns, op_name
from remat.graph.costs import eqn_cost
from remat.graph.derivatives import active_values
from remat.graph.ir import Graph, Op, Value
from remat.graph.primitives import Kind
from remat.graph.toolkit import free_values, makers, reached
from remat.pipeline.auto.parameters.stacks import scanned_operands
from remat.pipeline.compile.microbatches.editing import regions_of, run_in_regions
from remat.pipeline.compile.stages import Work


class CutPoint(NamedTuple):
    """A place to cut, before `ops[before]`. `mark` names it in a way that does not change with the shapes."""

    mark: int
    before: int
    width: float


@dataclass(frozen=True, eq=False)
class StageGraph:
    """A function of some `inputs` of the graph, by position, and of the values that cross into it.

    It gives the `outgoing` values, and then the new value of each input that it has `carried`.
    """

    graph: Graph
    ops: Sequence[Op]
    inputs: tuple[int, ...]
    incoming: tuple[Value, ...]
    outgoing: tuple[Value, ...]
    carried: Mapping[int, Value]
    active: Collection[Value]
    first_op: Op | None

    def __call__(self, inputs: Mapping[int, Array], incoming: Sequence[Array]) -> list[Array]:
        env = {**self.graph.constants, **{self.graph.inputs[i]: inputs[i] for i in self.inputs}}
        for value, array in zip(self.incoming, incoming, strict=True):
            env[value] = array if value in self.active else lax.stop_gradient(array)
        wanted = [*self.outgoing, *self.carried.values()]
        return [jnp.asarray(array) for array in run_in_regions(self.ops, env, wanted)]


class OpChain:
    """The graph's first inputs are parameters, one for each entry of `trainable`. The rest are data.

    Its last outputs are the new values of the `carried` parameters.
    """

    def __init__(
        self, graph: Graph, trainable: Sequence[bool], terms: int, carried: Sequence[int] = ()
    ) -> None:
        count = len(graph.outputs) - len(carried)
        self.updates = dict(zip(carried, graph.outputs[count:], strict=True))
        self.graph = replace(graph, outputs=graph.outputs[:count])
        self.params, data = graph.inputs[: len(trainable)], graph.inputs[len(trainable) :]
        self.active = active_values(graph, itertools.compress(self.params, trainable), graph.outputs[:terms])
        self.costs = {op: eqn_cost(op.eqn) for op in graph.ops}
        self.on_params, on_data = reached(graph.ops, self.params), reached(graph.ops, data)
        heavy = (op for op in graph.ops if self.costs[op].matmul_flops or _reads(op, self.on_params))
        starts = {op for op in heavy if _reads(op, on_data)} | {op for op in graph.ops if op.has_side_effects}
        inside = reached(graph.ops, (value for op in starts for value in op.outputs))
        self.ops = [op for op in graph.ops if op in starts or _reads(op, inside)]
        # Where in the chain each of its values is made.
        self.made = {value: index for index, op in enumerate(self.ops) for value in op.outputs}

    @cached_property
    def first_need(self) -> dict[Value, int]:
        """For each value outside the chain, the index of the first op in it that depends on that value."""
        index = {op: number for number, op in enumerate(self.ops)}
        needs = dict.fromkeys(self.graph.outputs, len(self.ops))
        for op in reversed(self.graph.ops):
            when = index[op] if op in index else min(needs.get(v, len(self.ops)) for v in op.outputs)
            for value in op.inputs:
                needs[value] = min(when, needs.get(value, when))
        return needs

    @cached_property
    def places(self) -> list[CutPoint]:
        """Both ends, and the narrowest place between each two ops that read weights or multiply matrices."""
        marks = [0, *itertools.accumulate(map(self._landmarks, self.ops))]
        widths = self._widths()
        for start, stop in self._state_spans():
            widths[start + 1 : stop + 1] = [math.inf] * (stop - start)
        found = []
        for mark, indices in itertools.groupby(range(len(self.ops) + 1), marks.__getitem__):
            best = min(reversed(list(indices)), key=widths.__getitem__)
            found.append(CutPoint(mark, best, widths[best]))
        inner = [place for place in found[1:-1] if place.width < math.inf]
        return [CutPoint(0, 0, 0), *inner, CutPoint(max(1, marks[-1]), len(self.ops), 0)]

    def work_before(self) -> list[int]:
        """For each place, the FLOPs of a whole step before it."""
        steps = [0] * (len(self.ops) + 1)
        for op in self.graph.ops:
            if op.outputs:
                index = self.made.get(op.outputs[0], self.first_need.get(op.outputs[0], len(self.ops)))
                steps[min(index, max(0, len(self.ops) - 1))] += sum(self.work(op))
        before = [0, *itertools.accumulate(steps)]
        return [before[place.before] for place in self.places]

    def work(self, op: Op) -> Work:
        flops = self.costs[op].flops
        if self.active.isdisjoint(op.outputs):
            return Work(flops)
        inputs = sum(value in self.made for value in op.inputs if value in self.active)
        weights = any(value not in self.made for value in op.inputs if value in self.active)
        if not op.is_a(Kind.MATMUL):
            inputs = int(inputs > 0 or op.is_a(Kind.LOOP))
        is_replayed = bool(regions_of(op)) or (op.is_a(Kind.LOOP) and _has_checkpoint(op))
        return Work(flops, flops * (inputs + is_replayed), flops * weights)

    def large_loop(self, share: float) -> Op | None:
        """A loop or a conditional that does more than `share` of the work."""
        limit = share * sum(sum(self.work(op)) for op in self.graph.ops)
        compounds = (op for op in self.ops if op.is_a(Kind.LOOP) or op.name == "cond")
        loops = (op for op in compounds if op.params.get("length") != 1)
        return next((op for op in loops if sum(self.work(op)) > limit), None)

    def long_lived_state(self, share: float) -> Op | None:
        """An op that changes state which was first read more than `share` of the work before."""
        before = [0, *itertools.accumulate(sum(self.work(op)) for op in self.ops)]
        long = (
            stop for start, stop in self._state_spans() if before[stop] - before[start] > share * before[-1]
        )
        return next((self.ops[stop] for stop in long), None)

    def _state_spans(self) -> list[tuple[int, int]]:
        """For the state that the chain changes, the indices of its first reader and of that change."""
        made = {self.params[at]: self.made[new] for at, new in self.updates.items() if new in self.made}
        return [(min(stop, self.first_need.get(old, stop)), stop) for old, stop in made.items()]

    def edges(self, marks: Sequence[int]) -> list[int]:
        """The index at which each stage starts, and then the end, for cuts as near to `marks` as can be."""

        def nearest(mark: int) -> int:
            return min(self.places, key=lambda place: abs(place.mark - mark)).before

        return [0, *map(nearest, marks), len(self.ops)]

    def first_readers(self, edges: Sequence[int]) -> list[int | None]:
        """For each parameter, the first stage that needs it."""
        needs = self.first_need
        return [_stage_at(edges, needs[value]) if value in needs else None for value in self.params]

    def stages(self, edges: Sequence[int], owners: Sequence[int]) -> list[StageGraph]:
        """`owners` gives the stage on which each parameter lives."""
        graph, count = self.graph, len(edges) - 1
        homes = {op: _stage_at(edges, index) for index, op in enumerate(self.ops)}
        homes |= self._summaries(edges, owners)
        born = {value: stage for op, stage in homes.items() for value in op.outputs}
        loose = [op for op in graph.ops if op not in homes]
        position_of = {value: position for position, value in enumerate(graph.inputs)}
        stages: list[StageGraph] = []
        outgoing = graph.outputs
        for stage in reversed(range(count)):
            own = [op for op in graph.ops if homes.get(op) == stage]
            carried = {at: new for at, new in self.updates.items() if born.get(new, owners[at]) == stage}
            while True:  # To make one new value may read more state.
                wanted = (*outgoing, *carried.values())
                chosen = {*own, *makers(loose, [*free_values(own), *wanted])}
                ops = [op for op in graph.ops if op in chosen]
                reads = dict.fromkeys((*free_values(ops), *wanted))
                found = {
                    at: new for at, new in self.updates.items() if at in carried or self.params[at] in reads
                }
                if found == carried:
                    break
                carried = found
            if late := [new for new in carried.values() if born.get(new, stage) > stage]:
                raise ValueError(
                    f"Stage {stage} needs the state that {graph.producers[late[0]].source} changes in a "
                    "later stage, so microbatches would wait for each other. Cut the stages with Pipeline."
                )
            incoming = tuple(sorted(value for value in reads if born.get(value, stage) < stage))
            inputs = tuple(position_of[value] for value in reads if value in position_of)
            first = self.ops[edges[stage]] if edges[stage] < edges[stage + 1] else None
            stages.append(StageGraph(graph, ops, inputs, incoming, outgoing, carried, self.active, first))
            outgoing = incoming
        return stages[::-1]

    def _summaries(self, edges: Sequence[int], owners: Sequence[int]) -> dict[Op, int]:
        """Scalars of the parameters alone, such as weight decay, are made where those parameters live."""
        earliest = dict(zip(self.params, owners, strict=True))
        homes, of_state = {}, set(makers(self.graph.ops, self.updates.values(), self.made))
        for op in self.graph.ops:
            stages = [earliest[value] for value in op.inputs if value in earliest]
            if stages and op not in of_state and op.outputs and op.outputs[0] not in self.made:
                earliest.update(dict.fromkeys(op.outputs, max(stages)))
                if all(math.prod(shape) == 1 for shape in op.shapes[len(op.inputs) :]):
                    need = min(self.first_need.get(value, len(self.ops)) for value in op.outputs)
                    homes[op] = min(max(stages), _stage_at(edges, need))
        return homes

    def _landmarks(self, op: Op) -> int:
        """A scan over stacked weights counts once per layer, so that cutting it moves no mark."""
        if any(map(self._is_weight, scanned_operands(op))):
            return int(op.params["length"])
        return int(any(map(self._is_weight, op.inputs)) or self.costs[op].matmul_flops > 0)

    def _is_weight(self, value: Value) -> bool:
        return value in self.on_params and value not in self.made

    def _widths(self) -> list[float]:
        """The bytes that cross each index, doubled where a cut would part a matmul from its bias."""
        last_read = {value: index for index, op in enumerate(self.ops) for value in op.inputs}
        last_read |= dict.fromkeys(self.graph.outputs, len(self.ops))
        changes = [0] * (len(self.ops) + 2)
        for value, index in self.made.items():
            changes[index + 1] += self.graph.size_bytes(value)
            changes[last_read.get(value, index) + 1] -= self.graph.size_bytes(value)
        after_matmul = [False, *(op.is_a(Kind.MATMUL) for op in self.ops), False]
        widths = itertools.accumulate(changes)
        return [width * (1 + flag) for width, flag in zip(widths, after_matmul, strict=True)]


def _reads(op: Op, values: set[Value]) -> bool:
    return not values.isdisjoint(op.inputs)


def _stage_at(edges: Sequence[int], index: int) -> int:
    return bisect.bisect_right(edges, index, hi=len(edges) - 1) - 1


def _has_checkpoint(op: Op) -> bool:
    return any(op_name(eqn) == "checkpoint" for eqn in inner_eqns(op.eqn))
