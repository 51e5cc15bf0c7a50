"""Index arithmetic that can be evaluated before the program runs.

In `logits[arange(n), labels]`, only the entries of the first index show that row i reads row i.
"""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import jax
import numpy as np

from remat._types import Array
from remat.graph.ir import Graph, Op, Value
from remat.graph.linearity import is_scalar_zero
from remat.graph.primitives.folds import Indices
from remat.graph.toolkit import bodies_of

# Index arithmetic is evaluated only while it is this small and this shallow.
_MOST_ENTRIES = 2**24
_MOST_STEPS = 12
# Lower, because every operand of a loop is tried, and a mask is no index.
_MOST_PASSED_BYTES = 2**22


def known(graph: Graph, value: Value, steps: int = _MOST_STEPS) -> Indices | None:
    """The entries of an integer or boolean value that only constants determine, or None."""
    aval = graph.avals[value]
    if (
        getattr(getattr(aval, "dtype", None), "kind", None) not in ("b", "i", "u")
        or aval.size > _MOST_ENTRIES
    ):
        return None
    if value in graph.constants:
        constant = graph.constants[value]
        return None if isinstance(constant, jax.core.Tracer) else np.asarray(constant, aval.dtype)
    op = graph.producers.get(value)
    if not steps or op is None or op.traits.fold is None:
        return None
    operands = []
    for operand in op.inputs:
        if (entries := known(graph, operand, steps - 1)) is None:
            return None
        operands.append(entries)
    result = op.traits.fold(op.params, *operands)
    if op.eqn.primitive.multiple_results:
        result = result[op.outputs.index(value)]
    return np.asarray(result).astype(aval.dtype)


def is_zero(graph: Graph, value: Value) -> bool:
    """Whether a value is the scalar constant 0, perhaps broadcast or cast."""
    while (op := graph.producers.get(value)) and op.name in ("broadcast_in_dim", "convert_element_type"):
        value = op.inputs[0]
    return value in graph.constants and is_scalar_zero(graph.constants[value])


def is_unread(graph: Graph, value: Value) -> bool:
    """Whether a value's only use is to be broadcast to no entries."""
    readers = [op for op in graph.ops if value in op.inputs]
    empties = (op.name == "broadcast_in_dim" and 0 in op.params["shape"] for op in readers)
    return bool(readers) and value not in graph.outputs and all(empties)


def with_known_operands(outer: Graph, op: Op, body: Graph) -> Graph:
    """A scan's or cond's body, in which the inputs that are known index arrays are also constants."""
    if op.name not in ("cond", "scan"):
        return body
    layout, constants = bodies_of(op)[0], dict(body.constants)
    for port, value in zip(layout.inputs, body.inputs, strict=True):
        is_fixed = port not in layout.stacked and port not in layout.carries.values()
        is_small = body.size_bytes(value) <= _MOST_PASSED_BYTES
        if is_fixed and is_small and (entries := known(outer, op.inputs[port])) is not None:
            constants[value] = cast(Array, entries)
    return replace(body, constants=constants)
