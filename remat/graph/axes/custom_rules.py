"""Rules for functions with their own derivative rules.

The derivative rule is traced at the full shape and proved with the function, since either may mix alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from remat.graph.axes.bodies import Body, Cuts, agree, only_body, opened, ports_of, split_of
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.linearity import WIDE_RANGED, is_linear, reached_from
from remat.graph.axes.separation import Separation
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Op

if TYPE_CHECKING:
    from remat.graph.axes.proof import Prover

# A rule may call its own function, so there is no last derivative to prove. Later ones are proved on use.
ORDERS_PROVED_AHEAD = 2

# From a tile's inputs and the tangents of the floats among them, to the same for its outputs.
Pushforward = Callable[[Tile, list[Any], list[Any]], tuple[list[Any], list[Any]]]


@dataclass(frozen=True, eq=False)
class _Proved:
    """A function and its rule, to run on a tile. `rule` returns a body and its separation."""

    cuts: Cuts
    bodies: Sequence[Body]
    separations: Sequence[Separation]
    function: Callable[[Tile, Sequence[Any]], list[Any]]
    rule: Callable[[], tuple[Body, Separation]]

    def run_rule(self, tile: Tile, operands: Sequence[Any], *part: slice) -> list[Any]:
        body, separation = self.rule()
        return body.run(separation, self.cuts, tile, operands, *part)


def split_custom_jvp(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    if not (proved := _prove(prover, op, {port: cut}, _jvp_body)):
        return None
    count = len(op.outputs)

    def pushforward(tile: Tile, primals: list[Any], tangents: list[Any]) -> tuple[list[Any], list[Any]]:
        results = proved.run_rule(tile, [*primals, *tangents])
        return results[:count], results[count:]

    return _split_with(op, proved, pushforward)


def split_custom_vjp(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    """The backward rule is linear, so its transpose is a jvp rule, which unlike itself can be batched."""
    if not (proved := _prove(prover, op, {port: cut}, _vjp_body)):
        return None
    # A tile has only its own term of the cotangent of a whole result.
    if any(port not in proved.cuts for port in _float_ports(op)[1]):
        return None
    count = len(op.outputs)

    def pushforward(tile: Tile, primals: list[Any], tangents: list[Any]) -> tuple[list[Any], list[Any]]:
        def backward(cotangents: list[Any]) -> list[Any]:
            return proved.run_rule(tile, [*primals, *cotangents], slice(count, None))

        outs = proved.run_rule(tile, primals, slice(count))
        _, transposed = jax.vjp(backward, [jnp.zeros_like(y) for y in outs if is_inexact(y)])
        return outs, transposed(tangents)[0]

    return _split_with(op, proved, pushforward)


def _split_with(op: Op, proved: _Proved, pushforward: Pushforward) -> Split:
    moving = _float_ports(op)[0]

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        size = tile.size

        def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            start, *xs = primals
            outs, dots = pushforward(Tile(start, size), xs, [tangents[1 + port] for port in moving])
            moved = iter(dots)
            return outs, [
                next(moved) if is_inexact(y) else np.zeros(y.shape, jax.dtypes.float0) for y in outs
            ]

        tiled = jax.custom_jvp(lambda start, *xs: proved.function(Tile(start, size), xs))
        tiled.defjvp(derivative)
        return tiled(tile.start, *operands)

    return split_of(op, proved.cuts, apply, proved.bodies, proved.separations)


def _prove(
    prover: Prover, op: Op, seed: Cuts, rule_of: Callable[[Prover, Op], Body | None]
) -> _Proved | None:
    # Such a rule is told which inputs vary, which only the real derivative knows. Asked with other flags, it
    # may raise or answer differently, so it is not asked.
    if op.params["symbolic_zeros"]:
        return None
    bodies = [Body(only_body(prover, op), *ports_of(op))]
    if prover.order < ORDERS_PROVED_AHEAD:
        if (body := rule_of(prover, op)) is None:
            return None
        bodies.append(body)
    if not (agreed := agree(bodies, seed)):
        return None
    separations, cuts = agreed

    def rule() -> tuple[Body, Separation]:
        if bodies[1:]:
            return bodies[1], separations[1]
        late = rule_of(prover, op)
        found = agree([late], cuts) if late else None
        if late is None or found is None or found[1] != cuts:
            raise NotImplementedError(
                f"A {op.name.removesuffix('_call')} rule in a tiled part of this function mixes the tiles at "
                f"derivative order {prover.order + 1}. Take this derivative of the original function, or "
                "raise the budget."
            )
        return late, found[0][0]

    function = functools.partial(bodies[0].run, separations[0], cuts)
    return _Proved(cuts, bodies, separations, function, rule)


def _jvp_body(prover: Prover, op: Op) -> Body | None:
    """The graph from an op's inputs and their tangents to its outputs and theirs."""
    moving, moved = _float_ports(op)

    def pushforward(primals: list[Any], tangents: list[Any]) -> list[Any]:
        outs, dots = jax.jvp(_of_floats(op, primals), [primals[port] for port in moving], tangents)
        return [*outs, *(dots[port - len(primals)] for port in moved)]

    return _rule_body(prover, op, pushforward, moving, moved)


