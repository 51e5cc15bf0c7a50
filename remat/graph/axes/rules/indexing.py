"""Rules for the ops that depend on where an entry lies: reshape, slice, pad, tile, iota, gather, scatter
and convolutions in groups.

An axis map cannot describe these, since the rows may become part of an axis, or begin elsewhere. With the
rows along axis 1 of `x`, whose shape is (4, 9, 8):

    x.reshape(36, 8)    Cut(0, outer=4)
    x.reshape(4, 72)    Cut(1, inner=8)
    x[:, 1:]            Cut(1, offset=1)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remat._types import Array, Shape
from remat.compat.traces import zeros_like
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.folding import is_unread, is_zero, known
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.forms import TALLIES
from remat.graph.axes.rules.mapped import split_mapped
from remat.graph.ir import Op, Value
from remat.graph.primitives.axis_maps import SUMMED
from remat.graph.primitives.folds import Indices


def split_reshape(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """The rows survive a reshape if they lie within one axis on both sides."""
    shapes = op.shapes
    if 0 in shapes[0]:  # Sizes say nothing here, so the axis must stay where it is.
        if op.params["dimensions"] or shapes[0][: cut.axis + 1] != shapes[1][: cut.axis + 1]:
            return None
        return Split((cut,), (cut,), lambda tile, xs: op.bind(*xs, new_sizes=cut.tile_shape(shapes[1], tile)))
    order = list(op.params["dimensions"] or range(len(shapes[0])))  # It transposes first.
    shapes[0] = tuple(shapes[0][axis] for axis in order)
    cut = cut if port else replace(cut, axis=order.index(cut.axis))
    known, other = shapes[port], shapes[1 - port]
    before = math.prod(known[: cut.axis]) * cut.outer
    after = math.prod(known[cut.axis + 1 :]) * cut.inner
    for axis in range(len(other)):
        outer, spare_before = divmod(before, math.prod(other[:axis]))
        inner, spare_after = divmod(after, math.prod(other[axis + 1 :]))
        if not spare_before and not spare_after:
            found = Cut(axis, outer, inner, cut.offset)
            source, out = (found, cut) if port else (cut, found)
            break
    else:
        return None
    source = replace(source, axis=int(order[source.axis]))
    return Split((source,), (out,), lambda tile, xs: op.bind(*xs, new_sizes=out.tile_shape(shapes[1], tile)))


def split_slice(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """A slice along the rows only narrows which rows exist, so within a tile it does nothing.

    One with a stride takes the same entry from each run of that many, so a row must be made of whole runs.
    """
    shapes = op.shapes
    starts, limits = list(op.params["start_indices"]), list(op.params["limit_indices"])
    strides, axis = op.params["strides"], cut.axis
    first, stride = 0, 1 if strides is None else int(strides[axis])
    if stride == 1:
        cuts = _narrowed(cut, port > 0, starts[axis], shapes[1][axis], shapes[0][axis])
    else:
        first, is_even = starts[axis], shapes[0][axis] == stride * shapes[1][axis]
        cuts = _thinned(cut, port > 0, stride) if is_even else None
    if not cuts:
        if port or not is_unread(prover.graph, op.outputs[0]):
            return None
        # `jnp.pad` takes the edges of every axis, and repeats them 0 times along those that it leaves.
        return Split((cut,), (None,), lambda tile, xs: [jnp.zeros(shapes[1], xs[0].dtype)])

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        return op.bind(
            *operands,
            start_indices=_with(starts, axis, first),
            limit_indices=_with(limits, axis, operands[0].shape[axis]),
        )

    return Split(cuts[:1], cuts[1:], apply)


def split_pad(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """Besides its axis maps, the transpose of a slice with a stride makes a run of each entry."""
    if split := split_mapped(op, port, cut):
        return split
    before, after, between = map(int, op.params["padding_config"][cut.axis])
    if min(before, after) < 0 or before + after != between or 0 in op.shapes[0]:
        return None
    cuts = _thinned(cut, port == 0, between + 1)
    return cuts and Split((cuts[1], None), cuts[:1], lambda tile, xs: op.bind(*xs))


def split_iota(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    (shape,), dtype = op.shapes, op.params["dtype"]

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        if cut.axis != op.params["dimension"]:
            return op.bind(shape=cut.tile_shape(shape, tile))
        positions, sharding = cut.positions(shape, tile).astype(dtype), op.params.get("sharding")
        return [
            lax.broadcast_in_dim(positions, cut.tile_shape(shape, tile), (cut.axis,), out_sharding=sharding)
        ]

    return Split((), (cut,), apply) if shape[cut.axis] < 2**31 else None


def split_tile(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """Along an axis that is repeated, either each copy has all the rows, or each row has whole copies."""
    if split := split_mapped(op, port, cut):
        return split
    (source, out), reps = op.shapes, op.params["reps"]
    copies, length = reps[cut.axis], source[cut.axis]
    if not copies or not length:
        return None
    if not port or cut.outer % copies == 0:
        own = replace(cut, outer=cut.outer // copies) if port else cut
        return Split((own,), (replace(own, outer=own.outer * copies),), lambda tile, xs: op.bind(*xs))

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        return op.bind(*operands, reps=_with(reps, cut.axis, cut.tile_shape(out, tile)[cut.axis] // length))

    return None if cut.inner % length else Split((None,), (cut,), apply)


def split_convolution(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """Besides its axis maps, a convolution keeps its groups apart, as `vmap` over its kernel needs."""
    if split := split_mapped(op, port, cut):
        return split
    (image, kernel, out), shapes = op.params["dimension_numbers"], op.shapes
    rows = len(cut.rows(shapes[port]))
    for key, grouped in (("feature_group_count", image[1]), ("batch_group_count", image[0])):
        axes = grouped, kernel[0], out[1]
        if cut.axis == axes[port] and cut.outer == 1 and op.params[key] % rows == 0:
            break
    else:
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        return op.bind(*operands, **{key: op.params[key] // rows * tile.size})

    pairs = zip(axes, shapes, strict=True)
    cuts = tuple(replace(cut, axis=int(axis), inner=shape[axis] // rows) for axis, shape in pairs)
    return Split(cuts[:2], cuts[2:], apply)


class _GatherAxis(NamedTuple):
    """An axis of the operand, the indices and the result. Index `column` counts along it from `first`."""

    operand: int | None
    indices: int | None
    out: int
    column: int | None = None
    first: int = 0


def split_gather(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    shapes = op.shapes
    found = next((axes for axes in _gather_axes(prover, op, shapes) if axes[port] == cut.axis), None)
    if found is None:
        return None
    source = out = cut
    if found.operand is not None:
        cuts = _narrowed(cut, port > 0, found.first, shapes[2][found.out], shapes[0][found.operand])
        if cuts is None:
            return None
        source, out = cuts

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        operand, indices = operands
        sizes = op.params["slice_sizes"]
        if found.indices is None:
            assert found.operand is not None
            sizes = _with(sizes, found.operand, operand.shape[found.operand])
        elif found.column is not None:
            indices = _recounted(indices, found.column, found.indices)
        return op.bind(operand, indices, slice_sizes=sizes)

    inputs = (source, found.operand), (out, found.indices)
    return Split(
        tuple(None if axis is None else replace(like, axis=int(axis)) for like, axis in inputs),
        (replace(out, axis=int(found.out)),),
        apply,
    )


def split_scatter(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """Besides its axis maps, `x.at[arange(n), y]` writes update i to row i, as a batching axis would."""
    for axes, column in _pairings(prover, op):
        if axes[port] == cut.axis:
            cuts = tuple(replace(cut, axis=axis) for axis in axes)
            return Split(cuts[:3], cuts[3:], functools.partial(_scatter_rows, op, column, axes[1]))
    return split_mapped(op, port, cut) or _split_tally(prover, op, port, cut)


def _scatter_rows(op: Op, column: int, axis: int, tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
    operand, indices, updates = operands
    return op.bind(operand, _recounted(indices, column, axis), updates)


def _split_tally(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """Updates that are added to zeros, as in `segment_sum` and `bincount`, make a sum over the updates."""
    if op.name not in TALLIES or port not in (1, 2) or not is_zero(prover.graph, op.inputs[0]):
        return None
    numbers, updates = op.params["dimension_numbers"], op.shapes[2]
    points = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    found = next((axes for axes in enumerate(points) if axes[port - 1] == cut.axis), None)
    if found is None or found[0] in numbers.scatter_indices_batching_dims:
        return None
    of_indices, of_updates = (replace(cut, axis=axis) for axis in found)

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        # With zeros of its own, the tile is a tally to a prover that sees nothing else.
        zeros, indices, updates = operands
        return op.bind(zeros_like(jax.typeof(zeros)), indices, of_updates.without_repeats(updates, tile))

    return Split((None, of_indices, of_updates), (SUMMED,), apply)


def _pairings(prover: AxisFollower, op: Op) -> Iterator[tuple[tuple[int, ...], int]]:
    """An axis of each of a scatter's ports, and the index column that counts from 0 along all of them."""
    numbers, (operand, indices, updates, _) = op.params["dimension_numbers"], op.shapes
    targets = numbers.scatter_dims_to_operand_dims
    if len(targets) < 2:  # A lone index holds ids, as in a gather.
        return
    points = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for column, target in enumerate(map(int, targets)):
        if target not in numbers.inserted_window_dims:
            continue
        entries = _column(prover, op.inputs[1], column, indices)
        for axis, point in enumerate(points):
            is_free = axis not in numbers.scatter_indices_batching_dims
            if is_free and indices[axis] == operand[target] and _counts_from(entries, axis) == 0:
                yield (target, axis, point, target), column


