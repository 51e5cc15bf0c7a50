"""Matmuls and convolutions, written the way that XLA's CPU backend runs them fast.

einsum("btd,btf->df", x, dy)    x.reshape(-1, d).T @ dy.reshape(-1, f)
a convolution of NCHW           one of NHWC, between transposes
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax import export, lax

from remat._types import Array
from remat.compat.jaxprs import bind
from remat.graph.ir import Op

CONVOLUTION, DOT = "conv_general_dilated", "dot_general"

# Input times output channels, per group. For a stencil or a depthwise kernel, XLA's plain loop is faster.
_LEAST_CHANNEL_PAIRS = 16


def gains(op: Op) -> bool:
    """Whether this dot or convolution, or its gradient, is faster when respelled."""
    if _has_explicit_axes(op):
        return False
    left, right = (aval.shape for aval in op.avals[:2])
    if op.name == CONVOLUTION:
        outputs, inputs = (right[axis] for axis in op.params["dimension_numbers"].rhs_spec[:2])
        groups: int = op.params["feature_group_count"] * op.params["batch_group_count"]
        spare = inputs * outputs - _LEAST_CHANNEL_PAIRS * groups
        return bool(export.is_symbolic_dim(spare) or spare >= 0)
    (summed, _), (batch, _) = op.params["dimension_numbers"]
    most_free = max(len(left), len(right)) - len(summed) - len(batch)
    return max(len(summed), most_free) > 1 or any(left[axis] == 1 for axis in batch)


def bind_fast(op: Op, operands: Sequence[Array]) -> list[Array]:
    """`op.bind(*operands)`, in the fast spelling if it has one."""
    spelling = {CONVOLUTION: _channels_last, DOT: _of_matrices}.get(op.name)
    if spelling is None or _has_explicit_axes(op):
        return op.bind(*operands)
    with op.context():
        return [spelling(op, *operands)]


def _of_matrices(op: Op, left: Array, right: Array) -> Array:
    """A dot whose operands have one summed axis, one free axis and no batch axis of size 1.

    XLA brings a dot into this form itself, but by transposing an operand in memory. For the gradient of a
    weight, which sums over batch and tokens, that copy can take longer than the matmul.
    """
    summed, batch = op.params["dimension_numbers"]
    if len(summed[0]) <= 1 and all(left.shape[axis] != 1 for axis in batch[0]):
        return _bind(op, left, right)
    (left, right), axes = zip(*map(_as_matrices, (left, right), summed, batch), strict=True)
    leading = tuple(range(left.ndim - 2))
    numbers = ((axes[0],), (axes[1],)), (leading, leading)
    return _bind(op, left, right, dimension_numbers=numbers, out_sharding=None).reshape(op.avals[-1].shape)


def _as_matrices(array: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, int]:
    """A stack of matrices that keeps the innermost axis innermost, and which of its axes is summed."""
    shape = array.shape
    free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
    sums_columns = max((axis for axis in (*free, *summed) if shape[axis] != 1), default=None) in summed
    rows, columns = (free, summed) if sums_columns else (summed, free)
    stack = [shape[axis] for axis in batch if shape[axis] != 1]
    matrix = [math.prod(shape[axis] for axis in axes) for axes in (rows, columns)]
    matrices = lax.reshape(lax.transpose(array, (*batch, *rows, *columns)), (*stack, *matrix))
    return matrices, len(stack) + sums_columns


def _channels_last(op: Op, image: Array, kernel: Array) -> Array:
    """A convolution of NHWC by HWIO.

    XLA brings a convolution into this form itself, but not within a loop or a conditional. There any other
    form, such as that of every gradient, runs as a plain loop that is some twenty times slower.
    """
    (n, c, *pixels), (o, i, *window), (out_n, out_c, *out_pixels) = op.params["dimension_numbers"]
    last = image.ndim - 1
    nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    image, kernel = lax.transpose(image, (n, *pixels, c)), lax.transpose(kernel, (*window, i, o))
    numbers = lax.ConvDimensionNumbers(nhwc, hwio, nhwc)
    result = _bind(op, image, kernel, dimension_numbers=numbers, out_sharding=None)
    return lax.transpose(result, np.argsort((out_n, *out_pixels, out_c)).tolist())


def _has_explicit_axes(op: Op) -> bool:
    """Then shardings are part of the types, which a reshape or a transpose might not keep."""
    return any(aval.sharding.mesh.explicit_axes for aval in op.avals)


def _bind(op: Op, *operands: Array, **changed_params: object) -> Array:
    """Unlike `op.bind`, this does not enter the op's name scope a second time."""
    return bind(op.eqn, *operands, **changed_params)[0]
