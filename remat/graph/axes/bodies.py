"""Rules for the ops that hold jaxprs. Such an op splits if all of its bodies do, in the same way."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from remat.compat.jaxprs import scan_arity
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.linearity import is_linear
from remat.graph.axes.separation import Separation
from remat.graph.ir import Graph, Op, Value, body_of, flatten, needed_ops

if TYPE_CHECKING:
    from remat.graph.axes.proof import Prover

Cuts = dict[int, Cut]

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Body:
    """A graph inside an op, and the op's port that each of its inputs and outputs stands for.

    Only the `summable` values may be sums over the rows, of which a tile has just its own term.
    """

    prover: Prover
    input_ports: Sequence[int]
    output_ports: Sequence[int]
    summable: Collection[Value] = ()

    def links(self) -> list[tuple[int, Value]]:
        graph = self.prover.graph
        ports, values = (*self.input_ports, *self.output_ports), (*graph.inputs, *graph.outputs)
        return list(zip(ports, values, strict=True))

    def separate(self, cuts: Cuts) -> Separation | None:
        """The body, tiled so that these ports have these cuts. It may need others cut as well."""
        seeds = [(value, cuts[port]) for port, value in self.links() if port in cuts]
        found = self.prover.separate_body(seeds)
        if not isinstance(found, Separation) or found.narrowing_op():
            return None
        return found if all(value in self.summable for value in found.sums) else None

    def run(
        self, separation: Separation, cuts: Cuts, tile: Tile, operands: Sequence[Any], part: slice = _ALL
    ) -> list[Any]:
        """This `part` of the outputs, on one tile. Last operands that it does not need may be absent."""
        graph = self.prover.graph
        env = {**graph.constants, **dict(zip(graph.inputs, operands, strict=False))}
        separation.run(graph.ops if part is _ALL else needed_ops(graph.ops, graph.outputs[part]), env, tile)
        pairs = zip(self.output_ports[part], graph.outputs[part], strict=True)
        return [separation.read(env, value, cuts.get(port), tile) for port, value in pairs]

    def traced(self, separation: Separation, cuts: Cuts, tile: Tile, operands: Sequence[Any]) -> Any:
        """`run` as a jaxpr, whose first input is the tile's start."""

        def run(start: Any, *operands: Any) -> list[Any]:
            return self.run(separation, cuts, Tile(start, tile.size), operands)

        return jax.make_jaxpr(run)(tile.start, *operands)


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


def split_of(
    op: Op,
    cuts: Cuts,
    apply: Callable[[Tile, Sequence[Any]], Sequence[Any]],
    bodies: Sequence[Body],
    separations: Sequence[Separation],
) -> Split:
    """The split of an op whose ports have these cuts, with what its bodies hold at any depth."""
    repeated: list[Op] = []
    enclosed: list[Op] = []
    drawback = None
    for body, separation in zip(bodies, separations, strict=True):
        for inner in body.prover.graph.ops:
            split = separation.splits.get(inner)
            repeated += split.repeated if split else [inner]
            enclosed += [inner, *(split.enclosed if split else ())]
            if split and split.drawback:
                drawback = f"holds {inner.name}, which {split.drawback}"
    inputs, outputs = (tuple(map(cuts.get, ports)) for ports in ports_of(op))
    return Split(inputs, outputs, apply, tuple(repeated), tuple(enclosed), drawback)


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

    return split_of(op, cuts, apply, [body], [separation])


