"""Rules for the ops that hold jaxprs. Such an op splits if all of its bodies do, in the same way.

Cutting one port may force others. In a scan whose step is `h = tanh(h @ w + x)`, tiling the rows of `x` tiles
those of the new carry, and so those of the old one, which takes a second round to see.

A result without the axis may be a sum over the rows, if the bodies only scale and add their own sums to make
it. So may a scan's carry that starts at zero, as a weight's gradient does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
from jax import lax
from jax.extend.core import Jaxpr

from remat._types import Array
from remat.compat.bodies import Body, named_solve_bodies, ports_of, scan_arity
from remat.compat.hijax import expansion
from remat.compat.traces import zeros_like
from remat.graph.axes.backward import is_additive
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.folding import is_zero
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.forms import without_idle_transfers
from remat.graph.axes.separation import Separation
from remat.graph.ir import Env, Graph, Op, Value, flatten, is_inexact
from remat.graph.linearity import adds_up, is_linear
from remat.graph.primitives.axis_maps import SUMMED, Summed
from remat.graph.toolkit import bodies_of, pruned, reached

Cuts: TypeAlias = Mapping[int, Cut]
Links: TypeAlias = list[tuple[int, Value]]


@dataclass(frozen=True, eq=False)
class BodyProver:
    """The prover of a graph inside an op. A result that is carried has the port of its operand here.

    A backward rule's last outputs are the cotangents of the `pulled` ports.
    """

    prover: AxisFollower
    input_ports: Sequence[int]
    output_ports: Sequence[int]
    pulled: Sequence[int] = ()

    def starts(self) -> Links:
        return list(zip(self.input_ports, self.prover.graph.inputs, strict=True))

    def ends(self) -> Links:
        return list(zip((*self.output_ports, *self.pulled), self.prover.graph.outputs, strict=True))

    def results(self) -> Links:
        return self.ends()[: len(self.output_ports)]

    def links(self) -> Links:
        return [*self.starts(), *self.ends()]

    def separate(self, cuts: Cuts) -> Separation | None:
        """The body, tiled so that these ports have these cuts. It may need others cut as well."""
        found = self.prover.separate_body(
            [(value, cuts[port]) for port, value in self.links() if port in cuts]
        )
        return found if isinstance(found, Separation) and not found.narrowing_op() else None


@dataclass(frozen=True, eq=False)
class TiledBody:
    """A body that is proved to separate when its op's ports have these `cuts`, and these are `summed`."""

    body: BodyProver
    separation: Separation
    cuts: Cuts
    summed: Collection[int] = ()

    @property
    def graph(self) -> Graph:
        return self.body.prover.graph

    def __call__(self, tile: Tile, operands: Sequence[Array]) -> list[Array]:
        return self.run(tile, self.graph.ops, self.graph.environment(operands), self.body.ends())

    def run(self, tile: Tile, ops: Sequence[Op], env: Env, ends: Links) -> list[Array]:
        """Some of the outputs, on one tile. What `ops` make is added to `env`."""
        self.separation.run(ops, env, tile)
        return [self.separation.read(env, value, self.cuts.get(port), tile) for port, value in ends]

    def traced(
        self, tile: Tile, operands: Sequence[Array], via: Callable[..., list[Array]] = __call__
    ) -> Jaxpr:
        """As a jaxpr whose first inputs are the tile's place, given all of the op's operands."""
        own = [operands[port] for port in self.body.input_ports]
        return jax.make_jaxpr(lambda place, xs: via(self, Tile.at(place, tile.size), xs))(tile.place, own)

    def terms(self) -> list[Value]:
        """The values of which a tile has only its own term."""
        carried = set(self.summed).intersection(self.body.output_ports) - set(self.body.pulled)
        # A backward rule is given the cotangent of a sum whole.
        starts = () if self.body.pulled else self.body.starts()
        return [*self.separation.sums, *(value for port, value in starts if port in carried)]

    def adds_up(self) -> bool:
        """Whether the tiles' terms, after what the body does to them, add up to the outputs."""
        graph, terms, ends = self.graph, self.terms(), self.body.ends()
        pulled = ends[len(self.body.output_ports) :]
        sums = [value for port, value in self.body.results() if port in self.summed]
        sums += [value for port, value in pulled if port not in self.cuts]
        after = reached(graph.ops, terms)
        readers = [op for op in graph.ops if not after.isdisjoint(op.inputs)]
        return (
            not any(op in self.separation.splits for op in readers)
            and not any(op.name == "div" and not is_inexact(op.avals[0]) for op in readers)
            and not any(value in after for port, value in ends if port in self.cuts)
            and (not sums or adds_up(graph, terms, sums))
        )


