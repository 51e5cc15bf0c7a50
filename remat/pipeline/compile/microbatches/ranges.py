"""Whether numbers may be scaled without overflowing or vanishing, as they could in float16 or float8.

Starting a backward pass from 1 and scaling the gradients by 1e-4 afterwards is exact in float32.
In float16 the unscaled cotangents could pass 65,504 on the way.
"""

from __future__ import annotations

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from remat._types import Array, Aval, PyTree
from remat.compat.jaxprs import all_eqns, aval_of, inner_eqns
from remat.graph.ir import Graph, Value, is_inexact
from remat.graph.primitives import Kind, is_a
from remat.graph.toolkit import of_some, reached


def is_narrow(graph: Graph, trained: Collection[Value], terms: int) -> bool:
    """Whether a cotangent of the wrong scale, for the first `terms` outputs, could overflow or vanish."""
    eqns = [eqn for op in graph.ops for eqn in (op.eqn, *inner_eqns(op.eqn))]
    if any(is_a(eqn, Kind.CUSTOM_RULE) for eqn in eqns):  # A rule may use types that its function does not.
        try:
            eqns += all_eqns(_gradient(graph, trained, terms))
        except Exception:  # A loss that is only evaluated need not have a gradient.
            return True
    return any(_has_narrow_range(aval_of(var)) for eqn in eqns for var in eqn.outvars)


def bears_scaling(loss: Graph, sums: Collection[Value]) -> bool:
    """Whether sums that are scaled up to the whole batch would neither overflow nor be rounded coarsely.

    In float16 a mean is safe, but one microbatch's sum, times their number, may be too large.
    """
    moving = reached(loss.ops, sums)
    ops = [op for op in loss.ops if not moving.isdisjoint(op.outputs)]
    means = reached(ops, (op.outputs[0] for op in ops if op.name == "div"))
    return all(op.name != "reduce_precision" for op in ops) and not any(
        _has_narrow_range(aval := loss.avals[value]) and (value not in means or aval.dtype != jnp.float16)
        for value in moving
    )


def _has_narrow_range(aval: Aval) -> bool:
    return is_inexact(aval) and aval.dtype.itemsize < 4 and aval.dtype != jnp.bfloat16


def _gradient(graph: Graph, trained: Collection[Value], terms: int) -> Jaxpr:
    avals = [graph.avals[value] for value in graph.inputs]
    positions = [k for k, value in enumerate(graph.inputs) if value in trained and is_inexact(avals[k])]

    def gradient(*args: Array) -> PyTree:
        losses = of_some(lambda *args: graph(*args)[:terms], args, positions)
        results, pullback = jax.vjp(losses, *(args[k] for k in positions))
        return pullback(results)

    return jax.make_jaxpr(gradient)(*avals)
