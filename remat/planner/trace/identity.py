"""Which program a plan is for."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass

import jax

from remat.graph.digests import digest, outline
from remat.graph.ir import Graph
from remat.planner.trace.normalise import opened
from remat.planner.trace.program import Program


@dataclass(frozen=True)
class Identity:
    """A traced program, before the planner has moved or rewritten any op.

    `digest` decides equality, and the rest is there to say what differs. A file of version 1 has no such
    digest, and is known by its arguments and by its ops in any order.
    """

    digest: str | None
    name: str = dataclasses.field(compare=False)
    arguments: tuple[tuple[str, str], ...] = dataclasses.field(compare=False)
    ops: tuple[str, ...] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, program: Program) -> Identity:
        graph, musts = opened(program.bare_jaxpr)
        marks = [(i, musts[v].name) for i, op in enumerate(graph.ops) for v in op.outputs if v in musts]
        ops = tuple(outline(graph, op) for op in graph.ops)
        return cls(digest(graph, extra=marks), program.name, program.arguments, ops)

    def check(self, program: Program, planned_version: str) -> None:
        """Raise unless `program` is this one."""
        if (other := Identity.of(program)) == self:
            return
        if difference := self._argument_difference(other):
            raise ValueError(f"The plan was made for other arguments: {difference}. Plan again for these.")
        if self.digest is None and Counter(self.ops) == Counter(other.ops):
            return
        difference = self._op_difference(other, opened(program.bare_jaxpr)[0])
        if planned_version != jax.__version__:
            raise ValueError(
                f"The plan was made with jax {planned_version}, and under jax {jax.__version__} "
                f"{other.name} traces to a different graph: {difference}. Plan again with remat.plan."
            )
        raise ValueError(
            f"The plan was made for a different function ({self.name}) than this one ({other.name}): "
            f"{difference}. Plan again with remat.plan."
        )

    def _argument_difference(self, other: Identity) -> str:
        if [kind for _, kind in self.arguments] == [kind for _, kind in other.arguments]:
            return ""
        planned, given = dict(self.arguments), dict(other.arguments)
        for path in {**planned, **given}:
            if path not in planned:
                return f"{path} is an array of {given[path]}, where the plan had none or a Python number"
            if planned[path] != given.get(path):
                found = given.get(path, "missing or not an array")
                return f"{path} is {found}, but the plan is for {planned[path]}"
        return "they are in another order"

    def _op_difference(self, other: Identity, graph: Graph) -> str:
        for index, (planned, given) in enumerate(itertools.zip_longest(self.ops, other.ops)):
            if planned is None or given is None:
                return f"it has {len(other.ops)} ops, and the plan is for {len(self.ops)}"
            if planned != given:
                return f"op {index} at {graph.ops[index].source} is `{given}`, where the plan has `{planned}`"
        return "like ops differ in their operands, parameters, bodies or MUST_ choices"