def _vjp_body(prover: Prover, op: Op) -> Body | None:
    """The graph from an op's inputs and its outputs' cotangents to its outputs and its inputs' cotangents."""
    moving, moved = _float_ports(op)

    def pullback(primals: list[Any], cotangents: list[Any]) -> list[Any]:
        outs, pull = jax.vjp(_of_floats(op, primals), *(primals[port] for port in moving))
        floats = iter(cotangents)
        every = [next(floats) if is_inexact(y) else np.zeros(y.shape, jax.dtypes.float0) for y in outs]
        return [*outs, *pull(every)]

    # The rule gives no cotangent to what the function closes over, and JAX raises if one is needed.
    if op.params.get("num_consts", 1) or not (body := _rule_body(prover, op, pullback, moved, moving)):
        return None
    graph = body.prover.graph
    cotangents = graph.inputs[len(op.inputs) :]
    # A function that takes or gives float16 rounds its cotangents in any case, and tiling checks for that.
    has_half = any(
        getattr(var.aval, "dtype", None) == jnp.float16 for var in (*op.eqn.invars, *op.eqn.outvars)
    )
    types = (*WIDE_RANGED, jnp.float16) if has_half else WIDE_RANGED
    if not is_linear(graph, cotangents, graph.outputs[len(op.outputs) :], types):
        return None
    # The tiles' terms of a weight's gradient add up, whatever linear function the rule makes of them.
    return replace(body, summable=reached_from(graph, cotangents))


def _rule_body(
    prover: Prover, op: Op, rule: Callable[..., list[Any]], takes: Sequence[int], gives: Sequence[int]
) -> Body | None:
    """A rule that has the op's own ports, and `takes` and `gives` the derivatives at these ones."""
    inputs, outputs = ports_of(op)
    avals = [var.aval for var in (*op.eqn.invars, *op.eqn.outvars)]
    arguments = avals[: len(inputs)], [avals[port] for port in takes]
    try:
        inner = prover.inner((op, "rule"), lambda: opened(jax.make_jaxpr(rule)(*arguments)), orders=1)
    except Exception:  # The user's rule may raise anything; what cannot be traced is not proved.
        return None
    graph = inner.graph
    if any(op.has_side_effects for op in graph.ops):
        return None
    if any(isinstance(constant, jax.core.Tracer) for constant in graph.constants.values()):
        return None
    return Body(inner, [*inputs, *takes], [*outputs, *gives])


def _float_ports(op: Op) -> tuple[list[int], list[int]]:
    """The inputs and the outputs that have derivatives."""
    avals = [var.aval for var in (*op.eqn.invars, *op.eqn.outvars)]
    inputs, outputs = ([port for port in ports if is_inexact(avals[port])] for ports in ports_of(op))
    return inputs, outputs


def _of_floats(op: Op, primals: Sequence[Any]) -> Callable[..., list[Any]]:
    moving = _float_ports(op)[0]
    return lambda *floats: op.bind(
        *(dict(enumerate(primals)) | dict(zip(moving, floats, strict=True))).values()
    )
