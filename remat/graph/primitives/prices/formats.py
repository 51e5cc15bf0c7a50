"""Which number format a device multiplies in, given the operands' types and the precision asked for.

half           bfloat16 and float16
float32        float32 at the default precision: TF32 on a GPU, one bfloat16 pass on a TPU
full_float32   float32 at a higher precision, and 16- and 32-bit integers, which matrix units lack
float64        and 64-bit integers
float8         and narrower floats
int8           and narrower integers
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import get_args

import jax.numpy as jnp
from jax import lax

from remat._types import DType
from remat.graph.primitives.prices.cost import Cost, NumberFormat, matmul_cost

_NARROW_TO_WIDE: tuple[NumberFormat, ...] = get_args(NumberFormat)
_FLOATS_BY_BYTES: dict[int, NumberFormat] = {1: "float8", 2: "half", 4: "float32", 8: "float64"}
_INTEGERS_BY_BYTES: dict[int, NumberFormat] = {1: "int8", 2: "full_float32", 4: "full_float32", 8: "float64"}

# By the first word of a `DotAlgorithmPreset`'s name, which is the type that operands are rounded to.
_PRESETS: dict[str, NumberFormat] = {
    "ANY": "float8",
    "F8E4M3FN": "float8",
    "F16": "half",
    "BF16": "half",
    "TF32": "float32",
    "F32": "full_float32",
    "F64": "float64",
}

_REAL_PRODUCTS_PER_COMPLEX = 4


def product_cost(flops: int, dtypes: tuple[DType, ...], precision: Hashable = None) -> Cost:
    """The cost of products that would take `flops` if operands of these types were real.

    >>> product_cost(100, (jnp.dtype("complex64"),), lax.Precision.HIGHEST).matmul_flops_by_format
    {'full_float32': 400}
    """
    number_format, times = _format_and_work(dtypes, precision)
    return matmul_cost(flops * times, number_format)


@functools.cache
def _format_and_work(dtypes: tuple[DType, ...], precision: Hashable) -> tuple[NumberFormat, int]:
    is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    number_format = _of_algorithm(precision) or _of_operands(dtypes, precision)
    return number_format, _REAL_PRODUCTS_PER_COMPLEX if is_complex else 1


def _of_operands(dtypes: tuple[DType, ...], precision: Hashable) -> NumberFormat:
    """The narrower operand is converted to the wider one's type, and an integer to a float's."""
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    widest = max(map(_of_dtype, floats or dtypes), key=_NARROW_TO_WIDE.index)
    levels = precision if isinstance(precision, tuple) else (precision,)
    is_raised = lax.Precision.HIGH in levels or lax.Precision.HIGHEST in levels
    return "full_float32" if widest == "float32" and is_raised else widest


def _of_dtype(dtype: DType) -> NumberFormat:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return _FLOATS_BY_BYTES[dtype.itemsize // 2]
    return (_FLOATS_BY_BYTES if jnp.issubdtype(dtype, jnp.floating) else _INTEGERS_BY_BYTES)[dtype.itemsize]


def _of_algorithm(precision: Hashable) -> NumberFormat | None:
    """An explicit algorithm overrules the operands' types."""
    if isinstance(precision, lax.DotAlgorithmPreset):
        words = precision.name.split("_")
        number_format, is_split = _PRESETS.get(words[0]), words[-1].startswith("X")
    elif isinstance(precision, lax.DotAlgorithm):
        types = jnp.dtype(precision.lhs_precision_type), jnp.dtype(precision.rhs_precision_type)
        number_format = _of_operands(types, lax.Precision.HIGHEST)
        is_split = precision.num_primitive_operations > 1
    else:
        return None
    # Several passes over the parts of each operand stand in for a wider format.
    if is_split and number_format in ("float8", "half", "float32"):
        return "half" if number_format == "float8" else "full_float32"
    return number_format
