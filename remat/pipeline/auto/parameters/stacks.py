"""Stacked parameters, which hold one layer per row, taken apart so that stages can own some rows each.

The graph gets an input for each part. An op that keeps the rows apart runs on each part, a scan becomes one
scan per part, and any other op gets the parts concatenated:

    before    y = scan(layer, x, cast(w));                          sum(w * w)
    after     y = scan(layer, scan(layer, x, cast(w0)), cast(w1));  sum(w0 * w0) + sum(w1 * w1)
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import lax

from remat._types import FlatFunction
from remat.compat.bodies import scan_arity
from remat.graph.axes import Cut, Prover, Split, Tile
from remat.graph.ir import Graph, Op, Value
from remat.graph.primitives import Derivative
from remat.graph.primitives.axis_maps import SUMMED
from remat.graph.toolkit import Builder, bodies_of, reached

# A longer stack is more likely one of time steps than one of layers.
MOST_LAYERS = 512


@dataclass(frozen=True)
class Slicing:
    """A leaf in parts: part `i` has rows `edges[i]` to `edges[i + 1]` along `axis`."""

    axis: int
    edges: tuple[int, ...]

    def spans(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.edges))


@dataclass(frozen=True)
class _Parted:
    """A value that exists only as parts. `cut` says where the leaf's rows lie in it."""

    cut: Cut
    edges: tuple[int, ...]
    parts: tuple[Value, ...]


def scanned_operands(op: Op) -> list[Value]:
    """The `xs` of a scan. Other ops have none."""
    return [value for body in bodies_of(op) for port, value in enumerate(op.inputs) if port in body.stacked]


def find_stacks(graph: Graph, params: Sequence[Value], data: Collection[Value]) -> dict[int, Slicing]:
    """The parameters that are scanned over or read row by row, by position, with each row a part."""
    prover, varying = Prover(graph), reached(graph.ops, data)
    rows_read: dict[tuple[Value, int], set[int]] = defaultdict(set)

    def trace_back(value: Value, axis: int, rows: Collection[int]) -> None:
        if value in varying or rows_read[value, axis].issuperset(rows):
            return
        rows_read[value, axis].update(rows)
        if (op := graph.producers.get(value)) and op.traits.axes and len(op.outputs) == 1:
            split = prover.split(op, len(op.inputs), Cut(axis))
            for operand, cut in zip(op.inputs, split.inputs if split else (), strict=False):
                if cut:
                    trace_back(operand, cut.axis, rows)

    for op in reversed(graph.ops):  # so that a slice is met after the scan that reads it
        for value in scanned_operands(op):
            trace_back(value, 0, range(min(2, op.params["length"])))
        if op.name == "unstack":
            trace_back(op.inputs[0], op.params["axis"], range(len(op.outputs)))
        elif (taken := _rows_taken(op)) and (len(taken[1]) == 1 or rows_read[op.outputs[0], taken[0]]):
            trace_back(op.inputs[0], *taken)
    return {
        position: Slicing(axis, tuple(range(length + 1)))
        for position, value in enumerate(params)
        for axis, length in reversed(list(enumerate(graph.avals[value].shape)))
        if len(rows_read[value, axis]) > 1 and length <= MOST_LAYERS
    }


def _rows_taken(op: Op) -> tuple[int, range] | None:
    """The axis and the rows of a slice that narrows only that axis."""
    if op.name != "slice" or set(op.params["strides"] or ()) - {1}:
        return None
    ranges = map(range, op.params["start_indices"], op.params["limit_indices"])
    shape = op.shapes[0]
    narrowed = [(axis, rows) for axis, rows in enumerate(ranges) if len(rows) != shape[axis]]
    return narrowed[0] if len(narrowed) == 1 and narrowed[0][1] else None


def unstacked(
    graph: Graph,
    slicings: Mapping[int, Slicing],
    data: Collection[Value],
    active: Collection[Value],
    carried: Sequence[int] = (),
) -> Graph:
    """`graph` with an input for each part of the inputs in `slicings`. `active` values are differentiated.

    Its last outputs are the new values of the `carried` inputs, and come in the same parts as those.
    """
    return _Unstacker(graph, data, active).rewrite(slicings, carried=carried)


