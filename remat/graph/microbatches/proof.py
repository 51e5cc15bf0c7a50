"""From two traces of a function, what each part must report, and how the reports make the whole's results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp

from remat._types import Array, Aval
from remat.graph.axes import Cut, Mixing, Separation, Tile
from remat.graph.derivatives import active_values
from remat.graph.ir import Graph, Op, Value
from remat.graph.linearity import adds_up, is_affine
from remat.graph.microbatches import refusals
from remat.graph.microbatches.insides import Inside, to_prove
from remat.graph.microbatches.layouts import Arrangement, has_same_axes, part_shape
from remat.graph.microbatches.refusals import Refusal
from remat.graph.microbatches.rows import RowProver, SharedFacts, misused_vote
from remat.graph.microbatches.twins import TwinOps, Twins, match, site_of
from remat.graph.primitives import Kind
from remat.graph.primitives.axis_maps import SUMMED
from remat.graph.toolkit import free_values, makers, reached
from remat.trees.marks import sum_dtype

_COMBINE = {
    **{"add": jnp.add, "max": jnp.maximum, "min": jnp.minimum, "prod": jnp.multiply},
    **{"and": jnp.bitwise_and, "or": jnp.bitwise_or, "xor": jnp.bitwise_xor},
}


@dataclass(frozen=True)
class Claim:
    """What the inputs and outputs of the whole trace are.

    Attributes:
        axes: The inputs that are divided, and along which axis. Each has `rows` rows.
        trained: The values that are differentiated.
        keys: The random keys that can be made to differ from part to part.
        known: The inputs that are at hand whole, so that totals of them need not wait for the parts.
            None if the parts cannot be given totals.
        losses: How many of the outputs, from the first on, are differentiated. The others are metrics.
        assumes: Whether the user vouches that ops with no rule keep rows apart.
        assumes_sums: Whether that goes for those that add over the rows too.
        joined: The outputs that must have the rows, and along which axis.
    """

    rows: int
    axes: Mapping[Value, int]
    trained: Collection[Value]
    keys: Collection[Value]
    known: Collection[Value] | None
    losses: int
    assumes: bool
    assumes_sums: bool = False
    joined: Mapping[Value, int] = field(default_factory=dict)


class Partial(NamedTuple):
    """A value of the whole trace, and how the parts' values make it: "join", "same", or by a reduction."""

    value: Value
    merge: str
    cut: Cut | None = None

    def merged(self, parts: Sequence[Array], aval: Aval) -> Array:
        if self.merge == "same":
            return parts[0]
        if self.cut is None:
            wide = [part.astype(sum_dtype(aval)) for part in parts]
            return functools.reduce(_COMBINE[self.merge], wide).astype(aval.dtype)
        axis, shape = self.cut.axis, aval.shape
        if self.cut.outer == 1:
            return jnp.concatenate(parts, axis)
        views = [x.reshape(*shape[:axis], self.cut.outer, -1, *shape[axis + 1 :]) for x in parts]
        return jnp.concatenate(views, axis + 1).reshape(shape)

    def shape(self, aval: Aval, rows: int) -> tuple[int, ...]:
        """Its shape in a part."""
        return self.cut.tile_shape(aval.shape, Tile(0, rows)) if self.cut else tuple(aval.shape)


