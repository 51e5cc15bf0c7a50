"""Pairing the ops of the whole batch's trace with those of a part's, from the results backwards.

Where the two differ, the function has read the number of rows. A value is *sized* if its shape differs.

    12 rows                 4 rows
    s = sum(x)              s = sum(x)        twins, whose operand is sized
    s / 12                  s / 4             twins, if the part swaps its constant for the whole's
    x * iota(12)            x * iota(4)       unlike, since row 4 would be taken for row 0
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from remat._types import Array, Aval, Params
from remat.compat.jaxprs import inner_jaxprs
from remat.graph.derivatives import active_values
from remat.graph.ir import Graph, Op, Value, flatten, is_inexact
from remat.graph.microbatches import refusals
from remat.graph.microbatches.insides import Inside, carried_ports, insides_of, rule_of
from remat.graph.microbatches.layouts import Arrangement
from remat.graph.microbatches.refusals import Cause, Refusal
from remat.graph.primitives import Kind
from remat.graph.toolkit import reached
from remat.trees.marks import is_key

_SETTINGS = ("y", "k", "reverse", "new_dtype", "exponent_bits", "mantissa_bits", "fft_type", "fill_value")
_SETTINGS_BY_AXIS = (
    *("axes", "axis", "dimension", "dimensions", "start_indices", "strides", "padding", "padding_config"),
    *("window_dimensions", "window_strides", "lhs_dilation", "rhs_dilation", "perm"),
)


def site_of(op: Op) -> Hashable:
    """What is the same for an op each time that its jaxpr is flattened."""
    return id(op.eqn), *map(id, op.callers)


class TwinOps(NamedTuple):
    """An op of the whole trace, at any depth, with the graph that it is in, and the part's op."""

    graph: Graph
    op: Op
    twin: Op

    @property
    def sized(self) -> list[bool]:
        """For each port."""
        shapes = zip(self.op.shapes, self.twin.shapes, strict=True)
        return [math.prod(ours) != math.prod(theirs) for ours, theirs in shapes]

    def axis(self, port: int) -> int | None:
        """The axis of a port whose length differs."""
        ours, theirs = self.op.shapes[port], self.twin.shapes[port]
        lengths = enumerate(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else ()
        return next((axis for axis, (a, b) in lengths if a != b), None)


@dataclass(eq=False)
class Twins:
    """What `match` found. Values and ops are those of the whole trace, unless they are a mapping's values.

    Attributes:
        pairs: For each op, its own pair and then those inside it.
        laid: How a value and its twin are laid out, if either is.
        layouts: For each op, how its operands and those inside it are laid out. None has the outputs'.
        swaps: The constants that have another value in the part, such as the divisor of a mean.
        draws: The ops that draw random numbers for all rows from one key, or have one inside that does.
        rules: The derivative rules, by the site of their op.
        unlike: The ops for which the part's trace cannot stand in.
    """

    values: dict[Value, Value] = field(default_factory=dict)
    pairs: dict[Op, list[TwinOps]] = field(default_factory=dict)
    laid: dict[Value, Arrangement] = field(default_factory=dict)
    layouts: dict[Op | None, list[Arrangement]] = field(default_factory=lambda: defaultdict(list))
    swaps: dict[Value, Op | None] = field(default_factory=dict)
    draws: set[Op] = field(default_factory=set)
    rules: dict[Hashable, Inside] = field(default_factory=dict)
    unlike: dict[Op | None, tuple[Cause, Op | None]] = field(default_factory=dict)

    def refusal(self, op: Op) -> Refusal | None:
        return Refusal(op, *self.unlike[op]) if op in self.unlike else None


def match(whole: Graph, part: Graph, keys: Collection[Value], active: Collection[Value]) -> Twins:
    """`keys` differ from part to part, and `active` values are differentiated."""
    return _Matcher(whole, part, keys, active).run()


class _Matcher:
    def __init__(self, whole: Graph, part: Graph, keys: Collection[Value], active: Collection[Value]) -> None:
        self.whole, self.part, self.keyed, self.active = whole, part, reached(whole.ops, keys), active
        self.ours, self.theirs = whole.producers, part.producers
        self.inputs = dict(zip(whole.inputs, part.inputs, strict=True))
        self.found = Twins(dict(self.inputs))
        self.meant: dict[Value, Array] = {}  # What each of the part's constants stands for.

    def run(self) -> Twins:
        found = self.found
        ends = list(zip(self.whole.outputs, self.part.outputs, strict=True))
        found.values.update(ends)
        queue: list[tuple[Value, Value, Op | None, int]] = [(ours, theirs, None, 0) for ours, theirs in ends]
        while queue:
            top, their_top, reader, port = queue.pop()
            found.values.setdefault(top, their_top)
            if _is_empty(self.whole.avals[top]) and _is_empty(self.part.avals[their_top]):
                continue  # Such as the first and last rows, which `jnp.pad` repeats 0 times.
            (laid, ours), (other, theirs) = _layout_of(top, self.ours), _layout_of(their_top, self.theirs)
            op, twin = self.ours.get(ours), self.theirs.get(theirs)
            factors = self._regrouped(op, twin) if op and twin else []
            if (laid or other) and not factors:  # Each order of products leaves its own order of axes.
                layout = Arrangement(laid, other, (site_of(reader), port) if reader else None)
                found.layouts[reader].append(layout)
                found.laid.setdefault(top, layout)
            reader = laid[-1] if laid else reader
            if op is None or twin is None:
                self._leaves(ours, theirs, reader)
            elif op in found.pairs:
                if found.pairs[op][0].twin is not twin:
                    self._fail(reader or op, refusals.OTHER_CODE)
            elif factors:
                queue += [(a, b, op, 0) for a, b in factors]
            elif not _are_alike(op, twin) or op.outputs.index(ours) != twin.outputs.index(theirs):
                self._fail(op, refusals.OTHER_CODE)
            else:
                found.values.update(zip(op.outputs, twin.outputs, strict=True))
                queue += self._ops(TwinOps(self.whole, op, twin))
        return found

    def _regrouped(self, op: Op, twin: Op) -> list[tuple[Value, Value]]:
        """The factors of an `einsum`, if their sizes made it multiply them in another order. Else nothing."""
        if {op.name, twin.name} != {"dot_general"}:
            return []
        ours, theirs = _factors(op, self.ours), _factors(twin, self.theirs)
        if not 2 < len(ours) == len(theirs):
            return []
        # Both traces number their values in the order that the same code made them.
        a, b = (sorted(factors, key=lambda factor: factor[0]) for factors in (ours, theirs))
        is_same = [path for _, path in a] == [path for _, path in b]
        return [] if is_same else [(x, y) for (x, _), (y, _) in zip(a, b, strict=True)]

    def _fail(self, op: Op | None, cause: Cause, culprit: Op | None = None) -> None:
        self.found.unlike.setdefault(op, (cause, culprit))

    def _leaves(self, ours: Value, theirs: Value, reader: Op | None) -> None:
        if ours not in self.whole.constants or theirs not in self.part.constants:
            if self.inputs.get(ours) != theirs:
                self._fail(self.ours.get(ours, reader), refusals.OTHER_CODE)
            return
        constant, a, b = self.whole.constants[ours], self.whole.avals[ours], self.part.avals[theirs]
        if not _are_equal(self.meant.setdefault(theirs, constant), constant):
            self._fail(reader, refusals.POSITION)  # One swap cannot serve both of its readers.
        elif not _are_equal(constant, self.part.constants[theirs]):
            if (a.shape, a.dtype) == (b.shape, b.dtype) and self.found.values.setdefault(
                ours, theirs
            ) == theirs:
                self.found.swaps[ours] = reader
            else:
                self._fail(reader, refusals.POSITION)

    def _ops(self, pair: TwinOps) -> Iterator[tuple[Value, Value, Op, int]]:
        """Record the pair, and give the pairs of values that it calls for."""
        _, op, twin = pair
        self.found.pairs[op] = [pair]
        if op.name == "iota" and pair.axis(0) == op.params["dimension"]:
            self._fail(op, refusals.POSITION)
        # A sampler such as gamma's takes one key, and then parameters that may have the rows.
        seeds = 1 if op.is_a(Kind.SAMPLER) else len(op.inputs)
        if op.is_a(Kind.RANDOM) and any(pair.sized) and not any(pair.sized[:seeds]):
            self.found.draws.add(op)
            if self.keyed.isdisjoint(op.inputs):
                self._fail(op, refusals.SAME_DRAWS)
        self._insides(op, twin)
        if op.is_a(Kind.SCATTER | Kind.REDUCTION):
            self._combiners(op, twin)
        for port, (ours, theirs) in enumerate(zip(op.inputs, twin.inputs, strict=True)):
            columns = self._other_columns(pair) if port == 1 else None
            yield from ((a, b, op, port) for a, b in ([(ours, theirs)] if columns is None else columns))

    def _other_columns(self, pair: TwinOps) -> list[tuple[Value, Value]] | None:
        """In `y[arange(n), labels]`, the indices but `arange(n)`, which only pairs each row with itself."""
        _, op, twin = pair
        if not op.is_a(Kind.GATHER | Kind.SCATTER):
            return None
        numbers = op.params["dimension_numbers"]
        axes = numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims
        ours, theirs = self.ours.get(op.inputs[1]), self.theirs.get(twin.inputs[1])
        if pair.axis(0) not in axes or not ours or not theirs or {ours.name, theirs.name} != {"concatenate"}:
            return None
        if not len(ours.inputs) == len(theirs.inputs) == len(axes):
            return None
        columns = zip(axes, ours.inputs, theirs.inputs, strict=True)
        return [(a, b) for axis, a, b in columns if axis != pair.axis(0)]

    def _combiners(self, op: Op, twin: Op) -> None:
        """The function of a `lax.reduce` or an `.at[].apply` may close over the number of rows."""
        for ours, theirs in zip(inner_jaxprs(op.eqn), inner_jaxprs(twin.eqn), strict=False):
            if ours is not theirs:
                inner = match(flatten(ours), flatten(theirs), (), ())
                if inner.unlike or inner.swaps:
                    self._fail(op, refusals.POSITION)

    def _insides(self, op: Op, twin: Op) -> None:
        moving = [port for port, value in enumerate(op.inputs) if value in self.active]
        moving = moving if any(value in self.active for value in op.outputs) else []
        ours, theirs = insides_of(op), insides_of(twin)
        if op.is_a(Kind.CUSTOM_RULE) and moving:
            try:
                rules = rule_of(op, moving), rule_of(twin, moving)
            except Exception:  # A user's rule may raise anything.
                self._fail(op, refusals.UNTRACED_RULE)
            else:
                self.found.rules[site_of(op)] = rules[0]
                ours, theirs = [*ours, rules[0]], [*theirs, rules[1]]
            moving = []  # The rule takes the place of the derivatives of what it calls.
        for body, other in zip(ours, theirs, strict=True):
            self._inside(op, body, other, [*moving, *carried_ports(op)] if moving else [])

    def _inside(self, op: Op, body: Inside, other: Inside, moving: Sequence[int]) -> None:
        graph, ports = body.graph, op.ports
        if (len(graph.inputs), len(graph.outputs)) != (len(other.graph.inputs), len(other.graph.outputs)):
            self._fail(op, refusals.OTHER_CODE)
            return
        keys = [value for port, value in body.starts if port < len(op.inputs) and ports[port] in self.keyed]
        varied = [value for port, value in body.starts if port in moving and is_inexact(graph.avals[value])]
        inner = match(graph, other.graph, keys, active_values(graph, varied, graph.outputs))
        self.found.pairs[op] += [pair for pairs in inner.pairs.values() for pair in pairs]
        self.found.layouts[op] += [each for own in inner.layouts.values() for each in own]
        self.found.rules |= inner.rules
        if inner.draws:
            self.found.draws.add(op)
        for blamed, (cause, culprit) in inner.unlike.items():
            self._fail(op, cause, culprit or blamed)
        for reader in inner.swaps.values():
            self._fail(op, refusals.SIZE_INSIDE, reader)


def _layout_of(value: Value, producers: Mapping[Value, Op]) -> tuple[list[Op], Value]:
    """The layout ops that make `value`, last first, and what they start from."""
    ops = []
    while (op := producers.get(value)) and op.is_a(Kind.LAYOUT):
        ops.append(op)
        value = op.inputs[0]
    return ops, value


def _factors(product: Op, producers: Mapping[Value, Op]) -> list[tuple[Value, tuple[int, ...]]]:
    """What the products on one line multiply, each with the ports that lead to it."""
    found = []
    for port, value in enumerate(product.inputs):
        _, value = _layout_of(value, producers)
        op = producers.get(value)
        is_inner = op and op.name == "dot_general" and op.source == product.source
        inner = _factors(op, producers) if op and is_inner else [(value, ())]
        found += [(factor, (port, *path)) for factor, path in inner]
    return found


def _are_alike(op: Op, twin: Op) -> bool:
    if (op.name, len(op.inputs), len(op.outputs)) != (twin.name, len(twin.inputs), len(twin.outputs)):
        return False
    if op.name == "scan" and carried_ports(op) and op.params["length"] != twin.params["length"]:
        return False
    same_ranks = [*map(len, op.shapes)] == [*map(len, twin.shapes)]
    keys = (*_SETTINGS, *(_SETTINGS_BY_AXIS if same_ranks else ()))
    ours, theirs = _params(op, twin), _params(twin, op)
    same_branches = len(ours.get("branches", ())) == len(theirs.get("branches", ()))
    return same_branches and all(_is_same(ours[key], theirs[key]) for key in keys if key in ours)


def _params(op: Op, other: Op) -> Params:
    """In `z[len(z) // 2 :]`, the start is the same in proportion to the result's length."""
    ours, theirs = op.shapes, other.shapes
    if op.name != "slice" or len(ours[0]) != len(theirs[0]):
        return op.params
    axes = zip(op.params["start_indices"], ours[1], theirs[1], strict=True)
    return {**op.params, "start_indices": [start if m == n else start * n for start, m, n in axes]}


def _is_empty(aval: Aval) -> bool:
    return 0 in getattr(aval, "shape", ())


def _is_same(ours: object, theirs: object) -> bool:
    return bool(ours == theirs or (ours != ours and theirs != theirs))  # A gather fills in NaN.


def _are_equal(ours: Array, theirs: Array) -> bool:
    """Whether two constants are the same, but for how often they repeat along the axes of other lengths."""
    if ours is theirs:
        return True
    if any(isinstance(constant, jax.core.Tracer | jax.Ref) for constant in (ours, theirs)):
        return False
    a, b = _entries(ours), _entries(theirs)
    if a.shape == b.shape:
        return a.tobytes() == b.tobytes()
    if not a.size or not b.size:
        return False
    lengths = zip(a.shape, b.shape, strict=False)
    first = a[tuple(slice(None if m == n else 1) for m, n in lengths)] if a.ndim == b.ndim else a.flat[0]
    return bool((a == first).all() and (b == first).all())


def _entries(constant: Array) -> NDArray[np.generic]:
    if is_key(constant):
        with jax.ensure_compile_time_eval():
            return np.asarray(jax.random.key_data(constant))
    return np.asarray(constant)
