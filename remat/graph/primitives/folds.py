"""NumPy versions of the ops that index arithmetic is made of, to evaluate it before the program runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from remat._types import Params, Shape

Indices: TypeAlias = NDArray[np.int64]
# From an op's parameters and operands.
Fold: TypeAlias = Callable[..., Indices]


def same(params: Params, x: Indices) -> Indices:
    return x


def of(function: np.ufunc) -> Fold:
    return lambda params, *operands: function(*operands)


def broadcast(params: Params, x: Indices) -> Indices:
    return _spread(x, params["shape"], params["broadcast_dimensions"])


def iota(params: Params) -> Indices:
    shape, axis = params["shape"], params["dimension"]
    return _spread(np.arange(shape[axis]), shape, (axis,))


def reshape(params: Params, x: Indices) -> Indices:
    return np.reshape(x.transpose(params["dimensions"] or range(x.ndim)), params["new_sizes"])


def select(params: Params, which: Indices, *cases: Indices) -> Indices:
    return np.choose(which.astype(int), cases, mode="clip")


def sliced(params: Params, x: Indices) -> Indices:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _spread(x: Indices, shape: Shape, axes: Sequence[int]) -> Indices:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(axes)), new_axes), shape)
