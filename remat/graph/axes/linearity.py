"""Whether a backward rule is linear in its cotangents, as one that clips them is not.

A loop over tiles counts on that: it pulls zeros back through the rows that it repeats, pulls a cotangent back
in parts, and scales a gradient after making it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from remat.graph.ir import Graph, Op, Value

# In other types, rounding or underflow would depend on the scale.
WIDE_RANGED = jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128

# Ops that are linear in all their inputs at once, and ops that are so in any one of the listed inputs.
LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate convert_element_type copy name neg pad reduce_sum reshape
    reshard select_n sharding_constraint slice squeeze stack sub transpose""".split()  # noqa: SIM905
)
_LINEAR_IN_ONE = {"div": (0,), "dot_general": (0, 1), "mul": (0, 1)}


def is_linear(graph: Graph, sources: Iterable[Value], results: Iterable[Value]) -> bool:
    """Whether `results` are proved linear in `sources`. A constant term is allowed only if it is zero."""
    linear = set(sources)
    reached = set(linear)
    linear.update(v for v, x in graph.constants.items() if _is_scalar_zero(x))
    for op in graph.ops:
        if _stays_linear(op, linear, reached) and all(_is_wide(graph, value) for value in op.outputs):
            linear.update(op.outputs)
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return linear.issuperset(results)


def _stays_linear(op: Op, linear: Collection[Value], reached: Collection[Value]) -> bool:
    if op.name == "select_n":
        return op.inputs[0] not in reached and all(value in linear for value in op.inputs[1:])
    if op.name in LINEAR:
        return all(value in linear for value in op.inputs)
    ports = [port for port, value in enumerate(op.inputs) if value in reached]
    return len(ports) == 1 and ports[0] in _LINEAR_IN_ONE.get(op.name, ()) and op.inputs[ports[0]] in linear


def _is_wide(graph: Graph, value: Value) -> bool:
    return hasattr(aval := graph.avals[value], "dtype") and aval.dtype in WIDE_RANGED


def _is_scalar_zero(constant: Any) -> bool:
    return np.ndim(constant) == 0 and jnp.issubdtype(jnp.result_type(constant), jnp.number) and not constant
