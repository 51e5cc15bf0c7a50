"""Rules for the ops that hold jaxprs. Such an op splits if all of its bodies do, in the same way.

Cutting one port may force others. In a scan whose step is `h = tanh(h @ w + x)`, tiling the rows of `x` tiles
those of the new carry, and so those of the old one, which takes a second round to see.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
from jax import lax
from jax.extend.core import Jaxpr

from remat._types import Array
from remat.compat.bodies import Body, named_solve_bodies, ports_of, scan_arity
from remat.graph.axes.cuts import Cut, Index, Split, Tile
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.separation import Separation
from remat.graph.ir import Graph, Op, Value, flatten
from remat.graph.linearity import is_linear
from remat.graph.toolkit import bodies_of, needed_ops, pruned

Cuts: TypeAlias = dict[int, Cut]

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class BodyProver:
    """The prover of a graph inside an op. A result that is carried has the port of its operand here.

    Only the `summable` values may be sums over the rows, of which a tile has just its own term.
    """

    prover: AxisFollower
    input_ports: Sequence[int]
    output_ports: Sequence[int]
    summable: Collection[Value] = ()

    def links(self) -> list[tuple[int, Value]]:
        graph = self.prover.graph
        return list(zip((*self.input_ports, *self.output_ports), graph.inputs + graph.outputs, strict=True))

    def separate(self, cuts: Cuts) -> Separation | None:
        """The body, tiled so that these ports have these cuts. It may need others cut as well."""
        found = self.prover.separate_body(
            [(value, cuts[port]) for port, value in self.links() if port in cuts]
        )
        if not isinstance(found, Separation) or found.narrowing_op():
            return None
        return found if all(value in self.summable for value in found.sums) else None


@dataclass(frozen=True, eq=False)
class TiledBody:
    """A body that is proved to separate when its op's ports have these `cuts`."""

    body: BodyProver
    separation: Separation
    cuts: Cuts

    def __call__(self, tile: Tile, operands: Sequence[Array], part: slice = _ALL) -> list[Array]:
        """This `part` of the outputs, on one tile. Last operands that it does not need may be absent."""
        graph, separation = self.body.prover.graph, self.separation
        env = {**graph.constants, **dict(zip(graph.inputs, operands, strict=False))}
        separation.run(graph.ops if part is _ALL else needed_ops(graph.ops, graph.outputs[part]), env, tile)
        pairs = zip(self.body.output_ports[part], graph.outputs[part], strict=True)
        return [separation.read(env, value, self.cuts.get(port), tile) for port, value in pairs]

    def traced(self, tile: Tile, operands: Sequence[Array]) -> Jaxpr:
        """As a jaxpr whose first input is the tile's start, given all of the op's operands."""

        def run(start: Index, *own: Array) -> list[Array]:
            return self(Tile(start, tile.size), own)

        return jax.make_jaxpr(run)(tile.start, *(operands[port] for port in self.body.input_ports))


def provers_of(prover: AxisFollower, op: Op) -> list[BodyProver]:
    def of(number: int, body: Body) -> BodyProver:
        inner = prover.inner(op, number, lambda: pruned(flatten(body.jaxpr)))
        return BodyProver(inner, body.inputs, [body.carries.get(port, port) for port in body.outputs])

    return [of(number, body) for number, body in enumerate(bodies_of(op))]


def agree(bodies: Sequence[BodyProver], cuts: Cuts) -> list[TiledBody] | None:
    """Grow `cuts` until no body asks for another port to be cut."""
    cuts = dict(cuts)
    found: dict[BodyProver, tuple[Separation, int]] = {}  # With how many ports were cut once it was found.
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
    return [TiledBody(body, found[body][0], cuts) for body in bodies]


def split_of(
    op: Op, tiled: Sequence[TiledBody], apply: Callable[[Tile, Sequence[Array]], Sequence[Array]]
) -> Split:
    """The split of an op whose bodies are tiled so, with what they hold at any depth."""
    repeated: list[Op] = []
    enclosed: list[Op] = []
    drawback = None
    for each in tiled:
        for inner in each.body.prover.graph.ops:
            split = each.separation.splits.get(inner)
            repeated += split.repeated if split else [inner]
            enclosed += [inner, *(split.enclosed if split else ())]
            if split and split.drawback:
                drawback = f"holds {inner.name}, which {split.drawback}"
    layout = bodies_of(op)[0]

    def outside(port: int) -> Cut | None:
        cut = tiled[0].cuts.get(layout.carries.get(port, port))
        return cut and replace(cut, axis=cut.axis + (port in layout.stacked))

    inputs, outputs = (tuple(map(outside, ports)) for ports in ports_of(op.eqn))
    return Split(inputs, outputs, apply, tuple(repeated), tuple(enclosed), drawback)


