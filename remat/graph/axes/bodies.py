"""Rules for the ops that hold jaxprs. Such an op splits if all of its bodies do, in the same way."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax

from remat._compat import scan_arity
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.separation import Separation
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Graph, Op, Value, body_of, flatten, needed_ops

if TYPE_CHECKING:
    from remat.graph.axes.proof import Prover

# A rule may call its own function, so there is no last derivative to prove. Later ones are proved on use.
ORDERS_PROVED_AHEAD = 2

Cuts = dict[int, Cut]


@dataclass(frozen=True, eq=False)
class _Body:
    """A graph inside an op, and the op's port that each of its inputs and outputs stands for."""

    prover: Prover
    input_ports: Sequence[int]
    output_ports: Sequence[int]

    def links(self) -> list[tuple[int, Value]]:
        graph = self.prover.graph
        ports, values = (*self.input_ports, *self.output_ports), (*graph.inputs, *graph.outputs)
        return list(zip(ports, values, strict=True))

    def separate(self, cuts: Cuts) -> Separation | None:
        """The body, tiled so that these ports have these cuts. It may need others cut as well."""
        seeds = [(value, cuts[port]) for port, value in self.links() if port in cuts]
        found = self.prover.separate_body(seeds)
        if isinstance(found, Separation) and not found.sums and found.narrowing_op() is None:
            return found
        return None

    def run(self, separation: Separation, cuts: Cuts, tile: Tile, operands: Sequence[Any]) -> list[Any]:
        graph = self.prover.graph
        env = graph.environment(operands)
        separation.run(graph.ops, env, tile)
        pairs = zip(self.output_ports, graph.outputs, strict=True)
        return [separation.read(env, value, cuts.get(port), tile) for port, value in pairs]


def _agree(bodies: Sequence[_Body], cuts: Cuts) -> tuple[list[Separation], Cuts] | None:
    """Grow `cuts` until no body asks for another port to be cut."""
    cuts = dict(cuts)
    found: dict[_Body, tuple[Separation, int]] = {}  # With how many ports were cut once it was found.
    while stale := [body for body in bodies if body not in found or found[body][1] < len(cuts)]:
        body, seeded = stale[0], len(cuts)
        if (separation := body.separate(cuts)) is None:
            return None
        for port, value in body.links():
            if (cut := separation.cuts.get(value)) and cuts.setdefault(port, cut) != cut:
                return None
        # A port that stands for several values, such as a carry, may have had only one of them cut.
        settled = all(value in separation.cuts for port, value in body.links() if port in cuts)
        found[body] = separation, len(cuts) if settled else seeded
    return [found[body][0] for body in bodies], cuts


def _ports(op: Op) -> tuple[range, range]:
    return range(len(op.inputs)), range(len(op.inputs), len(op.inputs) + len(op.outputs))


def _split(op: Op, cuts: Cuts, apply: Any) -> Split:
    inputs, outputs = _ports(op)
    return Split(tuple(map(cuts.get, inputs)), tuple(map(cuts.get, outputs)), apply)


def _opened(jaxpr: Any) -> Graph:
    graph = flatten(jaxpr)
    return replace(graph, ops=needed_ops(graph.ops, graph.outputs))


def _only_body(prover: Prover, op: Op) -> Prover:
    return prover.inner((op, "body"), lambda: _opened(body_of(op.eqn)))


