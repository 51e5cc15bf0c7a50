"""Following the rows through a trace, with the rules that tiling uses and some that only parts can.

A tile is computed by rewriting ops, but a part by running the user's own function on it. So here an op needs
no way to be rewritten: it may draw random numbers, have any derivative rule, or be vouched for.

    h = x @ w           the rows lie along axis 0 of x and of h
    s = sum(h, 0)       summed: each part has a term of s
    h - s               refused, since each row reads the total
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import jax

from remat._types import Array
from remat.compat.bodies import ports_of
from remat.compat.jaxprs import inner_eqns
from remat.graph.axes import Cut, Mixing, Prover, Separation, Split, Tile
from remat.graph.axes.following import has_axis_rule
from remat.graph.ir import Graph, Op, Value
from remat.graph.linearity import adds_up
from remat.graph.microbatches import refusals
from remat.graph.microbatches.insides import Inside, insides_of, within
from remat.graph.microbatches.refusals import Cause, Refusal
from remat.graph.microbatches.twins import TwinOps, site_of
from remat.graph.primitives import Kind
from remat.graph.primitives.axis_maps import SUMMED, Summed
from remat.graph.toolkit import reached

# The named scope of the vote in our own loops.
VOTE_SCOPE = "remat_vote"

_POINTWISE = Kind.ARITHMETIC | Kind.TRANSCENDENTAL | Kind.ALIAS | Kind.SAMPLER | Kind.RANDOM


@dataclass(eq=False)
class SharedFacts:
    """What the provers of a trace and of all its bodies share.

    Attributes:
        assumes: Whether the user vouches for ops with no rule.
        assumes_sums: Whether such an op adds over the rows, if it has a result without them.
        splits: Each op that the rows were followed through.
        blames: For an op that does not split, the reason, and the op within it that is to blame.
    """

    pairs: dict[Hashable, TwinOps]
    rules: dict[Hashable, Inside]
    assumes: bool
    assumes_sums: bool
    splits: dict[Hashable, Split] = field(default_factory=dict)
    blames: list[tuple[Cause, Op]] = field(default_factory=list)

    def trusts(self, op: Op) -> bool:
        """Whether an op in a backward rule is taken to be linear in the cotangent."""
        return self.assumes and not has_rule(op)


def has_rule(op: Op) -> bool:
    return has_axis_rule(op) or op.is_a(Kind.CALL | Kind.COLLECTIVE | Kind.VOTE) or _is_pointwise(op)


class RowProver(Prover):
    """`spread` names the mesh axes that the rows are sharded over, inside a `shard_map`."""

    runs_tiles = False

    def __init__(
        self, graph: Graph, setting: SharedFacts, spread: frozenset[str] = frozenset(), backward: bool = False
    ) -> None:
        super().__init__(graph)
        self.setting, self.spread, self.backward = setting, spread, backward

    def for_body(self, op: Op, body: Graph, orders: int) -> RowProver:
        return RowProver(within(op, body), self.setting, self.spread, self.backward)

    def separate_body(self, seeds: Iterable[tuple[Value, Cut]]) -> Separation | Mixing:
        found = self.follow(self.graph.ops, seeds, self.graph.inputs)
        if isinstance(found, Mixing):
            self.setting.blames.append((self.cause(found), found.op))
        return found

    def follow(
        self, ops: Sequence[Op], seeds: Iterable[tuple[Value, Cut]], roots: Iterable[Value]
    ) -> Separation | Mixing:
        """Follow the seeds through the ops that make `roots` or depend on them."""
        tracked = reached(ops, roots)
        optional = {op for op in ops if tracked.isdisjoint(op.outputs)}
        found = self.separate(ops, seeds, optional=optional, given=tracked)
        if isinstance(found, Separation) and (op := found.narrowing_op()):
            return Mixing(op, "picks some rows")
        if isinstance(found, Separation) and (op := misused_vote(ops, found)):
            return Mixing(op, "is read as data")
            # Rows that cross an op side by side were followed one at a time.
            self.setting.splits.update((site_of(op), split) for op, split in found.splits.items())
        return found

    def cause(self, mixing: Mixing) -> Cause:
        split = self.setting.splits.get(site_of(mixing.op))
        if split and SUMMED in split.outputs:
            return refusals.READS_TOTAL
        return refusals.MIXES if has_rule(mixing.op) or self.setting.assumes else refusals.NO_RULE

    def refusal(self, mixing: Mixing) -> Refusal:
        op, blames = mixing.op, self.setting.blames
        if op.is_a(Kind.CALL | Kind.LOOP) and site_of(op) not in self.setting.splits:
            cause = refusals.HIDDEN_SUM if op.is_a(Kind.LOOP) else refusals.MIXES
            return Refusal(op, *blames[0]) if blames else Refusal(op, cause)
        return Refusal(op, self.cause(mixing))

    def new_split(self, op: Op, port: int, cut: Cut) -> Split | None:
        count = len(self.setting.blames)
        if split := self._split(op, port, cut):
            self.setting.splits[site_of(op)] = split
            del self.setting.blames[count:]
        return split

    def _split(self, op: Op, port: int, cut: Cut) -> Split | None:
        if op.is_a(Kind.CALL):
            return self._split_call(op, port, cut)
        if _is_vote(op):  # Each part has its own, and no row's result depends on it.
            return _split((cut,), (None,)) if port == 0 else None
        if op.traits.merge and port == 0 and cut.axis in op.params["axes"]:
            return _split((cut,), (SUMMED,))
        if op.is_a(Kind.COLLECTIVE) and not op.traits.axes:
            return self._split_collective(op, port, cut)
        if op.name in ("concatenate", "slice", "split") and (split := self._split_blocks(op, port, cut)):
            return split
        if not op.is_a(Kind.RANDOM) and ((split := self.by_rule(op, port, cut)) or has_axis_rule(op)):
            return split
        if _is_pointwise(op):
            return self._split_by_shapes(op, port, cut)
        adds = self.backward or self.setting.assumes_sums
        return self._split_by_shapes(op, port, cut, adds=adds) if self.setting.assumes else None

    def _split_collective(self, op: Op, port: int, cut: Cut) -> Split | None:
        """It must run over other devices than those that share out the rows, and along other axes."""
        named = jax.tree.leaves([op.params.get("axes"), op.params.get("axis_name")])
        keys = ("all_gather_dimension", "concat_axis", "scatter_dimension", "split_axis")
        split = self._split_by_shapes(op, port, cut) if self.spread.isdisjoint(named) else None
        if split is None or not (moved := {op.params[key] for key in keys if key in op.params}):
            return split
        # One that is not tiled adds or drops an axis, which only its longer shape has.
        rank = max(map(len, op.shapes))
        pairs = zip(split.ports, op.shapes, strict=True)
        is_along = any(isinstance(c, Cut) and len(s) == rank and c.axis in moved for c, s in pairs)
        return None if is_along else split

    def _split_blocks(self, op: Op, port: int, cut: Cut) -> Split | None:
        """Joining or parting blocks that each have all the rows, as when two views share one pass."""
        pair, shapes = self.setting.pairs.get(site_of(op)), op.shapes
        block = shapes[port][cut.axis] // cut.outer
        if pair is None or not all(pair.sized) or not block or cut.offset:
            return None
        if op.name == "slice":
            start, strides = op.params["start_indices"][cut.axis], op.params["strides"]
            is_along = start % block == 0 and (strides is None or strides[cut.axis] == 1)
        else:
            is_along = cut.axis == op.params["axis" if op.name == "split" else "dimension"]
        if not is_along or any(shape[cut.axis] % block for shape in shapes):
            return None
        cuts = [replace(cut, outer=shape[cut.axis] // block) for shape in shapes]
        return _split(cuts[: len(op.inputs)], cuts[len(op.inputs) :])

    def _split_by_shapes(self, op: Op, port: int, cut: Cut, *, adds: bool = False) -> Split | None:
        """For an op that keeps the rows apart, they lie along the axes whose lengths differ in a part."""
        pair, shapes = self.setting.pairs.get(site_of(op)), op.shapes
        if pair is None or pair.axis(port) != cut.axis:
            return None
        rows = len(cut.rows(shapes[port]))

        def cut_of(other: int) -> Cut | None:
            if (axis := pair.axis(other)) is None:
                return None
            length = shapes[other][axis]
            is_as_long = length == shapes[port][cut.axis]
            return replace(cut, axis=axis) if is_as_long else Cut(axis, 1, length // rows or 1)

        cuts = [cut_of(other) for other in range(len(shapes))]
        inputs, outputs = cuts[: len(op.inputs)], cuts[len(op.inputs) :]
        if None in outputs and not adds and not _is_pointwise(op):
            return None
        return _split(inputs, [out or (SUMMED if adds else None) for out in outputs])

    def _split_call(self, op: Op, port: int, cut: Cut) -> Split | None:
        """An op that runs a body once splits if its bodies and its rule do. A result may be a sum."""
        spread = self.spread
        if op.name == "shard_map":
            spread |= _mesh_axes(op, port, cut.axis)
        rule = self.setting.rules.get(site_of(op))
        insides = [*insides_of(op), *([rule] if rule else [])]
        provers = [RowProver(i.graph, self.setting, spread, self.backward or i.backward) for i in insides]
        cuts, count = {port: cut}, 0
        found: list[Separation] = []
        while count < len(cuts):
            count, found = len(cuts), []
            for inside, prover in zip(insides, provers, strict=True):
                links = [*inside.starts, *inside.ends]
                separation = prover.separate_body([(value, cuts[p]) for p, value in links if p in cuts])
                if isinstance(separation, Mixing):
                    if inside is rule and self.setting.blames[0][0] != refusals.NO_RULE:
                        self.setting.blames[:] = [(refusals.RULE, op)]
                    return None
                own = [(p, separation.cuts[value]) for p, value in links if value in separation.cuts]
                if any(cuts.setdefault(p, each) != each for p, each in own):
                    return None
                found.append(separation)
        summed = self._summed_ports(op, insides, found, cuts)
        if summed is None or (op.name == "shard_map" and not self._keeps_shards(op, cuts, summed, spread)):
            return None
        inputs, outputs = ports_of(op.eqn)
        return _split([*map(cuts.get, inputs)], [SUMMED if p in summed else cuts.get(p) for p in outputs])

    def _summed_ports(
        self, op: Op, insides: Sequence[Inside], separations: Sequence[Separation], cuts: dict[int, Cut]
    ) -> set[int] | None:
        """The results that are sums over rows, or None if one reads a sum in another way."""
        pairs = list(zip(insides, separations, strict=True))
        summed: set[int] = set()
        for inside, separation in pairs:
            after = reached(inside.graph.ops, separation.sums)
            summed |= {port for port, value in inside.ends if value in after and not inside.backward}
        for inside, separation in pairs:
            graph, ends = inside.graph, inside.ends
            merged = {value for split in separation.splits if split.traits.merge for value in split.outputs}
            sums = set(separation.sums) - merged
            adding = [v for port, v in ends if (port not in cuts if inside.backward else port in summed)]
            # A part has only its own term of the cotangent of a result that all rows share.
            terms = [value for port, value in inside.cotangents if port not in cuts and port not in summed]
            on_terms = reached(graph.ops, [*terms, *separation.sums])
            stray = reached(graph.ops, merged.intersection(separation.sums))
            if (
                not adds_up(graph, [*sums, *terms], adding, self.setting.trusts)
                or not stray.isdisjoint(adding)
                or any(value in on_terms for port, value in ends if port in cuts)
            ):
                self.setting.blames[:] = [(refusals.RULE if inside.backward else refusals.MIXES, op)]
                return None
        return summed

    def _keeps_shards(self, op: Op, cuts: dict[int, Cut], summed: set[int], spread: frozenset[str]) -> bool:
        """Whether each device has the same rows of every port, and nothing depends on which those are."""
        own = spread - self.spread
        if any(
            _mesh_axes(op, port, cut.axis) != own or (own and cut.outer > 1) for port, cut in cuts.items()
        ):
            return False
        if any(_mesh_axes(op, p, axis) & own for p in summed for axis in range(len(op.shapes[p]))):
            return False
        asked = [eqn.params["axis_name"] for eqn in inner_eqns(op.eqn) if eqn.primitive.name == "axis_index"]
        return own.isdisjoint(jax.tree.leaves(asked))


def _is_vote(op: Op) -> bool:
    return op.is_a(Kind.VOTE) or (op.name == "reduce_or" and op.scope.endswith(VOTE_SCOPE))


def misused_vote(ops: Sequence[Op], found: Separation, results: Iterable[Value] = ()) -> Op | None:
    """A vote that reaches a row or a result in another way than by steering a loop, a branch or a `where`."""
    for vote in filter(_is_vote, found.splits):
        data = set(vote.outputs)
        for op in ops:
            if not op.is_a(Kind.CALL | Kind.LOOP) and not data.isdisjoint(op.inputs[op.name == "select_n" :]):
                data.update(op.outputs)
        if not data.isdisjoint((*found.cuts, *results)):
            return vote
    return None


def _mesh_axes(op: Op, port: int, axis: int) -> frozenset[str]:
    spec = (*op.params["in_specs"], *op.params["out_specs"])[port]
    return frozenset(jax.tree.leaves(tuple(spec)[axis : axis + 1]))


def _is_pointwise(op: Op) -> bool:
    """Our own primitives only steer derivatives, and random ops draw each number apart."""
    return op.is_a(_POINTWISE) or op.name.startswith("remat_")


def _split(inputs: Sequence[Cut | None], outputs: Sequence[Cut | Summed | None]) -> Split:
    return Split(tuple(inputs), tuple(outputs), _never_run)


def _never_run(tile: Tile, operands: Sequence[Array]) -> NoReturn:
    raise AssertionError("These splits serve only as proofs.")