def layouts_of(op: Op) -> list[Body]:
    """An op's bodies. One that JAX will expand into other ops has those as its body."""
    return bodies_of(op) or [Body(expansion(op.eqn), *ports_of(op.eqn))]


def provers_of(prover: AxisFollower, op: Op) -> list[BodyProver]:
    def of(number: int, body: Body) -> BodyProver:
        inner = prover.inner(op, number, lambda: graph_of(prover, flatten(body.jaxpr)))
        return BodyProver(inner, body.inputs, [body.carries.get(port, port) for port in body.outputs])

    return [of(number, body) for number, body in enumerate(layouts_of(op))]


def graph_of(prover: AxisFollower, body: Graph) -> Graph:
    return pruned(without_idle_transfers(body) if prover.runs_tiles else body)


def agree(bodies: Sequence[BodyProver], cuts: Cuts, *, may_add: bool = False) -> list[TiledBody] | None:
    """Grow `cuts` until no body asks for another port to be cut. If it `may_add`, results may be sums."""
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
    tiled = _with_sums([TiledBody(body, found[body][0], cuts) for body in bodies])
    if tiled[0].summed and not (may_add and bodies[0].prover.runs_tiles):
        return None
    return tiled if all(each.adds_up() for each in tiled) else None


def _with_sums(tiled: list[TiledBody]) -> list[TiledBody]:
    """The same, with every port summed that a term reaches, in any body and on any trip."""
    summed = set(tiled[0].summed)
    for each in tiled:
        after = reached(each.graph.ops, each.terms())
        summed.update(port for port, value in each.body.results() if value in after)
    if len(summed) == len(tiled[0].summed):
        return tiled
    return _with_sums([replace(each, summed=summed) for each in tiled])


def split_of(
    op: Op, tiled: Sequence[TiledBody], apply: Callable[[Tile, Sequence[Array]], Sequence[Array]]
) -> Split:
    """The split of an op whose bodies are tiled so, with what they hold at any depth."""
    repeated: list[Op] = []
    enclosed: list[Op] = []
    drawback = nonlinear = None
    for each in tiled:
        for inner in each.graph.ops:
            split = each.separation.splits.get(inner)
            repeated += split.repeated if split else [inner]
            enclosed += [inner, *(split.enclosed if split else ())]
            if split and split.drawback:
                drawback = f"holds {inner.name}, which {split.drawback}"
            if split and split.nonlinear:
                nonlinear = f"holds {inner.name}, which {split.nonlinear}"
            if not split and each.body.prover.runs_tiles and not is_additive(inner):
                drawback = "holds a custom_vjp rule that is not proved linear, on a value without the axis"
    layouts, (inputs, outputs) = bodies_of(op), ports_of(op.eqn)
    carries, stacked = (layouts[0].carries, layouts[0].stacked) if layouts else ({}, ())

    def cut_of(port: int) -> Cut | None:
        cut = tiled[0].cuts.get(carries.get(port, port))
        return cut and replace(cut, axis=cut.axis + (port in stacked))

    def state_of(port: int) -> Cut | Summed | None:
        return SUMMED if carries.get(port, port) in tiled[0].summed else cut_of(port)

    ports = tuple(map(cut_of, inputs)), tuple(map(state_of, outputs))
    return Split(*ports, apply, tuple(repeated), tuple(enclosed), drawback, nonlinear)


def _tiled(prover: AxisFollower, op: Op, cuts: Cuts, *, may_add: bool = False) -> list[TiledBody] | None:
    layout, inside = bodies_of(op)[0], dict[int, Cut]()
    for port, cut in cuts.items():
        own = replace(cut, axis=cut.axis - (port in layout.stacked))
        if own.axis < 0 or inside.setdefault(layout.carries.get(port, port), own) != own:
            return None
    return agree(provers_of(prover, op), inside, may_add=may_add)


def split_expansion(prover: AxisFollower, op: Op, cuts: Cuts) -> Split | None:
    """For an op that is tied to its shapes, but has the derivative of what it expands into."""
    tiled = agree(provers_of(prover, op), cuts) if prover.runs_tiles else None
    return split_of(op, tiled, tiled[0]) if tiled else None


def split_checkpoint(prover: AxisFollower, op: Op, cuts: Cuts) -> Split | None:
    if not (tiled := _tiled(prover, op, cuts, may_add=True)):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        return list(
            jax.checkpoint(functools.partial(tiled[0], tile), policy=op.params.get("policy"))(operands)
        )

    return split_of(op, tiled, apply)