def split_cond(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    inputs, outputs = ports_of(op)
    bodies = [
        Body(prover.inner((op, number), functools.partial(opened, branch)), inputs[1:], outputs)
        for number, branch in enumerate(op.params["branches"])
    ]
    if not (agreed := agree(bodies, {port: cut})):
        return None
    separations, cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Any:
        pairs = zip(bodies, separations, strict=True)
        if op.params.get("branches_platforms") is not None:
            traced = tuple(body.traced(separation, cuts, tile, operands[1:]) for body, separation in pairs)
            return op.bind(operands[0], tile.start, *operands[1:], branches=traced)
        branches = [functools.partial(body.run, separation, cuts, tile) for body, separation in pairs]
        return lax.switch(operands[0], branches, operands[1:])

    return split_of(op, cuts, apply, bodies, separations)


def split_scan(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    inputs, outputs = ports_of(op)
    consts, carries = scan_arity(op.eqn)
    carried = dict(zip(outputs[:carries], inputs[consts : consts + carries], strict=True))
    stacked = {*inputs[consts + carries :], *outputs[carries:]}
    if port in stacked and cut.axis == 0:
        return None if carries else _split_map(prover, op, cut)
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
    return split_of(op, outside, apply, [body], [separation])


def _split_map(prover: Prover, op: Op, cut: Cut) -> Split:
    """A scan with no carry, as `lax.map` is, keeps its steps apart whatever they do."""
    (consts, _), body = scan_arity(op.eqn), only_body(prover, op).graph

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        return op.bind(*operands, length=cut.outer * tile.size * cut.inner)

    inputs = tuple(None if port < consts else cut for port in range(len(op.inputs)))
    return Split(
        inputs, (cut,) * len(op.outputs), apply, body.ops, body.ops, "already runs one row at a time"
    )


def split_while(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    """The rows must share a test that reads none of them, or each have their own, as under `vmap`.

    In that case the test's axes lead every carry, and JAX stops changing a row once its own test fails.
    """
    inputs, outputs = ports_of(op)
    tests, consts = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
    carried, flag = inputs[consts:], outputs.stop
    test, step = (
        prover.inner((op, key), functools.partial(opened, op.params[key]))
        for key in ("cond_jaxpr", "body_jaxpr")
    )
    bodies = [Body(test, [*inputs[:tests], *carried], [flag]), Body(step, inputs[tests:], carried)]
    if not (agreed := agree(bodies, {port - len(carried) if port in outputs else port: cut})):
        return None
    rank = len(test.graph.avals[test.graph.outputs[0]].shape)
    if shared := {c for p, c in agreed[1].items() if p >= consts and c.axis < rank}:
        tied = dict.fromkeys((*carried, flag), next(iter(shared)))
        if not tied.items() >= {(p, c) for p, c in agreed[1].items() if p in tied}:
            return None
        if not (agreed := agree(bodies, agreed[1] | tied)):
            return None
    separations, cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        test, step = (
            body.traced(separation, cuts, tile, [operands[p] for p in body.input_ports])
            for body, separation in zip(bodies, separations, strict=True)
        )
        counts = {key: op.params[key] + 1 for key in ("cond_nconsts", "body_nconsts")}
        arguments = tile.start, *operands[:tests], tile.start, *operands[tests:]
        return op.bind(*arguments, cond_jaxpr=test, body_jaxpr=step, **counts)

    outside = cuts | {out: cuts[p] for out, p in zip(outputs, carried, strict=True) if p in cuts}
    return split_of(op, outside, apply, bodies, separations)


def split_linear_solve(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    """The derivative of a solve runs its operator, its solver and their transposes, so all must split."""
    inputs, outputs = ports_of(op)
    lengths, jaxprs = op.params["const_lengths"], op.params["jaxprs"]
    starts = [0, *itertools.accumulate(lengths)]
    sides = inputs[starts[-1] :]
    results = [*sides, *outputs[len(sides) :]]  # A solver may return more than the solution.
    bodies = {}
    for name, jaxpr, (start, stop) in zip(jaxprs._fields, jaxprs, itertools.pairwise(starts), strict=True):
        if jaxpr is not None:
            inner = prover.inner((op, name), functools.partial(opened, jaxpr))
            bodies[name] = Body(inner, [*inputs[start:stop], *sides], results[: len(inner.graph.outputs)])
    seed = results[port - len(inputs)] if port in outputs else port
    if not (agreed := agree(list(bodies.values()), {seed: cut})):
        return None
    separations, cuts = agreed

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        traced, arguments = {}, []
        for (name, body), separation in zip(bodies.items(), separations, strict=True):
            own = [operands[p] for p in body.input_ports]
            traced[name] = body.traced(separation, cuts, tile, own)
            arguments += [tile.start, *own[: -len(sides)]]
        longer = lengths._replace(**{name: getattr(lengths, name) + 1 for name in bodies})
        return op.bind(
            *arguments, *operands[sides.start :], const_lengths=longer, jaxprs=jaxprs._replace(**traced)
        )

    outside = cuts | {out: cuts[p] for out, p in zip(outputs, results, strict=True) if p in cuts}
    split = split_of(op, outside, apply, list(bodies.values()), separations)
    solvers = [body.prover.graph for name, body in bodies.items() if name.endswith("solve")]
    if all(is_linear(g, g.inputs[-len(sides) :], g.outputs[: len(sides)]) for g in solvers):
        return split
    # A loop pulls zeros back through the rows that it repeats, and an iterative solver may divide by them.
    return replace(split, drawback="has a solver that is not proved linear")


def _shifted(cut: Cut, by: int) -> Cut:
    return replace(cut, axis=cut.axis + by)
