"""Following an axis from op to op."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias, cast

import jax.numpy as jnp

from remat.graph.axes import bodies, custom_rules, indexing, kernels, keys
from remat.graph.axes.cuts import SUMMED, Cut, Split, Summed, side_by_side
from remat.graph.axes.keys import is_random
from remat.graph.axes.lanes import LANES, SCATTERS, one_by_one, split_along_lane
from remat.graph.axes.separation import Mixing, Separation
from remat.graph.ir import Graph, Op, Value
from remat.graph.kinds import CUSTOM_RULES

Rule: TypeAlias = Callable[["Prover", Op, int, Cut], Split | None]
Seeds: TypeAlias = Iterable[tuple[Value, Cut]]
States: TypeAlias = dict[Value, Cut | Summed | None]

RULES: dict[str, Rule] = {
    **dict.fromkeys(LANES, lambda prover, op, port, cut: split_along_lane(op, port, cut)),
    **dict.fromkeys(
        ("device_put", "optimization_barrier"),
        lambda prover, op, port, cut: split_along_lane(op, port, cut, one_by_one),
    ),
    **dict.fromkeys(SCATTERS, indexing.split_scatter),
    **dict.fromkeys(keys.PER_KEY, keys.split_per_key),
    **dict.fromkeys(kernels.KERNELS, kernels.split_kernel),
    "checkpoint": bodies.split_checkpoint,
    "cond": bodies.split_cond,
    "conv_general_dilated": indexing.split_convolution,
    "custom_jvp_call": custom_rules.split_custom_jvp,
    "custom_linear_solve": bodies.split_linear_solve,
    "custom_vjp_call": custom_rules.split_custom_vjp,
    "gather": indexing.split_gather,
    "iota": indexing.split_iota,
    "reshape": indexing.split_reshape,
    "scan": bodies.split_scan,
    "slice": indexing.split_slice,
    "tile": indexing.split_tile,
    "while": bodies.split_while,
}


class Prover:
    """Proves parts of one graph separable. `order` counts the derivative rules that it lies within."""

    def __init__(self, graph: Graph, order: int = 0) -> None:
        self.graph, self.order = graph, order
        self.producers = {value: op for op in graph.ops for value in op.outputs}
        self._inner: dict[Hashable, Prover] = {}
        self._splits: dict[tuple[Op, int, Cut], Split | None] = {}

    def inner(self, key: Hashable, graph: Callable[[], Graph], orders: int = 0) -> Prover:
        """The prover of a body, made once."""
        if key not in self._inner:
            self._inner[key] = Prover(graph(), self.order + orders)
        return self._inner[key]

    def split(self, op: Op, port: int, cut: Cut) -> Split | None:
        """How `op` runs on tiles when its `port` (inputs first, then outputs) has this cut."""
        if (op, port, cut) not in self._splits:
            rule = None if op.has_side_effects else RULES.get(op.name)
            split = rule(self, op, port, cut) if rule else None
            if split and SUMMED in split.outputs and self.graph.avals[op.outputs[0]].dtype == jnp.bool_:
                split = None
            self._splits[op, port, cut] = split
        return self._splits[op, port, cut]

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
        graph = self.graph
        # Where there are several keys, each row may have its own. Otherwise the bits are drawn whole.
        if any(map(keys.has_several_keys, graph.ops)):
            seeds = list(seeds)
            fixed = _independent(
                graph.ops, graph.inputs, lambda op: not is_random(op) or keys.has_several_keys(op)
            )
            if isinstance(
                found := self.separate(graph.ops, seeds, optional=fixed, given=graph.inputs), Separation
            ):
                return found
        fixed = _independent(graph.ops, graph.inputs, lambda op: not is_random(op))
        return self.separate(graph.ops, seeds, optional=fixed, given=graph.inputs)

    def _spread(
        self, ops: Sequence[Op], optional: Collection[Op], tracked: set[Value], states: States
    ) -> dict[Op, Split] | Mixing:
        """Split each op that touches a cut value, until every tracked value has one state for all its ops."""
        ports = defaultdict(list)
        for number, op in enumerate(ops):
            for port, value in enumerate((*op.inputs, *op.outputs)):
                ports[value].append((number, port, value))
        # Earliest op first, so that the blame falls where the program first mixes.
        queue = sorted(entry for value in states for entry in ports[value])
        splits: dict[Op, Split] = {}
        while queue:
            number, port, value = heapq.heappop(queue)
            if (op := ops[number]) in splits:
                continue
            if op in optional or (split := self.split(op, port, cast(Cut, states[value]))) is None:
                return Mixing(op, _why_not(op))
            splits[op] = split = self._with_other_cuts(op, split, states)
            for other, state in zip((*op.inputs, *op.outputs), split.ports, strict=True):
                if state is None and other in op.outputs and other not in states:
                    tracked.discard(
                        other
                    )  # Every tile makes all of it, and each reader slices it as it needs.
                elif other in tracked and other not in states:
                    states[other] = state
                    for entry in ports[other] if isinstance(state, Cut) else ():
                        heapq.heappush(queue, entry)
                elif other in tracked and states[other] != state:
                    if SUMMED in (state, states[other]) and other in self.producers:
                        return Mixing(self.producers[other], _READS_SUM)
                    return Mixing(op, "pairs each position along the axis with others")
        return splits

    def _with_other_cuts(self, op: Op, split: Split, states: States) -> Split:
        """`split`, and if it can be, also along the cut ports that it has nothing to do with."""
        for port, value in enumerate((*op.inputs, *op.outputs)):
            if split.ports[port] is None and isinstance(cut := states.get(value), Cut):
                other = self.split(op, port, cut)
                split = (other and side_by_side(op, split, other)) or split
        return split

    def _after(
        self, ops: Sequence[Op], splits: Mapping[Op, Split], sums: Sequence[Value]
    ) -> tuple[Op, ...] | Mixing:
        """The ops that depend on a sum. None of them may be needed for a tile."""
        origins = {value: self.producers[value] for value in sums}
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


def separate_batch(graph: Graph, axes: Mapping[Value, int]) -> Separation | Mixing:
    """Prove that a graph treats the examples along these axes of its inputs apart, down to sums.

    The axes must have one length, of at least 2. In the result, `cuts` has every value that has the batch
    axis, `sums` are added over microbatches, and `after` is what the graph then does with the sums.
    """
    lengths = {graph.avals[value].shape[axis] for value, axis in axes.items()}
    assert len(lengths) <= 1
    assert min(lengths, default=2) >= 2
    seeds = [(value, Cut(axis)) for value, axis in axes.items()]
    fixed = _independent(graph.ops, axes, lambda op: True)
    found = Prover(graph).separate(graph.ops, seeds, optional=fixed, given=axes)
    if isinstance(found, Separation) and (op := found.narrowing_op()):
        return Mixing(op, "picks some positions along the axis")
    return found


def _independent(ops: Iterable[Op], sources: Iterable[Value], passes: Callable[[Op], bool]) -> set[Op]:
    """The ops that `sources` do not reach by way of ops that `passes` accepts."""
    reached, independent = set(sources), set()
    for op in ops:
        if passes(op) and not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
        else:
            independent.add(op)
    return independent


_READS_SUM = "adds along the axis, and each position then reads the total"


def _why_not(op: Op) -> str:
    if op.has_side_effects:
        return "has side effects"
    if is_random(op):
        return "draws random bits"
    if op.name in CUSTOM_RULES and op.params["symbolic_zeros"]:
        return "has a rule with symbolic_zeros=True, which may depend on which of its inputs vary"
    if op.name == "custom_vjp_call":
        return (
            "has a custom_vjp rule, which may mix positions along the axis or be nonlinear in the cotangent"
        )
    if op.name == "custom_jvp_call":
        return "mixes positions along the axis, or has a derivative rule that may"
    is_known = op.name in RULES and op.name != "pallas_call"  # Nothing is known of a kernel's own axes.
    return "mixes positions along the axis" if is_known else "has no axis rule"