def in_parts(graph: Graph) -> Graph:
    """`graph`, with each concatenation of its inputs left as a stack for as long as its readers allow."""
    return _Unstacker(graph, (), ()).rewrite({}, joins=graph.inputs)


def _by_stages(op: Op) -> FlatFunction:
    """A reduction of each part, and then of their results."""
    return lambda *parts: op.bind(jnp.stack([op.bind(part)[0] for part in parts]), axes=(0,))


class _Unstacker:
    def __init__(self, graph: Graph, data: Collection[Value], active: Collection[Value]) -> None:
        self.active = active
        self.graph, self.prover, self.varying = graph, Prover(graph), reached(graph.ops, data)
        self.builder = Builder()
        self.names = self.builder.adopt(graph)
        self.stacks: dict[Value, _Parted] = {}
        self.ys: dict[Value, _Parted] = {}  # Those of the scans that were cut. They exist whole too.

    def rewrite(
        self, slicings: Mapping[int, Slicing], joins: Collection[Value] = (), carried: Sequence[int] = ()
    ) -> Graph:
        inputs = [
            part for i, value in enumerate(self.graph.inputs) for part in self._input(value, slicings.get(i))
        ]
        for op in self.graph.ops:
            if op.name == "concatenate" and all(value in joins for value in op.inputs):
                self._stack(op)
            elif self.stacks.keys().isdisjoint(op.inputs) or not self._by_parts(op):
                results = self.builder.append(op, [self._whole(value, op) for value in op.inputs])
                self.names.update(zip(op.outputs, results, strict=True))
        cuts = [*[None] * (len(self.graph.outputs) - len(carried)), *map(slicings.get, carried)]
        outputs = itertools.chain(*map(self._output, self.graph.outputs, cuts))
        return self.builder.finish(inputs, list(outputs))

    def _output(self, value: Value, slicing: Slicing | None) -> list[Value]:
        if slicing is None:
            return [self._whole(value, None)]
        return [self._rows(value, Cut(slicing.axis), *span, None) for span in slicing.spans()]

    def _input(self, value: Value, slicing: Slicing | None) -> tuple[Value, ...]:
        aval = self.graph.avals[value]
        if slicing is None:
            self.names[value] = self.builder.fresh(aval)
            return (self.names[value],)
        cut = Cut(slicing.axis)
        shapes = (cut.tile_shape(aval.shape, Tile(start, stop - start)) for start, stop in slicing.spans())
        parts = tuple(self.builder.fresh(aval.update(shape=shape)) for shape in shapes)
        self.stacks[value] = _Parted(cut, slicing.edges, parts)
        return parts

    def _stack(self, op: Op) -> None:
        axis = op.params["dimension"]
        edges = itertools.accumulate((self.graph.avals[value].shape[axis] for value in op.inputs), initial=0)
        self.stacks[op.outputs[0]] = _Parted(Cut(axis), (*edges,), tuple(self.names[v] for v in op.inputs))

    def _by_parts(self, op: Op) -> bool:
        """Apply `op` without joining its stacks, if there is a way."""
        port, stack = next((port, self.stacks[v]) for port, v in enumerate(op.inputs) if v in self.stacks)
        if op.name == "scan":
            return self._scan(op)
        if (taken := _rows_taken(op)) and Cut(taken[0]) == stack.cut:
            self._narrow(op, stack, taken[1])
        elif op.name == "unstack" and Cut(op.params["axis"]) == stack.cut:
            squeeze = functools.partial(lax.squeeze, dimensions=[stack.cut.axis])
            for row, value in enumerate(op.outputs):
                part = self._rows(op.inputs[0], stack.cut, row, row + 1, op)
                (self.names[value],) = self.builder.call(squeeze, part, beside=op)
        elif op.traits.merge and stack.cut.axis in op.params["axes"] and op.inputs[0] not in self.varying:
            if op.traits.derivative is Derivative.COMPARES_RESULT and op.outputs[0] in self.active:
                return False  # Equal maxima share the gradient evenly, whichever parts they are in.
            (self.names[op.outputs[0]],) = self.builder.call(_by_stages(op), *stack.parts, beside=op)
        elif (op.traits.axes or op.name == "reshape") and self.varying.isdisjoint(op.inputs):
            split = self.prover.split(op, port, stack.cut)
            if split is None or not all(
                c is SUMMED or (isinstance(c, Cut) and c.outer == 1) for c in split.outputs
            ):
                return False
            self._map(op, split, stack.edges)
        else:
            return False
        return True

    def _narrow(self, op: Op, stack: _Parted, rows: range) -> None:
        edges = sorted({rows.start, rows.stop, *(edge for edge in stack.edges if edge in rows)})
        parts = tuple(self._rows(op.inputs[0], stack.cut, *span, op) for span in itertools.pairwise(edges))
        if len(parts) == 1:
            self.names[op.outputs[0]] = parts[0]
        else:
            self.stacks[op.outputs[0]] = _Parted(stack.cut, tuple(edge - rows.start for edge in edges), parts)

    def _map(self, op: Op, split: Split, edges: tuple[int, ...]) -> None:
        def part(start: int, stop: int) -> list[Value]:
            pairs = zip(op.inputs, split.inputs, strict=True)
            args = [self._rows(v, cut, start, stop, op) if cut else self._whole(v, op) for v, cut in pairs]
            return self.builder.call(lambda *xs: split.apply(Tile(start, stop - start), xs), *args, beside=op)

        columns = zip(*itertools.starmap(part, itertools.pairwise(edges)), strict=True)
        for value, cut, parts in zip(op.outputs, split.outputs, columns, strict=True):
            if isinstance(cut, Cut):
                self.stacks[value] = _Parted(cut, edges, parts)
            else:
                (self.names[value],) = self.builder.call(lambda *xs: sum(xs[1:], xs[0]), *parts, beside=op)

    def _scan(self, op: Op) -> bool:
        consts, carries = scan_arity(op.eqn)
        scanned = op.inputs[consts + carries :]
        stacks = [self.stacks[v] for v in scanned if v in self.stacks and self.stacks[v].cut == Cut(0)]
        if not stacks:
            return False
        spans = list(itertools.pairwise(sorted({edge for stack in stacks for edge in stack.edges})))
        fixed = [self._whole(value, op) for value in op.inputs[:consts]]
        carry = [self._whole(value, op) for value in op.inputs[consts : consts + carries]]
        ys: dict[int, list[Value]] = {}
        for start, stop in reversed(spans) if op.params["reverse"] else spans:
            xs = [self._rows(value, Cut(0), start, stop, op) for value in scanned]
            shorter = functools.partial(replace(op, callers=()).bind, length=stop - start)
            results = self.builder.call(shorter, *fixed, *carry, *xs, beside=op)
            carry, ys[start] = results[:carries], results[carries:]
        columns = list(zip(*(ys[start] for start, _ in spans), strict=True))
        edges = (0, *(stop for _, stop in spans))
        self.ys |= {v: _Parted(Cut(0), edges, c) for v, c in zip(op.outputs[carries:], columns, strict=True)}
        self.names.update(zip(op.outputs, [*carry, *(self._joined(c, 0, op) for c in columns)], strict=True))
        return True

    def _rows(self, value: Value, cut: Cut, start: int, stop: int, op: Op | None) -> Value:
        """Rows `start` to `stop` of any value, made from only the parts that hold them."""
        stack = self.stacks.get(value) or self.ys.get(value)
        if stack is None or stack.cut != cut:
            rows = cut.rows(self.graph.avals[value].shape)
            stack = _Parted(cut, (0, len(rows)), (self._whole(value, op),))
        found = []
        for (low, high), part in zip(itertools.pairwise(stack.edges), stack.parts, strict=True):
            if start <= low and high <= stop:
                found.append(part)
            elif low < stop and start < high:
                first, last = (max(start, low) - low) * cut.inner, (min(stop, high) - low) * cut.inner
                take = functools.partial(lax.slice_in_dim, start_index=first, limit_index=last, axis=cut.axis)
                found += self.builder.call(take, part, beside=op)
        return self._joined(found, cut.axis, op)

    def _whole(self, value: Value, op: Op | None) -> Value:
        if value not in self.names:
            self.names[value] = self._joined(self.stacks[value].parts, self.stacks[value].cut.axis, op)
        return self.names[value]

    def _joined(self, parts: Sequence[Value], axis: int, op: Op | None) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.builder.call(lambda *arrays: lax.concatenate(arrays, axis), *parts, beside=op)[0]
