"""Whether a loss is a function of sums over examples, so that microbatches can give it exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from remat.graph import kinds
from remat.graph.axes import Cut, Mixing, Prover, Separation, bodies, is_random
from remat.graph.axes.cuts import Split, port_shapes
from remat.graph.axes.lanes import LANES
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Graph, Op, Value
from remat.pipeline.splitting.editing import makers, reached
from remat.regions.fence import unfenced

_SCATTERS = frozenset(name for name in kinds.INDEXING if name.startswith("scatter"))
_RULED = frozenset({*LANES, *_SCATTERS, "cond", "gather", "iota", "reshape", "scan", "slice"})
_POINTWISE = kinds.ARITHMETIC | kinds.TRANSCENDENTALS | kinds.ALIASES | {"device_put"}
_LINEAR = (kinds.ALIASES | kinds.MOVES | {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum"}) - {
    "bitcast_convert_type",
    "dynamic_slice",
}


@dataclass(frozen=True, eq=False)
class Roles:
    """What each value of a traced loss depends on."""

    examples: tuple[Value, ...]
    on_examples: set[Value]
    on_params: set[Value]
    on_key: set[Value]

    @classmethod
    def of(
        cls, graph: Graph, params: Sequence[Value], examples: Sequence[Value], key: Sequence[Value]
    ) -> Roles:
        return cls(tuple(examples), *(reached(graph.ops, sources) for sources in (examples, params, key)))

    def is_known_early(self, value: Value) -> bool:
        """Whether the value can be computed from the whole batch before any stage runs."""
        return value not in self.on_params and value not in self.on_key


@dataclass(frozen=True, eq=False)
class Proof:
    """The examples stay apart down to `separation.sums`, provided that the `assumed` ops keep them apart."""

    separation: Separation
    assumed: tuple[Op, ...]


def is_scalar(graph: Graph, value: Value) -> bool:
    return math.prod(getattr(graph.avals[value], "shape", (0,))) == 1


def prove(graph: Graph, roles: Roles, outputs: Sequence[Value]) -> Proof | Mixing:
    """Follow the examples to `outputs`. Scalars of the data alone, such as a token count, are given."""
    given = {v for v in roles.on_examples if roles.is_known_early(v) and is_scalar(graph, v)}
    ops = makers(graph.ops, outputs, given)
    on_examples = reached(ops, roles.examples)
    prover = _ForwardProver(replace(graph, ops=tuple(ops), outputs=tuple(outputs)), [])
    found = prover.separate(
        ops,
        [(value, Cut(0)) for value in roles.examples],
        optional={op for op in ops if on_examples.isdisjoint(op.inputs)},
        given=roles.examples,
    )
    if isinstance(found, Mixing):
        return found
    if op := found.narrowing_op():
        return Mixing(op, "picks some positions along the axis")
    return Proof(found, tuple(prover.assumed))


def first_nonlinear(ops: Sequence[Op], sums: Collection[Value]) -> Op | None:
    """The first op at which a function of `sums` stops being a constant plus multiples of them."""
    moving = set(sums)
    for op in ops:
        if ports := [port for port, value in enumerate(op.inputs) if value in moving]:
            is_linear = (
                op.name in _LINEAR
                or (op.name in ("mul", "dot_general") and len(ports) == 1)
                or (op.name in ("div", "gather") and ports == [0])
                or (op.name == "select_n" and 0 not in ports)
            )
            atoms = (*(op.eqn.invars[port] for port in ports), *op.eqn.outvars)
            if not is_linear or not all(is_inexact(atom.aval) for atom in atoms):
                return op
            moving.update(op.outputs)
    return None


def position_reader(ops: Sequence[Op], positions: Collection[Value], separation: Separation) -> Op | None:
    """An op that uses `arange(batch)` for more than pairing rows. Each microbatch would count from 0."""
    counting = set(positions)
    for op in ops:
        if counting.isdisjoint(op.inputs):
            continue
        split = separation.splits.get(op)
        if op.name == "gather" and split and split.inputs[0] and op.inputs[0] not in counting:
            continue
        if any(is_inexact(var.aval) for var in op.eqn.outvars):
            return op
        counting.update(op.outputs)
    return None


class _ForwardProver(Prover):
    """Stages run the user's own ops at the microbatch's shape, so only forward bodies need a proof.

    An op with no rule is taken to keep the examples apart if it keeps their axis, and is noted in `assumed`.
    """

    def __init__(self, graph: Graph, assumed: list[Op]) -> None:
        super().__init__(graph)
        self.assumed = assumed

    def inner(self, key: Hashable, graph: Callable[[], Graph], orders: int = 0) -> Prover:
        if key not in self._inner:
            body = graph()
            ops = tuple(makers(body.ops, body.outputs))
            self._inner[key] = _ForwardProver(replace(body, ops=ops), self.assumed)
        return self._inner[key]

    def split(self, op: Op, port: int, cut: Cut) -> Split | None:
        if op.name in ("checkpoint", *kinds.CUSTOM_RULES):
            return bodies.split_checkpoint(self, op, port, cut)
        if (body := unfenced(op.eqn)) is not None:
            return self._split_fence(op, body, port, cut)
        if op.name == "scan":
            return bodies.split_scan(self, op, port, cut)
        if split := super().split(op, port, cut):
            return split
        if op.name in _SCATTERS:
            return _split_scatter(op, port, cut)
        if op.name in _RULED or port >= len(op.inputs):
            return None
        if (split := _same_axis(op, port, cut)) and not _is_pointwise(op):
            self.assumed.append(op)
        return split

    def _split_fence(self, op: Op, body: object, port: int, cut: Cut) -> Split | None:
        as_call = replace(op, eqn=op.eqn.replace(params={"jaxpr": body}), inputs=op.inputs[1:])
        split = bodies.split_checkpoint(self, as_call, port - 1, cut) if port else None
        return split and replace(split, inputs=(None, *split.inputs))


def _is_pointwise(op: Op) -> bool:
    """Our own primitives only steer derivatives, and random ops draw from each key apart."""
    return op.name in _POINTWISE or op.name.startswith("remat_") or is_random(op)


def _same_axis(op: Op, port: int, cut: Cut) -> Split | None:
    shapes = port_shapes(op)
    length = shapes[port][cut.axis : cut.axis + 1]
    cuts = [cut if shape[cut.axis : cut.axis + 1] == length else None for shape in shapes]
    inputs, outputs = tuple(cuts[: len(op.inputs)]), tuple(cuts[len(op.inputs) :])
    return Split(inputs, outputs, _never_run) if any(outputs) else None


def _split_scatter(op: Op, port: int, cut: Cut) -> Split | None:
    """A scatter splits along an axis that its window fills, or that it is batched over."""
    numbers = op.params["dimension_numbers"]
    operand, _, updates, _ = port_shapes(op)
    unwindowed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip(
        [a for a in range(len(operand)) if a not in unwindowed], numbers.update_window_dims, strict=True
    )
    points = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    batched = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    lanes: list[tuple[int | None, ...]] = [(a, b, points[b], a) for a, b in batched]
    lanes += [
        (a, None, u, a)
        for a, u in windows
        if operand[a] == updates[u] and a not in numbers.scatter_dims_to_operand_dims
    ]
    for lane in lanes:
        if lane[port] == cut.axis:
            cuts = tuple(None if axis is None else replace(cut, axis=int(axis)) for axis in lane)
            return Split(cuts[:3], cuts[3:], _never_run)
    return None


def _never_run(*_: object) -> Sequence[object]:
    raise AssertionError("These splits serve only as proofs.")
