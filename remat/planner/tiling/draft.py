"""A graph being divided into groups: who makes and reads each value, and what sort of value it is."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from jax.sharding import AbstractMesh

from remat.graph.axes import Prover, draws_by_position
from remat.graph.ir import Graph, Op, Value, is_inexact
from remat.graph.primitives import Kind, names_of
from remat.graph.toolkit import free_values, needed_ops, substituted

_VIEWS = (names_of(Kind.LAYOUT) | {"convert_element_type"}) - {"tile"}
_CHEAP = (names_of(Kind.ELEMENTWISE) | _VIEWS | {"bitcast_convert_type", "gather", "iota", "slice"}) - {
    "name"
}

# Longer recipes are not worth repeating in each group.
_MOST_COPIED_OPS = 64


def meshes_of(graph: Graph, values: Iterable[Value]) -> set[AbstractMesh]:
    """A constant is left out, since it needs no op to bring it into a loop."""
    avals = (graph.avals[value] for value in values if value not in graph.constants)
    return {
        aval.sharding.mesh for aval in avals if hasattr(aval, "sharding") and not aval.sharding.mesh.empty
    }


class Draft:
    """Indexes a graph, and lets a group take its own copy of the ops that make a cheap value.

    A *view* is an input of the graph, rearranged or cast. A *generated* value is a cheap function of values
    at most half its size. A *passive* value comes from integers, random bits and scalars alone.
    """

    def __init__(self, graph: Graph, wanted: Iterable[Value]) -> None:
        self.avals = list(graph.avals)
        self.wanted = frozenset(wanted)
        self.graph = replace(graph, avals=self.avals, ops=needed_ops(graph.ops, self.wanted))
        self.prover = Prover(self.graph)
        self.producers = self.graph.producers
        self.position = {op: number for number, op in enumerate(self.graph.ops)}
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        self.originals: dict[Value, Value] = {}
        self.claimed: set[Op] = set()
        self._read_by_groups: set[Value] = set()

        leaves = {*graph.inputs, *graph.constants}
        self.views = set(leaves)
        self.passive = {v for v in leaves if not is_inexact(self.avals[v]) or self.count(v) <= 1}
        self.random: set[Value] = set()
        self.generated: dict[Value, int] = {}  # The count of the largest value behind each.
        self.depth: dict[Value, int] = defaultdict(int)  # Matmuls on the longest path to each.
        for op in self.graph.ops:
            self._classify(op)

    def count(self, value: Value) -> int:
        return math.prod(getattr(self.avals[value], "shape", (0,)))

    def depth_at(self, op: Op) -> int:
        return max((self.depth[value] for value in op.inputs), default=0)

    def in_order(self, ops: Iterable[Op]) -> list[Op]:
        return sorted(ops, key=self.position.__getitem__)

    def results(self, ops: Collection[Op]) -> list[Value]:
        """What `ops` make for other ops, or for the caller."""
        made = (value for op in self.in_order(ops) for value in op.outputs)
        return [value for value in made if value in self.wanted or self.is_read_outside(value, ops)]

    def is_read_outside(self, value: Value, ops: Collection[Op]) -> bool:
        return value in self._read_by_groups or any(reader not in ops for reader in self.readers[value])

    def claim(self, ops: Iterable[Op], stand_ins: Iterable[Op]) -> None:
        """Give `ops` to a group, which will run `stand_ins` in their place."""
        self.claimed.update(ops)
        self._read_by_groups.update(free_values(stand_ins))

    def with_copies(self, members: Collection[Op], largest: int) -> tuple[list[Op], list[Op]]:
        """Private copies of the ops behind the members' cheap inputs, and the members, made to read those."""
        inputs = {value for op in members for value in op.inputs if self.producers.get(value) not in members}
        home = meshes_of(self.graph, self.results(members))
        recipes = {op for value in inputs for op in self._recipe(value, largest, members, home)}
        renamed: dict[Value, Value] = {}
        copies = []
        for op in self.in_order(recipes):
            (value,) = op.outputs
            renamed[value] = copy = len(self.avals)
            self.avals.append(self.avals[value])
            copies.append(substituted(op, renamed))
            self.originals[copy], self.producers[copy] = value, copies[-1]
        return copies, [substituted(op, renamed) for op in self.in_order(members)]

    def _recipe(
        self, value: Value, largest: int, members: Collection[Op], home: set[AbstractMesh]
    ) -> set[Op]:
        """The ops to repeat inside a loop, so that `value` need never exist whole."""
        # Repeating differentiated work costs a gradient in the loop, so it must save something.
        if value not in self.views and value not in self.passive and 8 * self.count(value) < largest:
            return set()
        ops, stack = set(), [value]
        while stack:
            op = self.producers.get(made := stack.pop())
            is_cheap = made in self.views or made in self.generated
            # What enters `auto_axes` does so before a loop that lies within.
            enters = op and meshes_of(self.graph, [made]) == home < meshes_of(self.graph, op.ports)
            if op and is_cheap and op not in ops and op not in self.claimed and not enters:
                ops.add(op)
                stack += op.inputs
                if len(ops) > _MOST_COPIED_OPS or any(self.producers.get(v) in members for v in op.inputs):
                    return set()
        return ops

    def _classify(self, op: Op) -> None:
        for value in dict.fromkeys(op.inputs):
            self.readers[value].append(op)
        depth = self.depth_at(op) + op.is_a(Kind.MATMUL)
        passive = self.passive.issuperset(op.inputs)
        for value in op.outputs:
            self.depth[value] = depth
            if passive or self.count(value) <= 1:
                self.passive.add(value)
        if passive and (op.is_a(Kind.RANDOM) or not self.random.isdisjoint(op.inputs)):
            self.random.update(op.outputs)
        # Any other scatter can join a cluster, which a passive value never does.
        is_one_hot = passive and op.is_a(Kind.SCATTER)
        if (op.name in _CHEAP or is_one_hot or draws_by_position(op)) and len(op.outputs) == 1:
            count = self.count(made := op.outputs[0])
            source = max((self.generated.get(value, self.count(value)) for value in op.inputs), default=0)
            if op.name in _VIEWS and op.inputs[0] in self.views and count == source > 1:
                self.views.add(made)
            elif count >= max(2 * source, 2):
                self.generated[made] = source
