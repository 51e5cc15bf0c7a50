"""A scan that adds up a loss, under a rule that makes the gradient in the same loop, with no replay."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from remat._types import Array, FlatFunction, PyTree
from remat.compat.bodies import body_of, scan_arity
from remat.compat.traces import zeros_like
from remat.graph.axes.folding import is_zero
from remat.graph.ir import Op, flatten, is_inexact
from remat.graph.toolkit import of_some, with_bodies
from remat.planner.tiling.loop import inner_product, scales_safely, wide_type


def accumulating(op: Op, body: FlatFunction, operands: Sequence[Array], total: int) -> list[Array]:
    """The scan's results. All but number `total` get their derivatives from a loop that is dead if unread."""

    def plain(*xs: Array) -> list[Array]:
        return with_bodies(op, [jax.checkpoint(body, prevent_cse=False)], xs)

    def pushed(primals: Sequence[Array], dots: dict[int, Array]) -> list[Array]:
        return list(jax.jvp(of_some(plain, primals, dots), [primals[p] for p in dots], [*dots.values()])[1])

    def rule(primals: Sequence[Array], tangents: PyTree) -> tuple[list[Array], PyTree]:
        dots = _perturbed(tangents)
        found = _with_slope(op, body, total, primals, dots)
        outs, slope = found or (plain(*primals), pushed(primals, dots)[total])
        still = [SymbolicZero(jax.typeof(out).to_tangent_aval()) for out in outs]
        return outs, [*still[:total], slope, *still[total + 1 :]]

    def attach_rule(primals: PyTree, tangents: PyTree) -> tuple[list[Array], list[Array]]:
        dots = pushed(primals[0], _perturbed(tangents[0]))
        return attach(*primals), [dots[number] for number in others]

    function = jax.custom_jvp(plain)
    function.defjvp(rule, symbolic_zeros=True)
    attach: jax.custom_jvp[list[Array]] = jax.custom_jvp(lambda operands, known: known)
    attach.defjvp(attach_rule, symbolic_zeros=True)
    operands = [jnp.asarray(x) for x in operands]
    results = dict(enumerate(function(*operands)))
    if others := [number for number, x in results.items() if number != total and is_inexact(x)]:
        results.update(zip(others, attach(operands, [results[number] for number in others]), strict=True))
    return list(results.values())


def _perturbed(tangents: PyTree) -> dict[int, Array]:
    return {port: dot for port, dot in enumerate(tangents) if type(dot) is not SymbolicZero}


def _with_slope(
    op: Op, body: FlatFunction, total: int, primals: Sequence[Array], dots: dict[int, Array]
) -> tuple[list[Array], Array] | None:
    """The results and the total's tangent, unless a derivative rule works in too narrow a type."""
    (consts, carries), types = scan_arity(op.eqn), body_of(op.eqn).in_avals
    moving = [port for port in dots if not consts <= port < consts + carries]

    def with_gradients(*xs: Array) -> tuple[list[Array], list[Array]]:
        def summed(some: list[Array]) -> tuple[Array, list[Array]]:
            outs = of_some(body, xs, moving)(*some)
            return outs[total].sum(), outs

        found: tuple[list[Array], list[Array]] = jax.grad(summed, has_aux=True)([xs[port] for port in moving])
        return found

    graph = flatten(jax.make_jaxpr(with_gradients)(*types))
    if not scales_safely(graph.ops):
        return None
    # An operand that only lends its value has no gradient, and needs no buffer for one.
    live = [port for port, value in zip(moving, graph.outputs, strict=False) if not is_zero(graph, value)]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def trip(state: PyTree, xs: list[Array]) -> PyTree:
        results = graph(*primals[:consts], *state[0], *xs)
        grads, outs = dict(zip(moving, results, strict=False)), results[len(moving) :]
        sums = {port: so_far + grads[port].astype(so_far.dtype) for port, so_far in state[1].items()}
        return (outs[:carries], sums), (
            outs[carries:],
            {port: grads[port] for port in live if port >= consts},
        )

    wide = {port: types[port].update(dtype=wide_type(types[port].dtype)) for port in live if port < consts}
    start = list(primals[consts : consts + carries]), {port: zeros_like(aval) for port, aval in wide.items()}
    with op.context():
        (carry, sums), (ys, stacks) = lax.scan(
            trip, start, list(primals[consts + carries :]), op.params["length"], op.params["reverse"]
        )
    out = carry[total]
    slope = sum(inner_product(grad, dots[port]) for port, grad in (sums | stacks).items())
    # Entries that are only summed may share the tangent in any way.
    return [*carry, *ys], (
        zeros_like(jax.typeof(out)) + dots.get(consts + total, 0) + slope / out.size
    ).astype(out.dtype)
