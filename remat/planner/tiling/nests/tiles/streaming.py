"""`softmax(x) @ v` in one pass along the softmax's axis, by rescaling (Milakov and Gimelshein, 2018).

Each tile takes its own maximum off `x`. To add two tiles' sums, both are brought to the larger maximum.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remat._types import Array, Aval, PyTree, Shape
from remat.graph.axes import Cut, Split, Tile
from remat.graph.ir import Graph, Op, Value
from remat.graph.primitives.axis_maps import SUMMED
from remat.planner.tiling.loop import wide_type
from remat.planner.tiling.nests.tiles.steps import Fold, Step


@dataclass(frozen=True)
class Rescaled(Fold):
    """A state is the maximum and the sum of each row, which have this `shape`, and the product."""

    shape: Shape

    def start(self, aval: Aval) -> PyTree:
        product = super().start(aval)
        zeros = product.sum([axis for axis, length in enumerate(self.shape) if length == 1], keepdims=True)
        return zeros - jnp.inf, zeros, product

    def add(self, state: PyTree, part: PyTree) -> PyTree:
        top = jnp.maximum(state[0], part[0])
        old, new = (jnp.exp(each[0] - _shift(top)) for each in (state, part))
        return top, old * state[1] + new * part[1], old * state[2] + new * part[2]

    def merge(self, states: PyTree) -> PyTree:
        scales = jnp.exp(states[0] - _shift(top := states[0].max(0)))
        return top, (scales * states[1]).sum(0), (scales * states[2]).sum(0)

    def finish(self, state: PyTree, aval: Aval) -> Array:
        return super().finish(state[2] / state[1], aval)


def streamed_step(graph: Graph, step: Step) -> Step | None:
    """For a matmul that sums over tiles of a softmax, one that reads the softmax's operand instead."""
    op = step.op
    if op.name != "dot_general" or step.split.outputs != (SUMMED,):
        return None
    if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in op.avals):
        return None
    for side, (cut, axes) in enumerate(
        zip(step.split.inputs, op.params["dimension_numbers"][0], strict=True)
    ):
        if cut and len(axes) == 1 and (x := _softmax_operand(graph, op.inputs[side], cut.axis)) is not None:
            reading = replace(op, inputs=(x, op.inputs[1]) if side == 0 else (op.inputs[0], x))
            apply = functools.partial(_on_tile, op, side, step.split)
            return Step(reading, replace(step.split, apply=apply), Rescaled(_row_shape(op, side)))
    return None


def _on_tile(op: Op, side: int, split: Split, tile: Tile, operands: Sequence[Array]) -> list[PyTree]:
    x, other, cut, other_cut = operands[side], operands[1 - side], split.inputs[side], split.inputs[1 - side]
    assert isinstance(cut, Cut)
    assert isinstance(other_cut, Cut)
    wide = wide_type(op.avals[-1].dtype)
    with op.context():
        top = lax.stop_gradient(x).max(cut.axis, keepdims=True)
        weights = cut.without_repeats(jnp.exp(x - _shift(top)), tile)
        total = weights.sum(cut.axis, keepdims=True, dtype=wide_type(x.dtype))
        top, total = (_placed(op, side, each.astype(wide)) for each in (top, total))
        pair = weights.astype(op.avals[side].dtype), other_cut.without_repeats(other, tile)
    return [(top, total, *op.bind(*pair[:: 1 - 2 * side], preferred_element_type=wide))]


def _shift(top: Array) -> Array:
    """A row that has only -inf so far must give zeros, and no NaN."""
    return jnp.where(top == -jnp.inf, 0, top)


def _row_shape(op: Op, side: int) -> Shape:
    """The matmul's result, with length 1 along the axes that come from the other operand."""
    shape, batch = op.shapes[-1], len(op.params["dimension_numbers"][1][0])
    own = range(batch, len(op.shapes[0]) - 1) if side == 0 else range(len(op.shapes[0]) - 1, len(shape))
    return tuple(length if axis < batch or axis in own else 1 for axis, length in enumerate(shape))


def _placed(op: Op, side: int, rows: Array) -> Array:
    """A statistic of one operand's rows, with its axes where the matmul's result has them."""
    batch = op.params["dimension_numbers"][1][side]
    order = *batch, *(axis for axis in range(rows.ndim) if axis not in batch)
    return rows.transpose(order).reshape(_row_shape(op, side))


def _softmax_operand(graph: Graph, value: Value, axis: int) -> Value | None:
    """`x`, if `value` is `e / e.sum(axis)` for `e = exp(x - x.max(axis))`, perhaps cast to another float."""

    def maker(value: Value, name: str, *skipped: str) -> Op | None:
        op = graph.producers.get(value)
        while op and op.name in skipped and _keeps_value(graph, op):
            op = graph.producers.get(max(op.inputs, key=lambda each: each not in graph.constants))
        return op if op and op.name == name else None

    def is_statistic(value: Value, name: str, of: Value, *skipped: str) -> bool:
        """Whether it is that reduction of `of`, with the axis put back."""
        shape, casts = list(graph.avals[of].shape), ("convert_element_type", *skipped)
        shape[axis] = 1
        kept = maker(value, "broadcast_in_dim", *casts)
        others = tuple(each for each in range(len(shape)) if each != axis)
        if not kept or (kept.shapes[-1], kept.params["broadcast_dimensions"]) != (tuple(shape), others):
            return False
        op = maker(kept.inputs[0], name, *casts)
        if not op or tuple(op.params["axes"]) != (axis,):
            return False
        # A sum of narrow floats is taken of a wider copy.
        copy = graph.producers.get(op.inputs[0])
        is_copy = copy and copy.name in casts and copy.inputs == (of,) and _keeps_value(graph, copy)
        return op.inputs[0] == of or bool(is_copy)

    if not (ratio := maker(value, "div", "convert_element_type")):
        return None
    if not (exp := maker(ratio.inputs[0], "exp")) or not (difference := maker(exp.inputs[0], "sub")):
        return None
    x, shift = difference.inputs
    is_softmax = (
        graph.avals[x].shape == graph.avals[value].shape
        and is_statistic(ratio.inputs[1], "reduce_sum", ratio.inputs[0])
        and is_statistic(shift, "reduce_max", x, "max", "stop_gradient")
    )
    return x if is_softmax else None


def _keeps_value(graph: Graph, op: Op) -> bool:
    """A cast between floats does, up to rounding, and so does a maximum with -inf."""
    if op.name == "max":
        constants = [graph.constants[value] for value in op.inputs if value in graph.constants]
        return any(
            not isinstance(x, jax.core.Tracer) and np.ndim(x) == 0 and np.asarray(x) == -np.inf
            for x in constants
        )
    return all(jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize > 1 for aval in op.avals)