def _tiled(prover: AxisFollower, op: Op, port: int, cut: Cut) -> list[TiledBody] | None:
    layout = bodies_of(op)[0]
    inside = replace(cut, axis=cut.axis - (port in layout.stacked))
    return agree(provers_of(prover, op), {layout.carries.get(port, port): inside})


def split_checkpoint(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    if not (tiled := _tiled(prover, op, port, cut)):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        return list(
            jax.checkpoint(functools.partial(tiled[0], tile), policy=op.params.get("policy"))(operands)
        )

    return split_of(op, tiled, apply)


def split_cond(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    if not (tiled := _tiled(prover, op, port, cut)):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        if op.params.get("branches_platforms") is not None:
            traced = tuple(branch.traced(tile, operands) for branch in tiled)
            return op.bind(operands[0], tile.start, *operands[1:], branches=traced)
        return list(
            lax.switch(operands[0], [functools.partial(branch, tile) for branch in tiled], operands[1:])
        )

    return split_of(op, tiled, apply)


def split_scan(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    consts, carries = scan_arity(op.eqn)
    if port in bodies_of(op)[0].stacked and cut.axis == 0:
        return None if carries else _split_map(op, provers_of(prover, op)[0].prover.graph, cut)
    if not (tiled := _tiled(prover, op, port, cut)):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            results = tiled[0](tile, [*operands[:consts], *carry, *xs])
            return results[:carries], results[carries:]

        options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
        init, xs = list(operands[consts : consts + carries]), list(operands[consts + carries :])
        carry, ys = lax.scan(step, init, xs, **options)
        return [*carry, *ys]

    return split_of(op, tiled, apply)


def _split_map(op: Op, body: Graph, cut: Cut) -> Split:
    """A scan with no carry, as `lax.map` is, keeps its steps apart whatever they do."""

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        return op.bind(*operands, length=cut.outer * tile.size * cut.inner)

    inputs = tuple(None if port < scan_arity(op.eqn)[0] else cut for port in range(len(op.inputs)))
    return Split(
        inputs, (cut,) * len(op.outputs), apply, body.ops, body.ops, "already runs one row at a time"
    )


def split_while(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """The rows must share a test that reads none of them, or each have their own, as under `vmap`.

    In that case the test's axes lead every carry, and JAX stops changing a row once its own test fails.
    """
    if not (tiled := _tiled(prover, op, port, cut)):
        return None
    test, cuts = bodies_of(op)[0], tiled[0].cuts
    rank, carried = len(test.jaxpr.out_avals[0].shape), test.carries.values()
    if shared := {c for p, c in cuts.items() if (p in carried or p in test.outputs) and c.axis < rank}:
        tied = dict.fromkeys((*carried, *test.outputs), next(iter(shared)))
        if any(cuts.get(p, c) != c for p, c in tied.items()):
            return None
        if not (tiled := agree(provers_of(prover, op), cuts | tied)):
            return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        test, step = (body.traced(tile, operands) for body in tiled)
        counts = {key: op.params[key] + 1 for key in ("cond_nconsts", "body_nconsts")}
        tests = op.params["cond_nconsts"]
        arguments = tile.start, *operands[:tests], tile.start, *operands[tests:]
        return op.bind(*arguments, cond_jaxpr=test, body_jaxpr=step, **counts)

    return split_of(op, tiled, apply)


def split_linear_solve(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """The derivative of a solve runs its operator, its solver and their transposes, so all must split."""
    if not (tiled := _tiled(prover, op, port, cut)):
        return None
    named = dict(zip(named_solve_bodies(op.eqn), tiled, strict=True))
    sides = len(bodies_of(op)[0].carries)

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        lengths, jaxprs = op.params["const_lengths"], op.params["jaxprs"]
        own = (
            x for each in tiled for x in (tile.start, *(operands[p] for p in each.body.input_ports[:-sides]))
        )
        return op.bind(
            *own,
            *operands[-sides:],
            const_lengths=lengths._replace(**{name: getattr(lengths, name) + 1 for name in named}),
            jaxprs=jaxprs._replace(**{name: each.traced(tile, operands) for name, each in named.items()}),
        )

    split = split_of(op, tiled, apply)
    solvers = [each.body.prover.graph for name, each in named.items() if name.endswith("solve")]
    if all(is_linear(graph, graph.inputs[-sides:], graph.outputs[:sides]) for graph in solvers):
        return split
    # A loop pulls zeros back through the rows that it repeats, and an iterative solver may divide by them.
    return replace(split, drawback="has a solver that is not proved linear")
