"""Following an axis from op to op, given a way to split each.

A cut on one port of an op gives cuts for its other ports, and those are passed on to the ops that make and
read them, as a type checker unifies types. It ends when nothing changes, or when a value would need two cuts:

    y = x * x.T    from axis 0 of x: the product wants axis 0 of x.T, but the transpose gives it axis 1
"""

from __future__ import annotations

import abc
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias, cast

from remat.graph.axes.cuts import Cut, Split, side_by_side
from remat.graph.axes.separation import Mixing, Separation
from remat.graph.ir import Graph, Op, Value
from remat.graph.primitives import Kind
from remat.graph.primitives.axis_maps import SUMMED, Summed
from remat.graph.toolkit import reached

Seeds: TypeAlias = Iterable[tuple[Value, Cut]]
States: TypeAlias = dict[Value, Cut | Summed | None]


class AxisFollower(abc.ABC):
    """The prover's core, which its rules call back into. `order` counts the derivative rules round it."""

    # False where splits serve only as proofs about the user's own ops, which nothing rewrites or masks.
    runs_tiles = True

    def __init__(self, graph: Graph, order: int = 0, in_scan: bool = False) -> None:
        self.graph, self.order, self.in_scan = graph, order, in_scan
        self._inner: dict[Hashable, AxisFollower] = {}
        self._splits: dict[tuple[Op, int, Cut], Split | None] = {}

    @abc.abstractmethod
    def by_rule(self, op: Op, port: int, cut: Cut) -> Split | None: ...

    @abc.abstractmethod
    def jointly(self, op: Op, cuts: Mapping[int, Cut]) -> Split | None:
        """How an op with bodies runs on tiles when several ports have these cuts."""

    def inner(self, op: Op, key: Hashable, graph: Callable[[], Graph], orders: int = 0) -> AxisFollower:
        """The prover of a graph inside `op`, made once."""
        if (op, key) not in self._inner:
            self._inner[op, key] = self.for_body(op, graph(), orders)
        return self._inner[op, key]

    def for_body(self, op: Op, body: Graph, orders: int) -> AxisFollower:
        return type(self)(body, self.order + orders, self.in_scan or op.name == "scan")

    def split(self, op: Op, port: int, cut: Cut) -> Split | None:
        """How `op` runs on tiles when its `port` has this cut."""
        if (op, port, cut) not in self._splits:
            self._splits[op, port, cut] = self.new_split(op, port, cut)
        return self._splits[op, port, cut]

    def new_split(self, op: Op, port: int, cut: Cut) -> Split | None:
        return None if op.has_side_effects else self.by_rule(op, port, cut)

    def separate(
        self, ops: Sequence[Op], seeds: Seeds, *, optional: Collection[Op] = (), given: Iterable[Value] = ()
    ) -> Separation | Mixing:
        """Follow the seeds through `ops`, both towards their inputs and towards their outputs.

        An `optional` op is split only if that suits all its readers. The `given` inputs arrive either whole
        or as tiles. Other inputs arrive whole, and each reader slices them as it needs.
        """
        tracked = {*given, *(value for op in ops if op not in optional for value in op.outputs)}
        states: States = {value: cut for value, cut in seeds if value in tracked}
        splits = self._spread(ops, optional, tracked, states)
        if isinstance(splits, Mixing):
            return splits
        cuts = {value: state for value, state in states.items() if isinstance(state, Cut)}
        sums = tuple(value for op in ops for value in op.outputs if states.get(value) is SUMMED)
        after = self._after(ops, splits, sums)
        if isinstance(after, Mixing):
            return after
        self._split_optional(ops, optional, splits, cuts)
        return Separation(splits, cuts, sums, after)

    def separate_body(self, seeds: Seeds) -> Separation | Mixing:
        """`separate` for the whole graph, any of whose inputs may arrive as tiles."""
        graph, seeds = self.graph, list(seeds)

        def attempt(passes: Callable[[Op], bool]) -> Separation | Mixing:
            tracked = reached(graph.ops, graph.inputs, passes)
            fixed = {op for op in graph.ops if not passes(op) or tracked.isdisjoint(op.inputs)}
            return self.separate(graph.ops, seeds, optional=fixed, given=graph.inputs)

        # Where there are several keys, each row may have its own. Otherwise the draws are optional.
        if any(map(_has_several_keys, graph.ops)):
            found = attempt(lambda op: not op.is_a(Kind.RANDOM) or _has_several_keys(op))
            if isinstance(found, Separation):
                return found
        return attempt(lambda op: not op.is_a(Kind.RANDOM))

    def _spread(
        self, ops: Sequence[Op], optional: Collection[Op], tracked: set[Value], states: States
    ) -> dict[Op, Split] | Mixing:
        """Split each op that touches a cut value, until every tracked value has one state for all its ops."""
        ports = defaultdict(list)
        for number, op in enumerate(ops):
            for port, value in enumerate(op.ports):
                ports[value].append((number, port, value))
        # Earliest op first, so that the blame falls where the program first mixes.
        queue = sorted(entry for value in states for entry in ports[value])
        splits: dict[Op, Split] = {}
        start = dict(states), set(tracked)
        while queue:
            number, port, value = heapq.heappop(queue)
            if (op := ops[number]) in splits:
                continue
            if op in optional or (split := self.split(op, port, cast(Cut, states[value]))) is None:
                return Mixing(op, why_not(op))
            splits[op] = split = self._with_other_cuts(op, split, states)
            for other, state in zip(op.ports, split.ports, strict=True):
                if state is None and other in op.outputs and other not in states:
                    # Every tile makes all of it, and each reader slices it as it needs.
                    tracked.discard(other)
                elif other in tracked and other not in states:
                    states[other] = state
                    for entry in ports[other] if isinstance(state, Cut) else ():
                        heapq.heappush(queue, entry)
                elif other in tracked and states[other] != state:
                    if SUMMED in (state, states[other]) and other in self.graph.producers:
                        return Mixing(self.graph.producers[other], _READS_SUM)
                    # A body left it whole only for want of a reason. Begin again, knowing that it is cut.
                    earlier = (ops[n] for n, _, _ in ports[other] if ops[n] in splits and ops[n] is not op)
                    has_bodies = (each.traits.bodies or _is_expanded(each) for each in earlier)
                    if states[other] is None and all(has_bodies) and state:
                        states.clear()
                        states.update(start[0] | {other: state})
                        return self._spread(ops, optional, start[1], states)
                    return Mixing(op, "pairs each position along the axis with others")
        return splits

    def _with_other_cuts(self, op: Op, split: Split, states: States) -> Split:
        """`split`, and if it can be, also along the cut ports that it has nothing to do with."""
        for port, value in enumerate(op.ports):
            if split.ports[port] is None and isinstance(cut := states.get(value), Cut):
                cuts = {p: each for p, each in enumerate(split.ports) if isinstance(each, Cut)} | {port: cut}
                if joint := self.jointly(op, cuts):
                    split = joint
                elif other := self.split(op, port, cut):
                    split = side_by_side(op, split, other) or split
        return split

    def _after(
        self, ops: Sequence[Op], splits: Mapping[Op, Split], sums: Sequence[Value]
    ) -> tuple[Op, ...] | Mixing:
        """The ops that depend on a sum. None of them may be needed for a tile."""
        origins = {value: self.graph.producers[value] for value in sums}
        after = []
        for op in ops if sums else ():
            if origin := next((origins[value] for value in op.inputs if value in origins), None):
                if op in splits:
                    return Mixing(origin, _READS_SUM)
                origins.update(dict.fromkeys(op.outputs, origin))
                after.append(op)
        return tuple(after)

    def _split_optional(
        self, ops: Sequence[Op], optional: Collection[Op], splits: dict[Op, Split], cuts: dict[Value, Cut]
    ) -> None:
        wanted: dict[Value, set[Cut | None]] = defaultdict(set, {v: {None} for v in self.graph.outputs})
        for op in reversed(ops):
            if op in optional and len(op.outputs) == 1 and len(wishes := wanted[op.outputs[0]]) == 1:
                (cut,) = wishes
                if cut and (found := self.split(op, len(op.inputs), cut)):
                    splits[op], cuts[op.outputs[0]] = found, cut
            split = splits.get(op)
            for port, value in enumerate(op.inputs):
                wanted[value].add(split.inputs[port] if split else None)


