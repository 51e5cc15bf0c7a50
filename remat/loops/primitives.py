"""Defining the loops' primitives. Most only pass an operand on, and exist for their derivative rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from remat._types import Array, Function
from remat.compat.transforms import BatchAxis, at_front

T = TypeVar("T")
# For each operand of a batching rule, its batch axis.
BatchDims: TypeAlias = Sequence[int | None]


def first(operand: T, *_: T, **params: object) -> T:
    return operand


def applied(op: Primitive, *operands: ArrayLike, **params: object) -> Array:
    result: Array = op.bind(*operands, **params)
    return result


def like_first(
    op: Primitive, _: BatchAxis, xs: Sequence[Array], dims: BatchDims, **params: object
) -> tuple[Array, int | None]:
    """The batching rule of a result that is the first operand."""
    return op.bind(*xs, **params), dims[0]


def like_pair(
    op: Primitive, batch: BatchAxis, xs: Sequence[Array], dims: BatchDims
) -> tuple[Array, int | None]:
    """The batching rule of a result that stands for both of the first two operands."""
    if dims[0] is None and dims[1] is None:
        return op.bind(*xs), None
    return op.bind(*at_front(batch, xs[:2], dims[:2]), *xs[2:]), 0


def define(
    name: str,
    evaluate: Function = first,
    *,
    jvp: Function | None = None,
    transpose: Function | None = None,
    batched: Function = like_first,
    types: Function | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """A primitive and its rules. One that only passes operands on needs no `types`."""
    op = Primitive(name)
    op.multiple_results = multiple_results
    op.def_impl(evaluate)
    op.def_abstract_eval(types or evaluate)
    listed: Function = evaluate if multiple_results else lambda *xs, **params: [evaluate(*xs, **params)]
    mlir.register_lowering(
        op, mlir.lower_fun(listed) if types else lambda _, *xs, **params: listed(*xs, **params)
    )
    batching.fancy_primitive_batchers[op] = functools.partial(batched, op)
    for table, rule in ((ad.primitive_jvps, jvp), (ad.primitive_transposes, transpose)):
        if rule is not None:
            table[op] = rule
    return op
