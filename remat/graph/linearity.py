"""Proofs that part of a graph is linear, or affine, in some of its values.

A loop over tiles needs a backward rule to be linear in its cotangents, as one that clips them is not: it
pulls a cotangent back in parts, and scales a gradient after making it. Microbatches need the same of whatever
they apply to their own terms of a sum.

>>> from remat.graph.ir import flatten
>>> def is_linear_in_first(fun):
...     graph = flatten(jax.make_jaxpr(fun)(1.0, 2.0))
...     return is_linear(graph, graph.inputs[:1], graph.outputs)
>>> [is_linear_in_first(f) for f in (lambda g, x: g * jnp.cos(x), lambda g, x: g + x, lambda g, x: g * g)]
[True, False, False]
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from remat._types import Array, DType
from remat.compat.bodies import named_solve_bodies
from remat.graph.ir import Graph, Op, Value, flatten, is_inexact
from remat.graph.primitives import Derivative, Kind
from remat.graph.primitives.linear import Groups
from remat.graph.toolkit import REBUILDABLE, bodies_of, reached

# In other types, rounding or underflow would depend on the scale.
WIDE_RANGED: tuple[DType, ...] = tuple(
    map(np.dtype, (jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128))
)


def is_linear_op(op: Op) -> bool:
    """Whether it is linear in all its operands at once, so that its derivative reads none."""
    return any(len(group) == len(op.inputs) for group in op.traits.linear(op.eqn))


def is_multilinear_op(op: Op) -> bool:
    """Whether it is linear in each floating operand, so that its derivative only reads the others."""
    ports = {port for group in op.traits.linear(op.eqn) for port in group}
    return all(port in ports for port, aval in enumerate(op.avals[: len(op.inputs)]) if is_inexact(aval))


def is_affine_op(op: Op, moving: Collection[Value]) -> bool:
    """Whether its results are a constant plus multiples of its `moving` operands."""
    ports = {port for port, value in enumerate(op.inputs) if value in moving}
    floats = all(
        is_inexact(aval) for port, aval in enumerate(op.avals) if port in ports or port >= len(op.inputs)
    )
    return floats and any(ports.issubset(group) for group in op.traits.linear(op.eqn))


def is_affine(ops: Sequence[Op], sources: Iterable[Value]) -> bool:
    """Whether all that `ops` make of `sources` is a constant plus multiples of them."""
    moving = reached(ops, sources)
    return all(moving.isdisjoint(op.inputs) or is_affine_op(op, moving) for op in ops)


def is_linear(
    graph: Graph, sources: Iterable[Value], results: Iterable[Value], types: Collection[DType] = WIDE_RANGED
) -> bool:
    """Whether `results` are a linear function of `sources` that JAX can transpose, in these types alone."""
    return _Tracker(types).proves(graph, sources, results)


def adds_up(
    graph: Graph, terms: Iterable[Value], results: Iterable[Value], trusts: Callable[[Op], bool] | None = None
) -> bool:
    """Whether `results` are linear in `terms` but for rounding. An op that this `trusts` is taken to be."""
    return _Tracker(None, trusts).proves(graph, terms, results)


def zero_values(graph: Graph, zeros: Iterable[Value]) -> set[Value]:
    """The values that are zero when `zeros` are, in every branch and on every trip."""
    roles = _Tracker(None).roles(graph, dict.fromkeys(zeros, _Role(linear=True)))
    return {value for value, role in roles.items() if role.linear}


def is_scalar_zero(constant: Array) -> bool:
    """Whether a constant's only entry is the number 0. The tangent of an integer holds no number."""
    if isinstance(constant, jax.core.Tracer | jax.Ref) or np.size(constant) != 1:
        return False
    return jnp.issubdtype(jnp.result_type(constant), jnp.number) and not constant


class _Role(NamedTuple):
    """How a value depends on the sources. A zero is linear in them without being reached by them."""

    linear: bool = False
    reached: bool = False


@dataclass(frozen=True)
class _Tracker:
    """With no `types`, only values matter: neither rounding nor derivatives."""

    types: Collection[DType] | None
    trusts: Callable[[Op], bool] | None = None

    def proves(self, graph: Graph, sources: Iterable[Value], results: Iterable[Value]) -> bool:
        roles = self.roles(graph, dict.fromkeys(sources, _Role(linear=True, reached=True)))
        return all(roles.get(value, _Role()).linear for value in results)

    def roles(self, graph: Graph, given: dict[Value, _Role]) -> dict[Value, _Role]:
        roles = {value: _Role(linear=is_scalar_zero(x)) for value, x in graph.constants.items()} | given
        for op in graph.ops:
            found = self._of_results(op, [roles.get(value, _Role()) for value in op.inputs])
            for value, role in zip(op.outputs, found, strict=True):
                dtype = getattr(graph.avals[value], "dtype", None)
                is_wide = self.types is None or (dtype is not None and dtype in self.types)
                roles[value] = given.get(value) or role._replace(linear=role.linear and is_wide)
        return roles

    def _of_results(self, op: Op, inputs: list[_Role]) -> list[_Role]:
        is_reached = any(role.reached for role in inputs)
        if is_reached and self.trusts and self.trusts(op):
            return [_Role(all(role.linear for role in inputs if role.reached), True)] * len(op.outputs)
        if op.name in REBUILDABLE:
            return self._through_bodies(op, inputs)
        if self.types is not None and op.traits.derivative is Derivative.ZERO:
            return [_Role(False, is_reached)] * len(op.outputs)
        if len(inputs) == len(op.outputs) and op.is_a(Kind.ALIAS | Kind.MOVE) and is_linear_op(op):
            return inputs
        linear = any(
            all(role.linear if port in group else not role.reached for port, role in enumerate(inputs))
            for group in _linear_groups(op)
            if group
        )
        return [_Role(linear, is_reached)] * len(op.outputs)

    def _through_bodies(self, op: Op, inputs: list[_Role]) -> list[_Role]:
        bodies = bodies_of(op)
        if any(role.reached for port, role in enumerate(inputs) if port not in bodies[0].inputs):
            return [_Role(False, True)] * len(op.outputs)  # They pick the branch.
        graphs, carries = [flatten(body.jaxpr) for body in bodies], bodies[0].carries
        while True:
            each = (self._of_body(graph, [inputs[p] for p in bodies[0].inputs]) for graph in graphs)
            ports = [*inputs, *map(_either, *each)]
            for last, first in carries.items():
                ports[first] = ports[last] = _either(ports[first], ports[last])
            if ports[: len(inputs)] == inputs:
                return ports[len(inputs) :]
            inputs = ports[: len(inputs)]

    def _of_body(self, body: Graph, inputs: Sequence[_Role]) -> list[_Role]:
        roles = self.roles(body, dict(zip(body.inputs, inputs, strict=True)))
        return [roles[value] for value in body.outputs]


def _either(*roles: _Role) -> _Role:
    return _Role(all(role.linear for role in roles), any(role.reached for role in roles))


def _linear_groups(op: Op) -> Groups:
    if op.name != "custom_linear_solve":
        return op.traits.linear(op.eqn)
    body = named_solve_bodies(op.eqn)["solve"]
    solver, sides = flatten(body.jaxpr), list(body.carries.values())
    return [sides] if is_linear(solver, solver.inputs[-len(sides) :], solver.outputs) else []