def _recounted(indices: Array, column: int, axis: int) -> Array:
    """A tile's index vectors, in which `column` counts from the tile's first row."""
    is_column = lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 1) == column
    return jnp.where(is_column, lax.broadcasted_iota(indices.dtype, indices.shape, axis), indices)


def _gather_axes(prover: AxisFollower, op: Op, shapes: list[Shape]) -> Iterator[_GatherAxis]:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    operand, indices, out = shapes
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(operand)) if axis not in dropped]
    for axis, out_axis in zip(windows, numbers.offset_dims, strict=True):
        if sizes[axis] == operand[axis]:  # Any start but 0 is out of range, for a tile as for the whole.
            yield _GatherAxis(axis, None, out_axis)

    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    columns = {
        column: _column(prover, op.inputs[1], column, indices)
        for column, axis in enumerate(numbers.start_index_map)
        # A lone index is a table lookup, whose plan should not depend on the ids that it is given.
        if axis in numbers.collapsed_slice_dims and len(numbers.start_index_map) > 1
    }
    for axis, out_axis in enumerate(a for a in range(len(out)) if a not in numbers.offset_dims):
        found = _GatherAxis(paired.get(axis), axis, out_axis)
        for column, entries in columns.items():
            # `lp[arange(n), y]` pairs row i with row i, as a batching axis would.
            target, first = numbers.start_index_map[column], _counts_from(entries, axis)
            if found.operand is None and first is not None and 0 <= first <= operand[target] - indices[axis]:
                found = _GatherAxis(target, axis, out_axis, column, first)
        yield found


