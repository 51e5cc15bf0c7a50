"""What the forward pass keeps for the backward pass, traced back to the ops that made it.

The residuals are the leaves of the pullback that `jax.vjp` returns, so they are whatever JAX really keeps,
under any policy or custom rule. One that comes out of a scan or a cond is followed into the body.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from remat._types import Array
from remat.compat.bodies import Body
from remat.compat.residuals import RESIDUAL_FILLERS, RESIDUAL_WRAPPERS
from remat.compat.traces import is_in_host_memory
from remat.graph.digests import type_text
from remat.graph.ir import Op, Value, flatten, is_call_or_checkpoint
from remat.graph.partitions import shard_count
from remat.graph.toolkit import REBUILDABLE, bodies_of, links, of_some
from remat.planner.trace.gradients import with_aux
from remat.planner.verify.measuring import GradientStep


@dataclass(frozen=True)
class Residual:
    """`eqns` are the op that made it and the calls and loops round that op, outermost first."""

    size_bytes: int
    type: str
    eqns: tuple[JaxprEqn, ...]


def residuals(step: GradientStep) -> Iterator[Residual]:
    """Each value that `jax.vjp` holds on the device, but for the arguments, which are there anyway."""

    def forward(*operands: Array) -> list[Array]:
        loss = of_some(with_aux(step.program.unplanned), operands, step.varied)
        return jax.tree.leaves(jax.vjp(loss, *(operands[index] for index in step.varied), has_aux=True)[1])

    origins = _Origins(jax.make_jaxpr(forward)(*step.structs))
    graph, found = origins.graph, step.splits_in(origins.graph)
    for value in dict.fromkeys(graph.outputs):
        if (eqns := origins.of(value)) and not is_in_host_memory(aval := graph.avals[value]):
            yield Residual(graph.size_bytes(value) // shard_count(found[value]), type_text(aval), eqns)


class _Origins:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.graph = flatten(jaxpr, is_call_or_checkpoint)
        self._bodies: dict[Op, list[tuple[Body, _Origins]]] = {}

    def of(self, value: Value) -> tuple[JaxprEqn, ...]:
        """The equations behind `value`, or none for an input or a constant."""
        if (op := self.graph.producers.get(value := self._unwrapped(value))) is None:
            return ()
        if op.name in REBUILDABLE and op not in self._bodies:
            self._bodies[op] = [(body, _Origins(body.jaxpr)) for body in bodies_of(op)]
        inner = [inside._of_result(body, op.ports.index(value)) for body, inside in self._bodies.get(op, ())]
        return *op.callers, op.eqn, *max(inner, key=_is_computed, default=())

    def _of_result(self, body: Body, port: int) -> tuple[JaxprEqn, ...]:
        values = dict(links(body, self.graph))
        # In a stack of carries, each is the result of the trip before.
        carried = {values[first]: values[last] for last, first in body.carries.items()}
        value = self._unwrapped(values[port])
        return self.of(carried.get(value, value))

    def _unwrapped(self, value: Value) -> Value:
        while (op := self.graph.producers.get(value)) is not None and op.name in RESIDUAL_WRAPPERS:
            value = op.inputs[op.outputs.index(value)]
        return value


def _is_computed(eqns: tuple[JaxprEqn, ...]) -> bool:
    return bool(eqns) and eqns[-1].primitive.name not in RESIDUAL_FILLERS
