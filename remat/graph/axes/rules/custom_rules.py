"""Rules for functions with their own derivative rules.

The derivative rule is traced at the full shape and proved with the function, since either may mix alone:
`sin(x)` keeps its rows apart, but not with a rule that returns `dx - dx.mean(0)`.

A backward rule gives each input that has no rows, such as a weight, a sum over the rows. It may scale that
sum, but not clip it. Within a row it may do anything: an implicit layer's rule iterates to a fixed point.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from remat._types import Array, PyTree
from remat.compat.bodies import ports_of
from remat.compat.versions import LOOPS_DROP_JVP_RULES
from remat.graph.axes.backward import (
    ORDERS_PROVED_AHEAD,
    float_ports,
    is_linear_rule,
    rule_graph,
)
from remat.graph.axes.cuts import Split, Tile
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.rules.bodies import BodyProver, Cuts, TiledBody, agree, graph_of, provers_of, split_of
from remat.graph.derivatives import for_floats
from remat.graph.ir import Env, Graph, Op, is_inexact
from remat.graph.toolkit import free_values, makers, needed_ops


def split_custom_rule(prover: AxisFollower, op: Op, cuts: Cuts) -> Split | None:
    if op.params.get("symbolic_zeros") or not (op.traits.bodies or prover.runs_tiles):
        return None
    bodies = provers_of(prover, op)
    if is_ahead := prover.order < ORDERS_PROVED_AHEAD:  # Later orders are proved on use.
        if (body := _rule_prover(prover, op)) is None:
            return None
        bodies.append(body)
    if not (tiled := agree(bodies, cuts, may_add=True)):
        return None
    function = tiled[0]
    if op.name == "custom_vjp_call":
        # A tile has only its own term of the cotangent of a whole result.
        if not all(port in function.cuts or port in function.summed for port in float_ports(op)[1]):
            return None
        if is_ahead and (split := _as_custom_vjp(prover, op, *tiled)):
            return split
    split = split_of(op, tiled, functools.partial(_as_custom_jvp, prover, op, tiled))
    # Whoever differentiates the loop sees only the function, and so would not know to take care.
    if split.nonlinear and not split_of(op, [function], split.apply).nonlinear:
        return replace(split, drawback=f"has a derivative rule that {split.nonlinear}")
    return split


def _as_custom_jvp(
    prover: AxisFollower, op: Op, tiled: Sequence[TiledBody], tile: Tile, operands: Sequence[Array]
) -> list[Array]:
    function, size = tiled[0], tile.size

    def derivative(primals: PyTree, tangents: PyTree) -> tuple[list[Array], PyTree]:
        (place, xs), rule = primals, tiled[1] if tiled[1:] else _proved_late(prover, op, function)
        outs, dots = _pushed(op, rule, Tile.at(place, size), xs, [tangents[1][p] for p in float_ports(op)[0]])
        return outs, for_floats(outs, dots)

    custom = jax.custom_jvp(lambda place, xs: function(Tile.at(place, size), xs))
    custom.defjvp(derivative)
    return custom(tile.place, list(operands))


def _pushed(
    op: Op, rule: TiledBody, tile: Tile, primals: list[Array], tangents: list[Array]
) -> tuple[list[Array], list[Array]]:
    """From a tile's inputs and the tangents of their floats, its outputs and theirs."""
    if op.name != "custom_vjp_call":
        results = rule(tile, [*primals, *tangents])
        return results[: len(op.outputs)], results[len(op.outputs) :]
    # A linear backward rule transposes to a jvp rule, which unlike itself can be batched.
    outs, residuals = _forward(rule, tile, primals)
    backward = functools.partial(_backward, rule, tile._replace(repeated=None), residuals)
    _, transposed = jax.vjp(backward, [jnp.zeros_like(y) for y in outs if is_inexact(y)])
    return outs, transposed(tangents)[0]


