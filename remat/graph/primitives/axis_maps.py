"""Axis rules: the axes along which an op treats its entries independently and alike.

An axis map follows one such axis through an op. It has the axis's position in each operand and then in each
result, or None where a value lacks it. For `y = x @ w`:

    (0, None, 0)      the rows of y come from the rows of x alone
    (None, 1, 1)      its columns come from the columns of w alone
    (1, 0, SUMMED)    it is a sum over the axis that x and w share

Tiling, the microbatch proof and the estimate of shardings all read these rules.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from jax import lax

from remat._types import Params, Shape
from remat.compat.kernels import CUDNN_BIAS, CUDNN_PAGE_TABLES, axis_picked


class Summed(enum.Enum):
    """Marks a result that is the sum of what the positions along an axis give."""

    SUMMED = enum.auto()


SUMMED = Summed.SUMMED

AxisMap: TypeAlias = tuple[int | Summed | None, ...]
# From an op's parameters, and the shapes of its operands and results.
AxisRule: TypeAlias = Callable[[Params, list[Shape]], Iterable[AxisMap]]


def none(params: Params, shapes: list[Shape]) -> list[AxisMap]:
    """For an op that is known to depend on positions, as one that assigns rows to groups by their sizes."""
    return []


def elementwise(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    out = shapes[-1]
    if all(len(shape) in (0, len(out)) for shape in shapes):
        for axis, size in enumerate(out):
            yield tuple(axis if shape and shape[axis] == size else None for shape in shapes)


def untouched(touched: Callable[[Params, list[Shape]], Iterable[int]]) -> AxisRule:
    """For an op whose values are scalars or of one rank, and which works on the `touched` axes alone."""

    def rule(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
        rank = len(shapes[0])
        if rank and all(len(shape) in (0, rank) for shape in shapes):
            for axis in sorted(set(range(rank)) - {a % rank for a in touched(params, shapes)}):
                if all(shape[axis] == shapes[0][axis] for shape in shapes if shape):
                    yield tuple(axis if shape else None for shape in shapes)

    return rule


def along(key: str) -> AxisRule:
    return untouched(lambda params, shapes: [params.get(key, -1)])


def padded(params: Params, shapes: list[Shape]) -> list[int]:
    return [axis for axis, config in enumerate(params["padding_config"]) if any(config)]


def pooled(params: Params, shapes: list[Shape]) -> list[int]:
    keys = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    return [
        axis
        for axis, padding in enumerate(params["padding"])
        if any(padding) or any(params[key][axis] != 1 for key in keys if key in params)
    ]


def dropping(key: str, dropped: Summed | None = None) -> AxisRule:
    """For an op that removes the axes in `params[key]` from its one input."""

    def rule(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
        gone = params[key] if isinstance(params[key], tuple) else (params[key],)
        for out, axis in enumerate(a for a in range(len(shapes[0])) if a not in gone):
            yield axis, *[out] * (len(shapes) - 1)
        if dropped:
            yield from ((axis, dropped) for axis in gone)

    return rule


def reduce(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    """`lax.reduce` has as many initial values and results as operands."""
    count = len(shapes) // 3
    for out, axis in enumerate(a for a in range(len(shapes[0])) if a not in params["dimensions"]):
        yield *[axis] * count, *[None] * count, *[out] * count


def leading(shapes: list[Shape], count: int) -> Iterator[AxisMap]:
    """The first `count` axes, which all values but scalars share. An input may be broadcast along one."""
    for axis, size in enumerate(shapes[-1][:count]):
        if all(not shape or shape[axis : axis + 1] in ((size,), (1,)) for shape in shapes):
            yield tuple(axis if shape and shape[axis] == size else None for shape in shapes)


def batched(core: int) -> AxisRule:
    """For an op on a stack of problems, each of which takes the last `core` axes of the first input."""
    return lambda params, shapes: leading(shapes, len(shapes[0]) - core)


def triangular_solve(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    rank = len(shapes[0])
    yield from leading(shapes, rank - 2)
    if len(shapes[1]) == rank:  # Each right-hand side is solved by itself.
        sides = rank - 1 if params["left_side"] else rank - 2
        yield None, sides, sides


def tridiagonal_solve(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    rank = len(shapes[0])
    yield from leading(shapes, rank - 1)
    yield None, None, None, rank, rank


def search(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    _, queries, out = shapes
    for axis in range(len(queries)):
        is_shared = axis < params["batch_dims"]
        if is_shared and axis < params["dimension"]:
            yield axis, axis, axis
        elif not is_shared:
            yield None, axis, axis + len(out) - len(queries)


def one_by_one(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    """For an op that hands each input on as a result."""
    count = len(shapes) // 2
    for port, shape in enumerate(shapes[:count]):
        for axis in range(len(shape)):
            yield tuple(axis if other % count == port else None for other in range(len(shapes)))


def concatenate(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    yield from along("dimension")(params, shapes)
    axis = params["dimension"]
    if sum(shape[axis] > 0 for shape in shapes[:-1]) == 1:  # As `jnp.pad` does to an axis that it leaves.
        yield tuple(axis if shape[axis] else None for shape in shapes)


def stack(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    for axis in range(len(shapes[0])):
        yield *[axis] * (len(shapes) - 1), axis + int(axis >= params["axis"])


def broadcast(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    source, out = shapes
    kept = {to: axis for axis, to in enumerate(params["broadcast_dimensions"]) if source[axis] == out[to]}
    return ((kept.get(axis), axis) for axis in range(len(out)))


def transpose(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    return ((axis, out) for out, axis in enumerate(params["permutation"]))


def dot(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    (left_sum, right_sum), (left_batch, right_batch) = params["dimension_numbers"]
    kept: list[AxisMap] = [*zip(left_batch, right_batch, strict=True)]
    kept += [(a, None) for a in range(len(shapes[0])) if a not in (*left_sum, *left_batch)]
    kept += [(None, a) for a in range(len(shapes[1])) if a not in (*right_sum, *right_batch)]
    yield from ((*pair, out) for out, pair in enumerate(kept))
    yield from ((*pair, SUMMED) for pair in zip(left_sum, right_sum, strict=True))


def convolution(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    image, kernel, out = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield image[0], None, out[0]
        if params["feature_group_count"] == 1:
            yield None, kernel[0], out[1]
            yield image[1], kernel[1], SUMMED


def scatter(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    numbers, (operand, _, updates, _) = params["dimension_numbers"], shapes
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(operand)) if axis not in dropped]
    for axis, window in zip(windows, numbers.update_window_dims, strict=True):
        is_clipped = params["mode"] == lax.GatherScatterMode.CLIP  # To 0, where the window fills the axis.
        if updates[window] == operand[axis] and (
            is_clipped or axis not in numbers.scatter_dims_to_operand_dims
        ):
            yield axis, None, window, axis
    indexed = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for axis, batch in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        yield axis, batch, indexed[batch], axis


def per_key(port: int) -> AxisRule:
    """For a random op whose keys have the axes of this port. Under `vmap`, each row has a key of its own."""
    return lambda params, shapes: (m for m in leading(shapes, len(shapes[port])) if m[port] is not None)


def cudnn_attention(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    # Its dropout has a fixed seed, and a score_mod or a page table may tell the examples apart.
    if (
        params["dropout_rate"]
        or params.get("score_mod")
        or any(0 not in s for s in shapes[CUDNN_PAGE_TABLES])
    ):
        return
    batch = shapes[0][:1]
    axes: list[int | Summed | None] = [0 if shape[:1] == batch else None for shape in shapes]
    shared = [port for port, shape in enumerate(shapes) if axes[port] is None and 0 not in shape]
    if shared and shapes[CUDNN_BIAS][0] == 1:
        if "is_training" not in params and params["variadic_args"][1]:  # The last result is its gradient.
            axes[shared.pop()] = SUMMED
        shared.remove(CUDNN_BIAS)
    if not shared:
        yield tuple(axes)


def pallas(params: Params, shapes: list[Shape]) -> Iterator[AxisMap]:
    """A kernel cannot see the grid axes that `vmap` adds. Each picks one row of the operands that have it."""
    grid = params["grid_mapping"]
    scalars = [None] * (len(shapes) - len(grid.block_mappings))
    for step in grid.vmapped_dims:
        axes = [axis_picked(block.index_map_jaxpr, step) for block in grid.block_mappings]
        if None not in axes[grid.num_inputs :]:
            yield *scalars, *axes