@dataclass(frozen=True, eq=False)
class Proof:
    """The parts give the whole's results. All values and ops here are those of `whole`.

    Attributes:
        finish: The results, from the values of `reports`.
        twins: For each size of part, the value in its trace that stands for each of ours.
        swaps: For each size, the constants that must replace their twins, and an op that reads each.
        totals: Reductions of the `known` inputs, which must take the place of their twins too.
        drawn: The keys that must differ from part to part.
        active: The values that are differentiated.
        scales: Whether the gradients are in proportion to the cotangent.
        resized: The ops that are not the same in a part, or that read a constant that is not.
    """

    whole: Graph
    reports: tuple[Partial, ...]
    finish: Graph
    twins: Mapping[int, Mapping[Value, Value]]
    swaps: Mapping[int, Mapping[Value, Op | None]]
    totals: tuple[Value, ...]
    drawn: frozenset[Value]
    active: frozenset[Value]
    scales: Callable[[], bool]
    resized: frozenset[Op | None]

    def swap_in_rows(self) -> Refusal | None:
        """Why the parts cannot run just as they were traced."""
        readers = (reader for swaps in self.swaps.values() for reader in swaps.values() if reader)
        return next((Refusal(reader, refusals.POSITION) for reader in readers), None)

    def adds_up(self, output: Value) -> bool:
        """Whether an output is the sum of the outputs that the parts' own traces give."""
        return self._ignores_size(output) and adds_up(self.whole, self._sums, [output])

    def grows_with_rows(self, output: Value) -> bool:
        """Whether an output is a sum over the rows as against a mean, but for a term that all share."""
        return self._ignores_size(output) and is_affine(makers(self.finish.ops, [output]), self._sums)

    @property
    def _sums(self) -> list[Value]:
        return [report.value for report in self.reports if report.merge == "add"]

    def _ignores_size(self, output: Value) -> bool:
        ops = makers(self.whole.ops, [output])
        return self.resized.isdisjoint(ops) and not any(v in self.totals for op in ops for v in op.outputs)


def prove(whole: Graph, parts: Mapping[int, Graph], claim: Claim) -> Proof | Refusal:
    """`parts` has a trace for each size of part.

    A metric is never refused for mixing rows: what it reads is joined, and the finish computes it.
    """
    whole = to_prove(whole)
    attempt = _Attempt(whole, {size: to_prove(part) for size, part in parts.items()}, claim)
    deferred: set[Op] = set()
    while isinstance(found := attempt.run(deferred), Refusal):
        spoilt = reached(whole.ops, found.op.outputs)
        more = {op for op in whole.ops if not spoilt.isdisjoint(op.outputs)} - attempt.of_losses - deferred
        if not more or found.cause == refusals.SAME_DRAWS:
            break
        deferred |= more
    return found


