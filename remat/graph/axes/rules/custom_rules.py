"""Rules for functions with their own derivative rules.

The derivative rule is traced at the full shape and proved with the function, since either may mix alone:
`sin(x)` keeps its rows apart, but not with a rule that returns `dx - dx.mean(0)`.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from remat._types import Array, PyTree
from remat.compat.bodies import ports_of
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.rules.bodies import BodyProver, TiledBody, agree, provers_of, split_of
from remat.graph.derivatives import for_floats, traced_rule
from remat.graph.ir import Op, flatten, is_inexact
from remat.graph.linearity import WIDE_RANGED, is_linear
from remat.graph.toolkit import pruned, reached

# A rule may call its own function, so there is no last derivative to prove. Later ones are proved on use.
ORDERS_PROVED_AHEAD = 2


def split_custom_rule(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    # Such a rule is told which inputs vary, which only the real derivative knows. Asked with other flags, it
    # may raise or answer differently, so it is not asked.
    if op.params["symbolic_zeros"]:
        return None
    bodies = provers_of(prover, op)
    if prover.order < ORDERS_PROVED_AHEAD:
        if (body := _rule_prover(prover, op)) is None:
            return None
        bodies.append(body)
    if not (tiled := agree(bodies, {port: cut})):
        return None
    function, (moving, moved) = tiled[0], _float_ports(op)
    # A tile has only its own term of the cotangent of a whole result.
    if op.name == "custom_vjp_call" and not all(port in function.cuts for port in moved):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        size = tile.size

        def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], PyTree]:
            (start, *xs), rule = primals, tiled[1] if tiled[1:] else _proved_late(prover, op, function)
            outs, dots = _pushed(op, rule, Tile(start, size), xs, [tangents[1 + port] for port in moving])
            return outs, for_floats(outs, dots)

        custom = jax.custom_jvp(lambda start, *xs: function(Tile(start, size), xs))
        custom.defjvp(derivative)
        return custom(tile.start, *operands)

    return split_of(op, tiled, apply)


def _pushed(
    op: Op, rule: TiledBody, tile: Tile, primals: list[Array], tangents: list[Array]
) -> tuple[list[Array], list[Array]]:
    """From a tile's inputs and the tangents of their floats, its outputs and theirs."""
    count = len(op.outputs)
    if op.name == "custom_jvp_call":
        results = rule(tile, [*primals, *tangents])
        return results[:count], results[count:]

    # A backward rule is linear, so its transpose is a jvp rule, which unlike itself can be batched.
    def backward(cotangents: list[Array]) -> list[Array]:
        return rule(tile, [*primals, *cotangents], slice(count, None))

    outs = rule(tile, primals, slice(count))
    _, transposed = jax.vjp(backward, [jnp.zeros_like(y) for y in outs if is_inexact(y)])
    return outs, transposed(tangents)[0]


def _proved_late(prover: AxisFollower, op: Op, function: TiledBody) -> TiledBody:
    body = _rule_prover(prover, op)
    if body is None or not (tiled := agree([body], function.cuts)) or tiled[0].cuts != function.cuts:
        raise NotImplementedError(
            f"A {op.name.removesuffix('_call')} rule in a tiled part of this function mixes the tiles at "
            f"derivative order {prover.order + 1}. Take this derivative of the original function, or "
            "raise the budget."
        )
    return tiled[0]


def _rule_prover(prover: AxisFollower, op: Op) -> BodyProver | None:
    is_backward, (moving, moved) = op.name == "custom_vjp_call", _float_ports(op)
    # The rule gives no cotangent to what the function closes over, and JAX raises if one is needed.
    if is_backward and op.params.get("num_consts"):
        return None
    try:
        inner = prover.inner(op, "rule", lambda: pruned(flatten(traced_rule(op, moving).jaxpr)), orders=1)
    except Exception:  # The user's rule may raise anything; what cannot be traced is not proved.
        return None
    graph, (inputs, outputs) = inner.graph, ports_of(op.eqn)
    closes_over_tracer = any(isinstance(constant, jax.core.Tracer) for constant in graph.constants.values())
    if closes_over_tracer or any(step.has_side_effects for step in graph.ops):
        return None
    if not is_backward:
        return BodyProver(inner, [*inputs, *moving], [*outputs, *moved])
    cotangents, half = graph.inputs[len(inputs) :], np.dtype(jnp.float16)
    # A function that takes or gives float16 rounds its cotangents in any case, and tiling checks for that.
    has_half = any(getattr(aval, "dtype", None) == half for aval in op.avals)
    if not is_linear(graph, cotangents, graph.outputs[len(outputs) :], WIDE_RANGED + (half,) * has_half):
        return None
    # The tiles' terms of a weight's gradient add up, whatever linear function the rule makes of them.
    return BodyProver(inner, [*inputs, *moved], [*outputs, *moving], reached(graph.ops, cotangents))


def _float_ports(op: Op) -> tuple[list[int], list[int]]:
    """The inputs and the outputs that have derivatives."""
    inputs, outputs = ([port for port in ports if is_inexact(op.avals[port])] for ports in ports_of(op.eqn))
    return inputs, outputs