def _as_custom_vjp(prover: AxisFollower, op: Op, function: TiledBody, rule: TiledBody) -> Split | None:
    """The split that calls the backward rule for each tile, if that rule's transpose will not do."""
    moving, moved, consts = rule.body.pulled, float_ports(op)[1], _closed_over(op, rule.body.pulled)
    # The cotangent of a sum reaches every row, so there too the repeated ones must be left out.
    masks = bool(function.summed) or not is_linear_rule(op, rule.graph)
    if not (masks or consts or (prover.in_scan and LOOPS_DROP_JVP_RULES)):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        size, closed = tile.size, operands[:consts]

        def forward(place: list[Array], xs: list[Array]) -> tuple[list[Array], PyTree]:
            outs, residuals = _forward(rule, Tile.at(place, size), xs, consts)
            return outs, (place, residuals)

        def backward(kept: PyTree, cotangents: list[Array]) -> PyTree:
            floats = [cotangents[port - len(op.inputs)] for port in moved]
            own = Tile.at(kept[0], size) if masks else Tile(kept[0][0], size)
            pairs = zip(moving, _backward(rule, own, kept[1], floats), strict=True)
            grads = {p: rule.cuts[p].without_repeats(x, own) if p in rule.cuts else x for p, x in pairs}
            return None, [grads.get(port) for port in range(consts, len(op.inputs))]

        custom = jax.custom_vjp(lambda place, xs: function(Tile.at(place, size), [*closed, *xs]))
        custom.defvjp(forward, backward)
        return custom(tile.place, list(operands[consts:]))

    split = split_of(op, [function, rule], apply)
    why = "that sums over the axis" if function.summed else "that is not proved linear in the cotangent"
    return replace(split, nonlinear=f"has a custom_vjp rule {why}") if masks else split


def _forward(rule: TiledBody, tile: Tile, primals: list[Array], first: int = 0) -> tuple[list[Array], Env]:
    """A `custom_vjp`'s results from its operands but the `first`, and what `_backward` will read."""
    graph, results = rule.graph, rule.body.results()
    env = {**graph.constants, **dict(zip(graph.inputs[first:], primals, strict=False))}
    outs = rule.run(tile, needed_ops(graph.ops, [value for _, value in results]), env, results)
    grads = graph.outputs[len(results) :]
    read = {*grads, *free_values(makers(graph.ops, grads, env))}
    return outs, {value: env[value] for value in read.intersection(env) - set(graph.constants)}


def _backward(rule: TiledBody, tile: Tile, residuals: Env, cotangents: list[Array]) -> list[Array]:
    graph, count = rule.graph, len(rule.body.output_ports)
    given = graph.inputs[len(graph.inputs) - len(cotangents) :]
    env = {**graph.constants, **residuals, **dict(zip(given, cotangents, strict=True))}
    return rule.run(tile, makers(graph.ops, graph.outputs[count:], env), env, rule.body.ends()[count:])


def _proved_late(prover: AxisFollower, op: Op, function: TiledBody) -> TiledBody:
    body = _rule_prover(prover, op)
    rule = next(iter((body and agree([body], function.cuts, may_add=True)) or ()), None)
    is_same = rule and (rule.cuts, set(rule.summed)) == (function.cuts, set(function.summed))
    if rule and is_same:
        if op.name != "custom_vjp_call":
            return rule
        if is_linear_rule(op, rule.graph) and not rule.summed and not _closed_over(op, rule.body.pulled):
            return rule
    raise NotImplementedError(
        f"A {op.name.removesuffix('_call')} rule in a tiled part of this function mixes the tiles at "
        f"derivative order {prover.order + 1}. Take this derivative of the original function, or "
        "raise the budget."
    )


def _rule_prover(prover: AxisFollower, op: Op) -> BodyProver | None:
    def traced() -> Graph:
        if (graph := rule_graph(op)) is None:
            raise LookupError
        return graph_of(prover, graph)

    try:
        inner = prover.inner(op, "rule", traced, orders=1)
    except LookupError:
        return None
    (inputs, outputs), (moving, moved) = ports_of(op.eqn), float_ports(op)
    if op.name != "custom_vjp_call":
        return BodyProver(inner, [*inputs, *moving], [*outputs, *moved])
    # Only the function may read what it closes over: its rules run later, and bring their own constants.
    graph = inner.graph
    pulled = moving[len(moving) + len(outputs) - len(graph.outputs) :]
    is_read = not {*free_values(graph.ops), *graph.outputs}.isdisjoint(
        graph.inputs[: _closed_over(op, pulled)]
    )
    return None if is_read else BodyProver(inner, [*inputs, *moved], outputs, pulled)


def _closed_over(op: Op, pulled: Sequence[int]) -> int:
    """How many first operands a tile's `custom_vjp` closes over too, so that JAX raises if one varies."""
    return max((port + 1 for port in float_ports(op)[0] if port not in pulled), default=0)