class _Attempt:
    def __init__(self, whole: Graph, parts: Mapping[int, Graph], claim: Claim) -> None:
        self.whole, self.parts, self.claim = whole, parts, claim
        self.active = active_values(whole, claim.trained, whole.outputs[: claim.losses])
        self.twins = {size: match(whole, part, claim.keys, self.active) for size, part in parts.items()}
        self.first = self.twins[max(parts)]
        pairs = {site_of(pair.op): pair for pairs in self.first.pairs.values() for pair in pairs}
        self.setting = SharedFacts(pairs, self.first.rules, claim.assumes, claim.assumes_sums)
        self.variable = reached(whole.ops, [*whole.inputs, *claim.trained, *claim.keys])
        self.totals = self._totals()
        self.of_losses = set(makers(whole.ops, whole.outputs[: claim.losses], self.totals))  # Never deferred.

    def _totals(self) -> set[Value]:
        """What is reduced from the known inputs alone and cheaply, such as the count of a mask."""
        whole, claim = self.whole, self.claim
        if claim.known is None:
            return set()
        heavy = [v for op in whole.ops if op.is_a(Kind.MATMUL | Kind.LOOP) for v in op.outputs]
        unknown = (value for value in whole.inputs if value not in (claim.known or ()))
        late = reached(whole.ops, [*unknown, *claim.trained, *claim.keys, *heavy])
        return {
            value
            for op, (pair, *_) in self.first.pairs.items()
            if any(pair.sized[: len(op.inputs)]) and not any(pair.sized[len(op.inputs) :])
            for value in op.outputs
            if value not in late and not op.has_side_effects and self._has_one_shape(value)
        }

    def _has_one_shape(self, value: Value) -> bool:
        """Whether every part has the value, in its whole shape."""
        found = ((self.parts[size], twins.values.get(value)) for size, twins in self.twins.items())
        shapes = {None if twin is None else getattr(part.avals[twin], "shape", None) for part, twin in found}
        return shapes == {self.whole.avals[value].shape}

    def _can_report(self, value: Value, separation: Separation) -> bool:
        """Whether every part has the value, with its own rows of it or else all of it."""
        for size, twins in self.twins.items():
            aval, twin = self.whole.avals[value], twins.values.get(value)
            if twin is None or not hasattr(aval, "dtype"):
                return False
            wanted = Partial(value, "", separation.cuts.get(value)).shape(aval, size)
            if math.prod(wanted) != math.prod(self.parts[size].avals[twin].shape):
                return False
        return True

    def run(self, deferred: Collection[Op]) -> Proof | Refusal:
        """The proof in which the `deferred` ops are left to the finish."""
        whole, claim = self.whole, self.claim
        needed = [op for op in makers(whole.ops, whole.outputs, self.totals) if op not in deferred]
        drawn = [value for op in needed if op in self.first.draws for value in op.outputs]
        self.setting.blames.clear()
        self.prover = RowProver(whole, self.setting)
        seeds = [(value, Cut(axis)) for value, axis in (*claim.axes.items(), *claim.joined.items())]
        separation = self.prover.follow(needed, seeds, [*claim.axes, *claim.joined, *drawn])
        if isinstance(separation, Mixing):
            return self.prover.refusal(separation)
        if vote := misused_vote(needed, separation, whole.outputs):
            return Refusal(vote, refusals.MIXES)

        whole_ops = [op for op in needed if op not in separation.splits]
        counts = [op for op in whole_ops if self._drops_size(op)]
        late = {value for op in (*separation.after, *deferred) for value in op.outputs}
        # No row reaches the mean of a weight that is broadcast to all rows, so the finish can make all of it.
        late |= reached(whole_ops, {value for op in counts for value in op.outputs} - self.totals)
        reportable = {v for v in {*self.variable, *claim.joined} - late if self._can_report(v, separation)}
        last = makers(whole.ops, whole.outputs, reportable)
        made = {value for op in last for value in op.outputs}
        reads = dict.fromkeys((*free_values(last), *whole.outputs))
        reported = [v for v in reads if v not in made and (v in reportable or v not in whole.constants)]
        # The finish would need all rows for these.
        whole_rows = (
            op for op in last if op in separation.splits and not self.variable.isdisjoint(op.inputs)
        )
        if stray := next(
            (op for op in whole_rows if op in self.of_losses and not op.is_a(Kind.LAYOUT)), None
        ):
            return self.first.refusal(stray) or self._first_unlike() or Refusal(stray, refusals.OTHER_CODE)
        body = makers(needed, reported, self.totals)
        if refusal := self._check(body, separation) or self._misreported(reported, separation):
            return refusal
        if claim.joined and None in self.first.unlike:  # A constant result that differs from row to row.
            reported = [value for value in reported if value not in whole.constants]
        read = {*free_values(body), *reported}
        keys = set(free_values(makers(body, drawn)))
        return Proof(
            whole=whole,
            reports=tuple(self._report(value, separation) for value in reported),
            finish=replace(whole, inputs=tuple(reported), ops=tuple(last)),
            twins={size: twins.values for size, twins in self.twins.items()},
            swaps={
                size: {v: op for v, op in twins.swaps.items() if v in read}
                for size, twins in self.twins.items()
            },
            totals=tuple(sorted(self.totals & read)),
            drawn=frozenset(keys.intersection(claim.keys)),
            active=self.active,
            scales=lambda: all(self._is_linear(rule) for rule in self.first.rules.values() if rule.backward),
            resized=frozenset(counts).union(*((*t.swaps.values(), *t.unlike) for t in self.twins.values())),
        )

    def _drops_size(self, op: Op) -> bool:
        """Whether an op or one inside it takes an array that grows with the rows to one that does not."""
        ports = ((pair.sized, len(pair.op.inputs)) for pair in self.first.pairs.get(op, ()))
        return any(any(sized[:count]) and not all(sized[count:]) for sized, count in ports)

    def _is_linear(self, rule: Inside) -> bool:
        return adds_up(rule.graph, [v for _, v in rule.cotangents], rule.graph.outputs, self.setting.trusts)

    def _first_unlike(self) -> Refusal | None:
        found = (twins.refusal(op) for twins in self.twins.values() for op in self.whole.ops)
        return next(filter(None, found), None)

    def _report(self, value: Value, separation: Separation) -> Partial:
        if value in separation.sums:
            return Partial(value, self.whole.producers[value].traits.merge or "add")
        cut = separation.cuts.get(value)
        return Partial(value, "join" if cut else "same", cut)

    def _check(self, body: Sequence[Op], separation: Separation) -> Refusal | None:
        """Why a part's trace does not do to its rows what `body` does."""
        for op in body:
            is_merged = op.traits.merge and op.outputs[0] in separation.sums
            if is_merged and op.outputs[0] in self.active:
                return Refusal(op, refusals.NOT_A_SUM)
            for size, twins in self.twins.items():
                refusal = twins.refusal(op)
                if refusal and not (refusal.cause == refusals.UNTRACED_RULE and self.claim.assumes):
                    return refusal
                for pair in twins.pairs.get(op, ()):
                    if cause := self._fault(pair, size, twins):
                        return Refusal(op, cause, pair.op)
                for layout in twins.layouts.get(op, ()):
                    if not layout.agrees(self.prover, self._cut_of(layout), Fraction(size, self.claim.rows)):
                        return Refusal(op, refusals.POSITION, next(iter(layout.ours), None))
        return None

    def _cut_of(self, layout: Arrangement) -> Cut | None:
        site, port = layout.reader or (site_of(layout.ours[0]) if layout.ours else None, -1)
        state = split.ports[port] if (split := self.setting.splits.get(site)) else None
        return state if isinstance(state, Cut) else None

    def _misreported(self, reported: Collection[Value], separation: Separation) -> Refusal | None:
        """Why a part would report the right entries in the wrong order."""
        made = {value: op for value in reported if (op := self.whole.producers.get(value))}
        for size, twins in self.twins.items():
            for value, op in made.items():
                layout, share = twins.laid.get(value), Fraction(size, self.claim.rows)
                if layout and not layout.agrees(self.prover, separation.cuts.get(value), share):
                    return Refusal(op, refusals.POSITION)
        return None

    def _fault(self, pair: TwinOps, size: int, twins: Twins) -> refusals.Cause | None:
        graph, op, twin = pair
        site, sized = site_of(op), pair.sized
        # Each part pulls back its own term of the cotangent of a value that all share.
        if not any(sized) and (rule := twins.rules.get(site)) and rule.backward and not self._is_linear(rule):
            return refusals.RULE
        if twins is not self.first and site not in self.setting.pairs:
            return None  # It is in this size's own trace of a rule, which has matched.
        if (split := self.setting.splits.get(site)) is None:
            if not any(sized) or op.is_a(Kind.CALL | Kind.LOOP):
                return None
            # No row reaches the op, but it has an entry for each, as `ones(n).at[0].set(0)` does.
            port = len(sized) - 1 - sized[::-1].index(True)
            axis = self.setting.pairs.get(site, pair).axis(port)
            split = None if axis is None else RowProver(graph, self.setting).split(op, port, Cut(axis))
            if split is None or SUMMED in split.outputs:
                self.setting.splits.pop(site, None)
                return refusals.POSITION
        for state, ours, theirs in zip(split.ports, op.shapes, twin.shapes, strict=True):
            whole, part = (self.claim.rows, size) if isinstance(state, Cut) else (1, 1)
            if state is None and op.is_a(Kind.CALL | Kind.LOOP):
                continue  # Such as a step count for each row. The ops inside answer for it.
            if math.prod(ours) * part != math.prod(theirs) * whole:
                return refusals.CLOSED_OVER if math.prod(ours) == math.prod(theirs) else refusals.POSITION
        states = zip(op.shapes, split.ports, strict=True)
        shapes = [part_shape(shape, state, Fraction(size, self.claim.rows)) for shape, state in states]
        return None if has_same_axes(op, shapes, twin) else refusals.OTHER_AXES
