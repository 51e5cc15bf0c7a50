"""Rules for the ops that hold jaxprs. Such an op splits if all of its bodies do, in the same way."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from remat._compat import scan_arity
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.separation import Separation
from remat.graph.ir import Graph, Op, Value, body_of, flatten, needed_ops

if TYPE_CHECKING:
    from remat.graph.axes.proof import Prover

Cuts = dict[int, Cut]

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Body:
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

    def run(
        self, separation: Separation, cuts: Cuts, tile: Tile, operands: Sequence[Any], part: slice = _ALL
    ) -> list[Any]:
        """This `part` of the outputs, on one tile. Last operands that it does not need may be absent."""
        graph = self.prover.graph
        env = {**graph.constants, **dict(zip(graph.inputs, operands, strict=False))}
        separation.run(graph.ops if part is _ALL else needed_ops(graph.ops, graph.outputs[part]), env, tile)
        pairs = zip(self.output_ports[part], graph.outputs[part], strict=True)
        return [separation.read(env, value, cuts.get(port), tile) for port, value in pairs]


def agree(bodies: Sequence[Body], cuts: Cuts) -> tuple[list[Separation], Cuts] | None:
    """Grow `cuts` until no body asks for another port to be cut."""
    cuts = dict(cuts)
    found: dict[Body, tuple[Separation, int]] = {}  # With how many ports were cut once it was found.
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


def ports_of(op: Op) -> tuple[range, range]:
    return range(len(op.inputs)), range(len(op.inputs), len(op.inputs) + len(op.outputs))


def repeated_ops(bodies: Sequence[Body], separations: Sequence[Separation]) -> tuple[Op, ...]:
    """The ops that every tile runs whole, at any depth."""
    return tuple(
        repeated
        for body, separation in zip(bodies, separations, strict=True)
        for op in body.prover.graph.ops
        for repeated in (separation.splits[op].repeated if op in separation.splits else (op,))
    )


def split_of(op: Op, cuts: Cuts, apply: Any, repeated: tuple[Op, ...]) -> Split:
    inputs, outputs = ports_of(op)
    return Split(tuple(map(cuts.get, inputs)), tuple(map(cuts.get, outputs)), apply, repeated)


def opened(jaxpr: Any) -> Graph:
    graph = flatten(jaxpr)
    return replace(graph, ops=needed_ops(graph.ops, graph.outputs))


def only_body(prover: Prover, op: Op) -> Prover:
    return prover.inner((op, "body"), lambda: opened(body_of(op.eqn)))


def split_checkpoint(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    body = Body(only_body(prover, op), *ports_of(op))
    if not (agreed := agree([body], {port: cut})):
        return None
    (separation,), cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Any:
        run = functools.partial(body.run, separation, cuts, tile)
        return jax.checkpoint(run, policy=op.params.get("policy"))(operands)

    return split_of(op, cuts, apply, repeated_ops([body], [separation]))


def split_cond(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    inputs, outputs = ports_of(op)
    if op.params.get("branches_platforms") is not None:
        return None
    bodies = [
        Body(prover.inner((op, number), functools.partial(opened, branch)), inputs[1:], outputs)
        for number, branch in enumerate(op.params["branches"])
    ]
    if not (agreed := agree(bodies, {port: cut})):
        return None
    separations, cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Any:
        pairs = zip(bodies, separations, strict=True)
        branches = [functools.partial(body.run, separation, cuts, tile) for body, separation in pairs]
        return lax.switch(operands[0], branches, operands[1:])

    return split_of(op, cuts, apply, repeated_ops(bodies, separations))


def split_scan(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    inputs, outputs = ports_of(op)
    consts, carries = scan_arity(op.eqn)
    carried = dict(zip(outputs[:carries], inputs[consts : consts + carries], strict=True))
    stacked = {*inputs[consts + carries :], *outputs[carries:]}
    if port in stacked and cut.axis == 0:
        return None
    body = Body(only_body(prover, op), inputs, [carried.get(p, p) for p in outputs])
    if not (agreed := agree([body], {carried.get(port, port): _shifted(cut, -(port in stacked))})):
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
    outside |= {out: cuts[p] for out, p in carried.items() if p in cuts}
    return split_of(op, outside, apply, repeated_ops([body], [separation]))


def _shifted(cut: Cut, by: int) -> Cut:
    return replace(cut, axis=cut.axis + by)
