"""Index arithmetic that can be evaluated before the program runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from remat.compat.jaxprs import scan_arity
from remat.graph.axes.cuts import Shape
from remat.graph.ir import Graph, Op, Value

if TYPE_CHECKING:
    from remat.graph.axes.proof import Prover

# Index arithmetic is evaluated only while it is this small and this shallow.
_MOST_ENTRIES = 2**24
_MOST_STEPS = 12
# Lower, because every operand of a loop is tried, and a mask is no index.
_MOST_PASSED_BYTES = 2**22


def known(prover: Prover, value: Value, steps: int = _MOST_STEPS) -> Any:
    """The entries of an integer or boolean value that only constants determine, or None."""
    aval = prover.graph.avals[value]
    if (
        getattr(getattr(aval, "dtype", None), "kind", None) not in ("b", "i", "u")
        or aval.size > _MOST_ENTRIES
    ):
        return None
    if value in prover.graph.constants:
        constant = prover.graph.constants[value]
        return None if isinstance(constant, jax.core.Tracer) else np.asarray(constant, aval.dtype)
    op = prover.producers.get(value)
    if not steps or op is None or op.name not in _EVALUATORS:
        return None
    operands = []
    for operand in op.inputs:
        if (entries := known(prover, operand, steps - 1)) is None:
            return None
        operands.append(entries)
    result = _EVALUATORS[op.name](op.params, *operands)
    if op.eqn.primitive.multiple_results:
        result = result[op.outputs.index(value)]
    return np.asarray(result).astype(aval.dtype)


def is_zero(prover: Prover, value: Value) -> bool:
    """Whether a value is the scalar constant 0, perhaps broadcast or cast."""
    while (op := prover.producers.get(value)) and op.name in ("broadcast_in_dim", "convert_element_type"):
        value = op.inputs[0]
    constant = prover.graph.constants.get(value)
    if constant is None or isinstance(constant, jax.core.Tracer) or np.ndim(constant):
        return False
    return jnp.issubdtype(prover.graph.avals[value].dtype, jnp.number) and not constant


def is_unread(prover: Prover, value: Value) -> bool:
    """Whether a value's only use is to be broadcast to no entries."""
    graph = prover.graph
    readers = [op for op in graph.ops if value in op.inputs]
    empties = (op.name == "broadcast_in_dim" and 0 in op.params["shape"] for op in readers)
    return bool(readers) and value not in graph.outputs and all(empties)


def with_known_operands(prover: Prover, op: Op, body: Graph) -> Graph:
    """A scan's or cond's body, in which the inputs that are known index arrays are also constants."""
    if op.name not in ("cond", "scan"):
        return body
    operands = op.inputs[1:] if op.name == "cond" else op.inputs[: scan_arity(op.eqn)[0]]
    pairs = zip(body.inputs, operands, strict=False)
    found = {
        inner: known(prover, outer) for inner, outer in pairs if body.size_bytes(inner) <= _MOST_PASSED_BYTES
    }
    return replace(body, constants={**body.constants, **{v: x for v, x in found.items() if x is not None}})


def _spread(entries: Any, shape: Shape, axes: Sequence[int]) -> Any:
    order = np.argsort(axes)
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(entries.transpose(order), new_axes), shape)


def _sliced(params: dict[str, Any], entries: Any) -> Any:
    strides = params["strides"] or [1] * entries.ndim
    return entries[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "add": lambda p, x, y: np.add(x, y),
    "broadcast_in_dim": lambda p, x: _spread(x, p["shape"], p["broadcast_dimensions"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "convert_element_type": lambda p, x: x,
    "iota": lambda p: _spread(np.arange(p["shape"][p["dimension"]]), p["shape"], (p["dimension"],)),
    "lt": lambda p, x, y: x < y,
    "pvary": lambda p, x: x,
    "reshape": lambda p, x: x.transpose(p["dimensions"] or range(x.ndim)).reshape(p["new_sizes"]),
    "select_n": lambda p, which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "slice": _sliced,
    "squeeze": lambda p, x: x.squeeze(p["dimensions"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "sub": lambda p, x, y: np.subtract(x, y),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "unstack": lambda p, x: np.moveaxis(x, p["axis"], 0),
}