def has_axis_rule(op: Op) -> bool:
    """Nothing is known of a Pallas kernel's own axes, nor of an op that must first be expanded."""
    return bool(op.traits.axes or (op.traits.split and not _is_expanded(op))) and not op.is_a(Kind.PALLAS)


def _is_expanded(op: Op) -> bool:
    return op.traits.split in ("custom_jvp", "expansion") and not op.traits.bodies


def _has_several_keys(op: Op) -> bool:
    return op.is_a(Kind.RANDOM) and op.traits.axes is not None and any(op.traits.axes(op.params, op.shapes))


_READS_SUM = "adds along the axis, and each position then reads the total"


def why_not(op: Op) -> str:
    if op.has_side_effects:
        return "has side effects"
    if op.is_a(Kind.RANDOM):
        return "draws random bits that depend on the whole shape"
    if op.is_a(Kind.CUSTOM_RULE) and op.params["symbolic_zeros"]:
        return "has a rule with symbolic_zeros=True, which may depend on which of its inputs vary"
    if op.name == "custom_vjp_call":
        return "has a custom_vjp rule, which may mix positions along the axis or change a sum over them"
    if op.traits.split == "custom_jvp":
        return "mixes positions along the axis, or has a derivative rule that may"
    return "mixes positions along the axis" if has_axis_rule(op) else "has no axis rule"
