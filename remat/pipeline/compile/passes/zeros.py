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
import numpy as np

from remat._types import Array
from remat.compat.bodies import Body
from remat.graph.ir import Env, Graph, Op, Value, flatten, run
from remat.graph.linearity import is_linear_op
from remat.graph.primitives import Kind
from remat.graph.toolkit import REBUILDABLE, bodies_of, links, reached, with_bodies


def run_with_zeros(program: Graph, known: Mapping[Value, Array], zeros: Collection[Value]) -> Env:
    """All that `program` makes of `known`, where `zeros` are zero and so is every product with one."""
    missing, constant = _spread(program, zeros)

    def apply(op: Op, operands: list[Array]) -> list[Array]:
        if op.name in REBUILDABLE and not missing.isdisjoint(op.inputs):
            results = _run_bodies(op, operands, _zero_ports(op, missing, constant))
        else:
            results = op.bind(*operands)
        return [jnp.zeros_like(x) if v in missing else x for v, x in zip(op.outputs, results, strict=True)]

    run(program.ops, env := {**program.constants, **known}, apply)
    return env


def known_zeros(program: Graph) -> set[Value]:
    """The values that are zero whatever the program reads, as the gradient of an unused input is."""
    constants = (value for value, constant in program.constants.items() if _is_zero(constant))
    return reached(program.ops, constants, is_linear_op, alone=True)


def _is_zero(constant: Array) -> bool:
    if isinstance(constant, jax.Array) or np.size(constant) != 1:
        return False
    # The tangent of an integer has the type float0, which holds no number to compare.
    return bool(np.asarray(constant).dtype != jax.dtypes.float0 and np.all(constant == 0))


def _spread(program: Graph, given: Collection[Value]) -> tuple[set[Value], set[Value]]:
    """The values that are zero because the `given` ones are, and those that are zero anyway."""
    missing, constant = set(given), known_zeros(program)
    for op in program.ops:
        if not missing.isdisjoint(op.inputs):
            missing.update(op.ports[p] for p in _zero_ports(op, missing, constant) if p >= len(op.inputs))
    return missing, constant


def _zero_ports(op: Op, missing: set[Value], constant: set[Value]) -> set[int]:
    """The operands that are zero on every trip, and the results that are in every branch."""
    zeros = {port for port, value in enumerate(op.inputs) if value in missing or value in constant}
    results = set(range(len(op.inputs), len(op.ports)))
    if op.name in REBUILDABLE:
        return _through_bodies(op, zeros, results)
    if len(op.inputs) == len(op.outputs) and op.is_a(Kind.ALIAS) and is_linear_op(op):  # Such as a barrier.
        return zeros | {len(op.inputs) + port for port in zeros}
    is_zero = any(group and zeros.issuperset(group) for group in op.traits.linear(op.eqn))
    return zeros | results if is_zero else zeros


def _through_bodies(op: Op, zeros: set[int], results: set[int]) -> set[int]:
    bodies = bodies_of(op)
    for body in bodies:
        graph = flatten(body.jaxpr)
        found = set.union(*_spread(graph, _inputs_at(zeros, body, graph)))
        results = results & {port for port, value in links(body, graph) if value in found}
    # A carry is zero only if it starts so and stays so.
    carried = (set(ends) for ends in bodies[0].carries.items())
    lost = {port for ends in carried if not ends <= zeros | results for port in ends}
    return _through_bodies(op, zeros - lost, results - lost) if zeros & lost else zeros | (results - lost)


def _run_bodies(op: Op, operands: list[Array], zeros: set[int]) -> list[Array]:
    def run_body(body: Body, *args: Array) -> list[Array]:
        graph = flatten(body.jaxpr)
        env = run_with_zeros(graph, graph.environment(args), _inputs_at(zeros, body, graph))
        return [env[value] for value in graph.outputs]

    bodies = [functools.partial(run_body, body) for body in bodies_of(op)]
    if op.name == "checkpoint":  # All that is left of one in a backward pass is its barrier.
        return bodies[0](*jax.lax.optimization_barrier(operands))
    return with_bodies(op, bodies, operands)


def _inputs_at(ports: set[int], body: Body, graph: Graph) -> list[Value]:
    return [value for port, value in zip(body.inputs, graph.inputs, strict=True) if port in ports]
