"""Matmuls and convolutions: two FLOPs for each product that the result needs."""

from __future__ import annotations

import functools
import math

import numpy as np
from jax.extend.core import JaxprEqn

from remat.graph.primitives.prices.cost import Cost, dtype, elements, shape
from remat.graph.primitives.prices.formats import product_cost


def _cost(eqn: JaxprEqn, products: int) -> Cost:
    return product_cost(2 * products, tuple(map(dtype, eqn.invars[:2])), eqn.params.get("precision"))


def dot(eqn: JaxprEqn) -> Cost:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    lhs = shape(eqn.invars[0])
    return _cost(eqn, elements(eqn.outvars) * math.prod(lhs[axis] for axis in contracted))


def scaled_matmul(eqn: JaxprEqn) -> Cost:
    return _cost(eqn, elements(eqn.outvars) * shape(eqn.invars[0])[-1])


def ragged_dot(eqn: JaxprEqn) -> Cost:
    """Whichever axis is ragged, an element on the left is in one group and meets each column once."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    matched = {*contracted, *batch, *numbers.rhs_group_dimensions}
    columns = math.prod(size for axis, size in enumerate(shape(eqn.invars[1])) if axis not in matched)
    return _cost(eqn, elements(eqn.invars[:1]) * columns)


def convolution(eqn: JaxprEqn) -> Cost:
    params = eqn.params
    image, kernel, result = (
        [shape(atom)[axis] for axis in spec]
        for atom, spec in zip((*eqn.invars[:2], *eqn.outvars), params["dimension_numbers"], strict=True)
    )
    starts = (-before for before, _ in params["padding"])
    steps = params["window_strides"], params["lhs_dilation"], params["rhs_dilation"]
    along_axes = math.prod(map(_axis_products, image[2:], kernel[2:], result[2:], starts, *steps))
    # The kernel's input features are those of one group.
    return _cost(eqn, result[0] * result[1] * kernel[1] * along_axes)


@functools.lru_cache(maxsize=1024)
def _axis_products(
    pixels: int, taps: int, results: int, start: int, stride: int, pixel_step: int, tap_step: int
) -> int:
    """The products along one axis. A transposed convolution skips the zeros that it puts between pixels.

    Three taps over `a 0 b 0 c`, padded by two zeros at each end, meet each of the three pixels three times:

    >>> _axis_products(pixels=3, taps=3, results=7, start=-2, stride=1, pixel_step=2, tap_step=1)
    9
    """
    if pixel_step == 1:
        return results * taps
    windows = start + stride * np.arange(results)
    count = 0
    for tap in range(taps):
        pixel, between = np.divmod(windows + tap * tap_step, pixel_step)
        count += int(np.count_nonzero((between == 0) & (pixel >= 0) & (pixel < pixels)))
    return count
