"""What the forward pass keeps for the backward pass, traced back to the ops that made it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from remat.compat.bodies import scan_arity
from remat.compat.jaxprs import inner_jaxprs
from remat.graph.digests import type_text
from remat.graph.ir import Graph, Op, Value, flatten, is_call_or_checkpoint
from remat.graph.partitions import shard_count, splits
from remat.planner.trace.gradients import of_varied
from remat.planner.verify.measuring import Meter

# Differentiation wraps residuals in these, under its own source lines.
_WRAPPERS = frozenset({"reduce_precision", "optimization_barrier", "copy"})


@dataclass(frozen=True)
class Residual:
    """`eqns` are the op that made it and the calls and loops round that op, outermost first."""

    size_bytes: int
    type: str
    eqns: tuple[JaxprEqn, ...]


def residuals(meter: Meter) -> Iterator[Residual]:
    """Each value that `jax.vjp` holds on the device, but for the arguments, which are there anyway."""
    graph = flatten(_forward_jaxpr(meter), is_call_or_checkpoint)
    found = splits(graph, dict(zip(graph.inputs, meter.splits, strict=True)))
    tracer = _Makers(graph)
    for value in dict.fromkeys(graph.outputs):
        aval = graph.avals[value]
        if (eqns := tracer.of(value)) and getattr(aval, "memory_space", None) != jax.memory.Space.Host:
            yield Residual(graph.size_bytes(value) // shard_count(found[value]), type_text(aval), eqns)


def _forward_jaxpr(meter: Meter) -> Any:
    def forward(*operands: Any) -> list[Any]:
        loss = of_varied(meter.program.unplanned, meter.varied, operands)
        return jax.tree.leaves(jax.vjp(loss, [operands[index] for index in meter.varied], has_aux=True)[1])

    return jax.make_jaxpr(forward)(*meter.structs)


class _Makers:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._ops = {value: op for op in graph.ops for value in op.outputs}
        self._bodies: dict[Op, list[_Makers]] = {}

    def of(self, value: Value) -> tuple[JaxprEqn, ...]:
        """The equations behind `value`, or none for an input or a constant."""
        if (op := self._ops.get(value)) is None:
            return ()
        position = op.outputs.index(value)
        if op.name in _WRAPPERS:
            return self.of(op.inputs[position])
        if op.name not in ("scan", "cond", "shard_map", "jit"):
            return *op.callers, op.eqn
        if op not in self._bodies:
            self._bodies[op] = [
                _Makers(flatten(body, is_call_or_checkpoint)) for body in inner_jaxprs(op.eqn)
            ]
        inner = [body._of_result(position, op) for body in self._bodies[op]]
        # A cond's other branches fill the place with zeros, which have no line of their own.
        return *op.callers, op.eqn, *max(inner, key=_is_computed)

    def _of_result(self, position: int, op: Op) -> tuple[JaxprEqn, ...]:
        graph = self._graph
        value = graph.outputs[position]
        while (maker := self._ops.get(value)) is not None and maker.name in _WRAPPERS:
            value = maker.inputs[maker.outputs.index(value)]
        if op.name == "scan" and value in graph.inputs:  # a stack of carries: each is the last trip's result
            consts, carries = scan_arity(op.eqn)
            if 0 <= (carry := graph.inputs.index(value) - consts) < carries:
                value = graph.outputs[carry]
        return self.of(value)


def _is_computed(eqns: tuple[JaxprEqn, ...]) -> bool:
    return bool(eqns) and eqns[-1].primitive.name not in ("broadcast_in_dim", "empty", "empty2")