def _narrowed(cut: Cut, of_result: bool, first: int, count: int, size: int) -> tuple[Cut, Cut] | None:
    """The cuts of an axis of `size` entries and of `count` of them from `first`, given either one."""
    if count == size:
        return cut, cut
    if cut.outer > 1 or any(n % cut.inner for n in (first, count, size)) or count < 2 * cut.inner:
        return None
    shift = int(first) // cut.inner
    if of_result:
        return replace(cut, offset=cut.offset - shift), cut
    return cut, replace(cut, offset=cut.offset + shift)


def _thinned(cut: Cut, of_thin: bool, stride: int) -> tuple[Cut, Cut] | None:
    """The cuts of an axis and of one entry in each `stride` of it, given either one."""
    if of_thin:
        return replace(cut, inner=cut.inner * stride), cut
    return None if cut.inner % stride else (cut, replace(cut, inner=cut.inner // stride))


def _with(sizes: Sequence[int], axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _counts_from(entries: Indices | None, axis: int) -> int | None:
    """`first`, if `entries` is `first + i` at position `i` of `axis`."""
    if entries is None or entries.size == 0:
        return None
    first = int(entries.flat[0])
    counted = first + np.arange(entries.shape[axis])
    return first if (np.moveaxis(entries, axis, -1) == counted).all() else None


def _column(prover: AxisFollower, indices: Value, column: int, shape: Shape) -> Indices | None:
    """One component of an op's index vectors, if it is known before the program runs."""
    op = prover.graph.producers.get(indices)
    if op and op.name == "concatenate" and op.params["dimension"] == len(shape) - 1:
        if len(op.inputs) != shape[-1] or any(part[-1] != 1 for part in op.shapes[:-1]):
            return None
        indices, column = op.inputs[column], 0
    entries = known(prover.graph, indices)
    return None if entries is None else entries[..., column]
