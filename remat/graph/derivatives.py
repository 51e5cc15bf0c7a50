"""Which values carry a gradient, and what each op's derivative reads.

A value is *varied* if JAX gives it a tangent. That has to be exact: a custom rule with `symbolic_zeros=True`
is told which of its inputs are perturbed, and may refuse some, as a differential equation's solver refuses
its time. In `h, t = scan(...)`, `h` may have a tangent and `t` none, so JAX is asked about such ops.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from remat._types import Array, Aval, PyTree
from remat.compat.bodies import Body, ports_of
from remat.compat.jaxprs import inner_eqns, inner_jaxprs, op_params
from remat.graph.ir import Graph, Op, Value, flatten, is_inexact
from remat.graph.linearity import is_linear_op
from remat.graph.primitives import Derivative, Kind
from remat.graph.toolkit import free_values, makers, needed_ops, of_some, reached

T = TypeVar("T")


@dataclass(frozen=True)
class Residuals:
    """What an op's backward pass reads: operands and results by position, and values of its own making.

    `derived_bytes` follow from the others. `private_bytes` are made only by running the op.
    """

    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    derived_bytes: int = 0
    private_bytes: int = 0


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
    still = set(range(len(graph.avals))) - varied
    ends = varied.intersection(targets)
    return ends.union(*(varied.intersection(op.inputs) for op in makers(graph.ops, ends, still)))


def _varied_outputs(graph: Graph, op: Op, varied: Collection[Value]) -> list[Value]:
    if op.traits.derivative is Derivative.ZERO:
        return []
    floats = [value for value in op.outputs if is_inexact(graph.avals[value])]
    if op.is_a(Kind.CUSTOM_RULE):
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
    fun: Callable[..., Sequence[Array]], operands: Sequence[Array | Aval], perturbed: Sequence[bool]
) -> list[bool]:
    """Which results of a flat function have tangents. `operands` are arrays or their types.

    >>> perturbed_results(lambda x, y: [x * y, y + 1], [1.0, 2.0], [True, False])
    [True, False]
    """
    flags: list[bool] = []

    def note(_: PyTree, tangents: PyTree) -> tuple[tuple[()], tuple[()]]:
        flags[:] = (type(tangent) is not SymbolicZero for tangent in tangents)
        return (), ()

    spy = jax.custom_jvp(lambda *results: ())
    spy.defjvp(note, symbolic_zeros=True)

    positions = [position for position, flag in enumerate(perturbed) if flag]

    def push(*operands: Array) -> None:
        def apply(*moving: Array) -> None:
            results = of_some(fun, operands, positions)(*moving)
            flags[:] = [False] * len(results)
            spy(*results)

        moving = [operands[position] for position in positions]
        jax.jvp(apply, moving, moving)

    jax.make_jaxpr(push)(*operands)
    return flags


def traced_rule(op: Op, moving: Sequence[int]) -> Body:
    """The derivative rule of a custom_jvp or a custom_vjp, when the `moving` operands vary.

    It takes the op's operands and gives its results. After those, it takes and gives tangents, or for a
    custom_vjp, takes the results' cotangents and gives the operands'. A user's rule may raise anything.
    """
    (inputs, outputs), avals = ports_of(op.eqn), op.avals
    moved = [port for port in outputs if is_inexact(avals[port])]
    is_backward = op.name == "custom_vjp_call"

    def rule(primals: list[Array], derivatives: list[Array]) -> list[Array]:
        apply, varied = of_some(op.bind, primals, moving), [primals[port] for port in moving]
        if not is_backward:
            results, dots = jax.jvp(apply, varied, derivatives)
            return [*results, *(dots[port - len(inputs)] for port in moved)]
        results, pullback = jax.vjp(apply, *varied)
        return [*results, *pullback(for_floats(results, derivatives))]

    takes, gives = (moved, moving) if is_backward else (moving, moved)
    with op.eqn.ctx.manager:
        jaxpr = jax.make_jaxpr(rule)(avals[: len(inputs)], [avals[port] for port in takes])
    return Body(jaxpr, [*inputs, *takes], [*outputs, *gives])


def in_shard_maps(eqns: Sequence[JaxprEqn], trace: Callable[[], T]) -> T:
    """`trace()`, inside empty shard_maps like these. Only there do types say over which axes they vary."""
    if not eqns:
        return trace()
    params, found = eqns[0].params, []
    axes = params["newly_manual_axes"]
    # A shard_map that was rebuilt is among the callers twice.
    inner = [eqn for eqn in eqns[1:] if eqn.params["newly_manual_axes"] != axes]

    def body() -> None:
        found.append(in_shard_maps(inner, trace))

    with eqns[0].ctx.manager:
        options = {"mesh": params["mesh"], "axis_names": axes, "check_vma": params["check_vma"]}
        jax.make_jaxpr(jax.shard_map(body, in_specs=(), out_specs=None, **options))()
    return found[0]


def for_floats(arrays: Sequence[Array], derivatives: Iterable[Array]) -> list[PyTree]:
    """A derivative for each array, given those of the floats among them."""
    given = iter(derivatives)
    return [next(given) if is_inexact(x) else np.zeros(x.shape, jax.dtypes.float0) for x in arrays]


def residuals_of(
    graph: Graph, op: Op, active: Collection[Value], shard_maps: Sequence[JaxprEqn] = ()
) -> Residuals:
    """Asks the op's own derivative rule, the only authority for a custom one. `shard_maps` enclose it."""
    varied = [position for position, value in enumerate(op.inputs) if value in active]
    if is_linear_op(op) or not any(value in active for value in op.outputs):
        return Residuals()
    if op.traits.linear(op.eqn) == ([0], [1]):
        return Residuals(operands=tuple(sorted(1 - position for position in varied)))

    def results_and_residuals(*operands: Array) -> list[Array]:
        results, pullback = jax.vjp(of_some(op.bind, operands, varied), *(operands[port] for port in varied))
        return [*results, *jax.tree.leaves(pullback)]

    def trace() -> Graph:
        with op.eqn.ctx.manager:
            return flatten(jax.make_jaxpr(results_and_residuals)(*(graph.avals[v] for v in op.inputs)))

    try:
        forward = in_shard_maps(shard_maps, trace)
    except Exception:
        # Some rules trace only in context. The compiler has the last word.
        return Residuals(operands=tuple(range(len(op.inputs))))
    return _classified(forward, len(op.outputs))


def _classified(forward: Graph, result_count: int) -> Residuals:
    results, residuals = forward.outputs[:result_count], forward.outputs[result_count:]
    own = set(needed_ops(forward.ops, results))
    deriving = needed_ops([op for op in forward.ops if op not in own], residuals)
    read = {*residuals, *free_values(deriving)}
    private = {value for op in own for value in op.outputs}.intersection(read).difference(results)
    varying = reached(deriving, {*forward.inputs, *results, *private})
    derived = {value for op in deriving for value in op.outputs}.intersection(residuals, varying)
    return Residuals(
        operands=tuple(position for position, value in enumerate(forward.inputs) if value in read),
        results=tuple(position for position, value in enumerate(results) if value in read),
        derived_bytes=sum(map(forward.size_bytes, derived)),
        private_bytes=sum(map(forward.size_bytes, private)),
    )