def split_checkpoint(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    body = _Body(_only_body(prover, op), *_ports(op))
    if not (agreed := _agree([body], {port: cut})):
        return None
    (separation,), cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Any:
        run = functools.partial(body.run, separation, cuts, tile)
        return jax.checkpoint(run, policy=op.params.get("policy"))(operands)

    return _split(op, cuts, apply)


def split_cond(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    inputs, outputs = _ports(op)
    if op.params.get("branches_platforms") is not None:
        return None
    bodies = [
        _Body(prover.inner((op, number), functools.partial(_opened, branch)), inputs[1:], outputs)
        for number, branch in enumerate(op.params["branches"])
    ]
    if not (agreed := _agree(bodies, {port: cut})):
        return None
    separations, cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Any:
        pairs = zip(bodies, separations, strict=True)
        branches = [functools.partial(body.run, separation, cuts, tile) for body, separation in pairs]
        return lax.switch(operands[0], branches, operands[1:])

    return _split(op, cuts, apply)


def split_scan(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    inputs, outputs = _ports(op)
    consts, carries = scan_arity(op.eqn)
    carried = dict(zip(outputs[:carries], inputs[consts : consts + carries], strict=True))
    stacked = {*inputs[consts + carries :], *outputs[carries:]}
    if port in stacked and cut.axis == 0:
        return None
    body = _Body(_only_body(prover, op), inputs, [carried.get(p, p) for p in outputs])
    if not (agreed := _agree([body], {carried.get(port, port): _shifted(cut, -(port in stacked))})):
        return None
    (separation,), cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = body.run(separation, cuts, tile, [*operands[:consts], *carry, *xs])
            return results[:carries], results[carries:]

        options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
        init, xs = list(operands[consts : consts + carries]), list(operands[consts + carries :])
        carry, ys = lax.scan(step, init, xs, **options)
        return [*carry, *ys]

    outside = {p: _shifted(c, p in stacked) for p, c in cuts.items()}
    return _split(op, outside | {out: cuts[p] for out, p in carried.items() if p in cuts}, apply)


def _shifted(cut: Cut, by: int) -> Cut:
    return replace(cut, axis=cut.axis + by)


def split_custom_jvp(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    """The rule is traced at the full shape and proved with the function, since either may mix alone."""
    if op.params["symbolic_zeros"]:  # Such a rule can differ for each set of perturbed inputs.
        return None
    bodies = [_Body(_only_body(prover, op), *_ports(op))]
    if prover.order < ORDERS_PROVED_AHEAD:
        if (rule := _jvp_body(prover, op)) is None:
            return None
        bodies.append(rule)
    if not (agreed := _agree(bodies, {port: cut})):
        return None
    separations, cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        size = tile.size

        def function(start: Any, *xs: Any) -> list[Any]:
            return bodies[0].run(separations[0], cuts, Tile(start, size), xs)

        def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            rule, separation = (bodies[1], separations[1]) if bodies[1:] else _late_rule(prover, op, cuts)
            moving = [t for t, var in zip(tangents[1:], op.eqn.invars, strict=True) if is_inexact(var.aval)]
            results = rule.run(separation, cuts, Tile(primals[0], size), [*primals[1:], *moving])
            outs, moved = results[: len(op.outputs)], iter(results[len(op.outputs) :])
            return outs, [
                next(moved) if is_inexact(y) else np.zeros(y.shape, jax.dtypes.float0) for y in outs
            ]

        tiled = jax.custom_jvp(function)
        tiled.defjvp(derivative)
        return tiled(tile.start, *operands)

    return _split(op, cuts, apply)


def _late_rule(prover: Prover, op: Op, cuts: Cuts) -> tuple[_Body, Separation]:
    rule = _jvp_body(prover, op)
    agreed = _agree([rule], cuts) if rule else None
    if rule is None or agreed is None or agreed[1] != cuts:
        raise NotImplementedError(
            f"A custom_jvp rule in a tiled part of this function mixes the tiles at derivative order "
            f"{prover.order + 1}. Take this derivative of the original function, or raise the budget."
        )
    return rule, agreed[0][0]


def _jvp_body(prover: Prover, op: Op) -> _Body | None:
    """The graph from an op's inputs and their tangents to its outputs and theirs."""
    inputs, outputs = _ports(op)
    avals = [var.aval for var in (*op.eqn.invars, *op.eqn.outvars)]
    moving, moved = ([port for port in ports if is_inexact(avals[port])] for ports in (inputs, outputs))

    def pushforward(primals: list[Any], tangents: list[Any]) -> list[Any]:
        def of_floats(*floats: Any) -> list[Any]:
            return op.bind(*(dict(enumerate(primals)) | dict(zip(moving, floats, strict=True))).values())

        outs, dots = jax.jvp(of_floats, [primals[port] for port in moving], tangents)
        return [*outs, *(dots[port - len(inputs)] for port in moved)]

    def trace() -> Graph:
        return _opened(jax.make_jaxpr(pushforward)(avals[: len(inputs)], [avals[port] for port in moving]))

    try:
        inner = prover.inner((op, "jvp"), trace, orders=1)
    except Exception:  # The user's rule may raise anything; what cannot be traced is not proved.
        return None
    graph = inner.graph
    if any(op.has_side_effects for op in graph.ops):
        return None
    if any(isinstance(constant, jax.core.Tracer) for constant in graph.constants.values()):
        return None
    return _Body(inner, [*inputs, *moving], [*outputs, *moved])
