"""Cotangents that are known to be zero. To compute with them would turn an infinite slope into a NaN.

The backward pass of `x -> (2 * x, sqrt(x))` is `2 * da + db / (2 * sqrt(x))`. If nothing used the root, `db`
is zero, and at `x = 0` the second term must be 0 and not 0 / 0. JAX gets that right with symbolic zeros, but
our backward pass is traced before it is known which cotangents will be missing. So an op that is linear in
zeros is taken to give zeros, inside bodies too.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from remat._types import Array
from remat.compat.bodies import Body
from remat.graph.ir import Env, Graph, Op, Value, flatten, run
from remat.graph.linearity import is_linear_op, is_scalar_zero, zero_values
from remat.graph.toolkit import REBUILDABLE, bodies_of, reached, with_bodies


def run_with_zeros(program: Graph, known: Mapping[Value, Array], zeros: Collection[Value]) -> Env:
    """All that `program` makes of `known`, where `zeros` are zero and so is every product with one."""
    zero = zero_values(program, zeros) if zeros else set()
    missing = reached(program.ops, zeros) & zero

    def apply(op: Op, operands: list[Array]) -> list[Array]:
        if op.name in REBUILDABLE and not missing.isdisjoint(op.inputs):
            results = _run_bodies(op, operands, zero)
        else:
            results = op.bind(*operands)
        return [jnp.zeros_like(x) if v in missing else x for v, x in zip(op.outputs, results, strict=True)]

    run(program.ops, env := {**program.constants, **known}, apply)
    return env


def known_zeros(program: Graph) -> set[Value]:
    """The values that are zero whatever the program reads, as the gradient of an unused input is."""
    constants = (value for value, constant in program.constants.items() if is_scalar_zero(constant))
    return reached(program.ops, constants, is_linear_op, alone=True)


def _run_bodies(op: Op, operands: list[Array], zero: Collection[Value]) -> list[Array]:
    def run_body(body: Body, *args: Array) -> list[Array]:
        graph = flatten(body.jaxpr)
        # A carry is zero on every trip only if it ends so.
        filled = {first for last, first in body.carries.items() if op.ports[last] not in zero}
        pairs = zip(body.inputs, graph.inputs, strict=True)
        given = [value for port, value in pairs if op.inputs[port] in zero and port not in filled]
        env = run_with_zeros(graph, graph.environment(args), given)
        return [env[value] for value in graph.outputs]

    bodies = [functools.partial(run_body, body) for body in bodies_of(op)]
    if op.name == "checkpoint":  # All that is left of one in a backward pass is its barrier.
        return bodies[0](*jax.lax.optimization_barrier(operands))
    return with_bodies(op, bodies, operands)
