"""Which values carry a gradient, and what each op's derivative reads.

A value is *varied* if JAX gives it a tangent. That has to be exact: a custom rule with `symbolic_zeros=True`
is told which of its inputs are perturbed, and may refuse some, as a differential equation's solver refuses
its time. In `h, t = scan(...)`, `h` may have a tangent and `t` none, so JAX is asked about such ops.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from remat.compat.jaxprs import op_params
from remat.graph import kinds
from remat.graph.ir import Graph, Op, Value, flatten, free_values, inner_eqns, inner_jaxprs, needed_ops

_SUMS = frozenset({"add", "add_any", "sub", "neg", "reduce_sum", "cumsum"})
_LINEAR = (kinds.ALIASES | kinds.MOVES | kinds.COLLECTIVES | _SUMS) - {"dynamic_slice", "pmax", "pmin"}
_FLAT = frozenset({"ceil", "floor", "round", "sign", "stop_gradient"})
_BILINEAR = frozenset({"mul", "dot_general", "conv_general_dilated"})


@dataclass(frozen=True)
class Residuals:
    """What an op's backward pass reads: operands and results by position, and values of its own making.

    `derived_bytes` follow from the others. `private_bytes` are made only by running the op.
    """

    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    derived_bytes: int = 0
    private_bytes: int = 0


def is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def asks_what_varies(op: Op) -> bool:
    """Whether `op` holds a custom rule that is told which inputs are perturbed."""
    return any(op_params(eqn).get("symbolic_zeros") for eqn in (op.eqn, *inner_eqns(op.eqn)))


def varied_values(graph: Graph, sources: Iterable[Value]) -> frozenset[Value]:
    """The values that have a tangent when `sources` have."""
    varied = {value for value in sources if is_inexact(graph.avals[value])}
    for op in graph.ops:
        if not varied.isdisjoint(op.inputs):
            varied.update(_varied_outputs(graph, op, varied))
    return frozenset(varied)


def active_values(graph: Graph, sources: Iterable[Value], targets: Iterable[Value]) -> frozenset[Value]:
    """The values on a differentiable path from `sources` to `targets`."""
    return reaching(graph, varied_values(graph, sources), targets)


def reaching(graph: Graph, varied: frozenset[Value], targets: Iterable[Value]) -> frozenset[Value]:
    """Those of the `varied` values whose tangents reach `targets`."""
    active = set(varied.intersection(targets))
    for op in reversed(graph.ops):
        if not active.isdisjoint(op.outputs):
            active.update(varied.intersection(op.inputs))
    return frozenset(active)


def _varied_outputs(graph: Graph, op: Op, varied: Collection[Value]) -> list[Value]:
    floats = [] if op.name in _FLAT else [value for value in op.outputs if is_inexact(graph.avals[value])]
    if op.name in kinds.CUSTOM_RULES:
        may_differ = op.name == "custom_jvp_call" and op.params["symbolic_zeros"]
    else:
        inputs = sum(is_inexact(graph.avals[value]) for value in op.inputs)
        may_differ = any(inner_jaxprs(op.eqn)) or (len(floats) > 1 and inputs > 1)
    if not floats or not may_differ:
        return floats
    try:
        with op.eqn.ctx.manager:
            avals = [graph.avals[value] for value in op.inputs]
            flags = perturbed_results(op.bind, avals, [value in varied for value in op.inputs])
    except Exception:  # The op need not be differentiable, or may trace only in context.
        return floats
    return [value for value, flag in zip(op.outputs, flags, strict=True) if flag and value in floats]


def perturbed_results(
    fun: Callable[..., Sequence[Any]], operands: Sequence[Any], perturbed: Sequence[bool]
) -> list[bool]:
    """Which results of a flat function have tangents. `operands` are arrays or their types.

    >>> perturbed_results(lambda x, y: [x * y, y + 1], [1.0, 2.0], [True, False])
    [True, False]
    """
    flags: list[bool] = []

    def note(_: Any, tangents: Any) -> tuple[tuple[()], tuple[()]]:
        flags[:] = (type(tangent) is not SymbolicZero for tangent in tangents)
        return (), ()

    spy: Any = jax.custom_jvp(lambda *results: ())
    spy.defjvp(note, symbolic_zeros=True)

    def push(*operands: Any) -> None:
        def apply(changed: dict[int, Any]) -> None:
            results = fun(*(changed.get(position, x) for position, x in enumerate(operands)))
            flags[:] = [False] * len(results)
            spy(*results)

        moving = {position: x for position, x in enumerate(operands) if perturbed[position]}
        jax.jvp(apply, (moving,), (moving,))

    jax.make_jaxpr(push)(*operands)
    return flags


def residuals_of(graph: Graph, op: Op, active: Collection[Value]) -> Residuals:
    """Asks the op's own derivative rule, which is the only authority for a custom one."""
    varied = [position for position, value in enumerate(op.inputs) if value in active]
    if op.name in _LINEAR or not any(value in active for value in op.outputs):
        return Residuals()
    if op.name in _BILINEAR:
        return Residuals(operands=tuple(sorted(1 - position for position in varied)))
    try:
        forward = flatten(_forward_jaxpr(graph, op, varied))
    except Exception:
        # Some rules trace only in context, such as inside a shard_map. The compiler has the last word.
        return Residuals(operands=tuple(range(len(op.inputs))))
    return _classified(forward, len(op.outputs))


def _forward_jaxpr(graph: Graph, op: Op, varied: list[int]) -> Any:
    """The jaxpr from the op's operands to its results, followed by its residuals."""

    def forward(*operands: Any) -> list[Any]:
        def apply(changed: dict[int, Any]) -> list[Any]:
            return op.bind(*(changed.get(position, x) for position, x in enumerate(operands)))

        results, pullback = jax.vjp(apply, {position: operands[position] for position in varied})
        return [*results, *jax.tree.leaves(pullback)]

    with op.eqn.ctx.manager:
        return jax.make_jaxpr(forward)(*(graph.avals[value] for value in op.inputs))


def _classified(forward: Graph, result_count: int) -> Residuals:
    results, residuals = forward.outputs[:result_count], forward.outputs[result_count:]
    own = set(needed_ops(forward.ops, results))
    deriving = needed_ops([op for op in forward.ops if op not in own], residuals)
    read = {*residuals, *free_values(deriving)}
    private = {value for op in own for value in op.outputs}.intersection(read).difference(results)
    varying = {*forward.inputs, *results, *private}
    for op in deriving:
        if not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
    derived = {value for op in deriving for value in op.outputs}.intersection(residuals, varying)
    return Residuals(
        operands=tuple(position for position, value in enumerate(forward.inputs) if value in read),
        results=tuple(position for position, value in enumerate(results) if value in read),
        derived_bytes=sum(map(forward.size_bytes, derived)),
        private_bytes=sum(map(forward.size_bytes, private)),
    )