def split_cond(prover: AxisFollower, op: Op, cuts: Cuts) -> Split | None:
    if not (tiled := _tiled(prover, op, cuts, may_add=True)):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        if op.params.get("branches_platforms") is not None:
            traced = tuple(branch.traced(tile, operands) for branch in tiled)
            return op.bind(operands[0], *tile.place, *operands[1:], branches=traced)
        return list(
            lax.switch(operands[0], [functools.partial(branch, tile) for branch in tiled], operands[1:])
        )

    return split_of(op, tiled, apply)


def split_scan(prover: AxisFollower, op: Op, cuts: Cuts) -> Split | None:
    consts, carries = scan_arity(op.eqn)
    (port, cut), *others = cuts.items()
    if port in bodies_of(op)[0].stacked and cut.axis == 0:
        return None if carries or others else _split_map(op, provers_of(prover, op)[0].prover.graph, cut)
    if not (tiled := _tiled(prover, op, cuts, may_add=True)):
        return None
    totals = [port for port in tiled[0].summed if port < len(op.inputs)]
    if not all(is_zero(prover.graph, op.inputs[port]) for port in totals):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            results = tiled[0](tile, [*operands[:consts], *carry, *xs])
            return results[:carries], results[carries:]

        options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
        # With zeros of its own, the tile is a sum to a prover that sees nothing else.
        own = [zeros_like(jax.typeof(x)) if port in totals else x for port, x in enumerate(operands)]
        carry, ys = lax.scan(step, own[consts : consts + carries], own[consts + carries :], **options)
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


def split_while(prover: AxisFollower, op: Op, cuts: Cuts) -> Split | None:
    """The rows must share a test that reads none of them, or each have their own, as under `vmap`.

    In that case the test's axes lead every carry, and JAX stops changing a row once its own test fails.
    """
    if not (tiled := _tiled(prover, op, cuts)):
        return None
    test, cuts = bodies_of(op)[0], tiled[0].cuts
    rank, carried = len(test.jaxpr.out_avals[0].shape), test.carries.values()
    if shared := {c for p, c in cuts.items() if (p in carried or p in test.outputs) and c.axis < rank}:
        tied = dict.fromkeys((*carried, *test.outputs), next(iter(shared)))
        if any(cuts.get(p, c) != c for p, c in tied.items()):
            return None
        if not (tiled := agree(provers_of(prover, op), {**cuts, **tied})):
            return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        test, step = (body.traced(tile, operands) for body in tiled)
        counts = {key: op.params[key] + len(tile.place) for key in ("cond_nconsts", "body_nconsts")}
        tests = op.params["cond_nconsts"]
        arguments = *tile.place, *operands[:tests], *tile.place, *operands[tests:]
        return op.bind(*arguments, cond_jaxpr=test, body_jaxpr=step, **counts)

    return split_of(op, tiled, apply)


def split_linear_solve(prover: AxisFollower, op: Op, cuts: Cuts) -> Split | None:
    """The derivative of a solve runs its operator, its solver and their transposes, so all must split."""
    if not (tiled := _tiled(prover, op, cuts)):
        return None
    named = dict(zip(named_solve_bodies(op.eqn), tiled, strict=True))
    sides = len(bodies_of(op)[0].carries)
    solvers = [each.graph for name, each in named.items() if name.endswith("solve")]
    linear = all(is_linear(graph, graph.inputs[-sides:], graph.outputs[:sides]) for graph in solvers)

    def transposed(solver: TiledBody, tile: Tile, operands: Sequence[Array]) -> list[Array]:
        """A loop pulls zeros back through the rows that it repeats, and a solver may divide by them."""
        cuts = [solver.cuts.get(port) for port in solver.body.output_ports]
        pairs = zip(cuts, solver(tile, operands), strict=True)
        return [cut.without_repeats(x, tile) if cut else x for cut, x in pairs]

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        lengths, place = op.params["const_lengths"], tile.place
        own = (x for each in tiled for x in (*place, *(operands[p] for p in each.body.input_ports[:-sides])))
        vias = {} if linear else {"transpose_solve": transposed}
        jaxprs = {
            name: each.traced(tile, operands, vias.get(name, TiledBody.__call__))
            for name, each in named.items()
        }
        return op.bind(
            *own,
            *operands[-sides:],
            const_lengths=lengths._replace(**{name: getattr(lengths, name) + len(place) for name in named}),
            jaxprs=op.params["jaxprs"]._replace(**jaxprs),
        )

    split, why = split_of(op, tiled, apply), "has a solver that is not proved linear"
    if linear:
        return split
    # A side without the axis would get its cotangent in parts.
    has_whole_side = None in split.inputs[-sides:]
    return replace(split, drawback=why) if has_whole_side else replace(split, nonlinear=why)
