"""Cotangents that are known to be zero. To compute with them would turn an infinite slope into a NaN."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remat.compat.bodies import scan_arity
from remat.compat.jaxprs import inner_jaxprs
from remat.graph.ir import Env, Graph, Op, Value, flatten
from remat.graph.linearity import is_linear_op
from remat.graph.toolkit import (
    with_bodies,
)
from remat.pipeline.compile.passes.cutting import Subgraph

_HAS_BODIES = frozenset({"checkpoint", "cond", "jit", "scan", "shard_map"})
_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "mul"})


def run_with_zeros(program: Subgraph | Graph, known: Mapping[Value, Any], zeros: Collection[Value]) -> Env:
    """`program(known)`, where the values in `zeros` are zero and so is every product with one."""
    env, (zeros, constant) = {**program.constants, **known}, _spread(program, zeros)
    for op in program.ops:
        operands = [env[value] for value in op.inputs]
        if op.name in _HAS_BODIES and not zeros.isdisjoint(op.inputs):
            results = _run_bodies(op, operands, [v in zeros or v in constant for v in op.inputs])
        else:
            results = op.bind(*operands)
        env.update(
            (v, jnp.zeros_like(x) if v in zeros else x) for v, x in zip(op.outputs, results, strict=True)
        )
    return env


def _spread(program: Subgraph | Graph, given: Collection[Value]) -> tuple[set[Value], set[Value]]:
    """The values that are zero because the `given` ones are, and those that are zero anyway."""
    zeros, constant = set(given), known_zeros(program)
    for op in program.ops:
        if zeros.isdisjoint(op.inputs):
            continue
        flags = [value in zeros or value in constant for value in op.inputs]
        if op.name in _HAS_BODIES:
            zeros.update(itertools.compress(op.outputs, _through_bodies(op, flags)[1]))
        elif _gives_zero(op, flags):
            zeros.update(op.outputs)
    return zeros, constant


def _through_bodies(op: Op, flags: list[bool]) -> tuple[list[bool], list[bool]]:
    """Which inputs of the bodies are zero on every trip, and which results are zero in every branch."""
    inputs, bodies = flags[op.name == "cond" :], list(map(flatten, inner_jaxprs(op.eqn)))
    consts, carries = scan_arity(op.eqn) if op.name == "scan" else (0, 0)
    while True:
        found = [
            set().union(*_spread(body, list(itertools.compress(body.inputs, inputs)))) for body in bodies
        ]
        results = [
            all(body.outputs[port] in zeros for body, zeros in zip(bodies, found, strict=True))
            for port in range(len(op.outputs))
        ]
        staying = [inputs[consts + port] and results[port] for port in range(carries)]
        if staying == inputs[consts : consts + carries]:
            return inputs, staying + results[carries:]
        inputs[consts : consts + carries] = staying


def _run_bodies(op: Op, operands: list[Any], flags: list[bool]) -> list[Any]:
    inputs = _through_bodies(op, flags)[0]

    def run(body: Graph, *args: Any) -> list[Any]:
        env = run_with_zeros(body, body.environment(args), list(itertools.compress(body.inputs, inputs)))
        return [env[value] for value in body.outputs]

    bodies = [functools.partial(run, flatten(jaxpr)) for jaxpr in inner_jaxprs(op.eqn)]
    if op.name == "checkpoint":  # All that is left of one in a backward pass is its barrier.
        return bodies[0](*jax.lax.optimization_barrier(operands))
    return with_bodies(op, bodies, operands)


def known_zeros(program: Subgraph | Graph) -> set[Value]:
    """The values that are zero whatever the program reads, as the gradient of an unused input is."""
    zeros = _zero_constants(program)
    for op in program.ops:
        if is_linear_op(op) and zeros.issuperset(op.inputs):
            zeros.update(op.outputs)
    return zeros


def _zero_constants(program: Subgraph | Graph) -> set[Value]:
    return {value for value, constant in program.constants.items() if _is_zero(constant)}


def _is_zero(constant: Any) -> bool:
    if isinstance(constant, jax.Array) or np.size(constant) != 1:
        return False
    # The tangent of an integer has the type float0, which holds no number to compare.
    return bool(np.asarray(constant).dtype != jax.dtypes.float0 and np.all(constant == 0))


def _gives_zero(op: Op, flags: list[bool]) -> bool:
    """`flags` says which operands are zero."""
    if op.name in _PRODUCTS:
        return any(flags)
    if op.name == "div":
        return flags[0]
    if op.name == "select_n":
        return all(flags[1:])
    return is_linear_op(op) and all(flags)
