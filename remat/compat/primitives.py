"""How a primitive and its rules are registered with JAX. The same in every supported version.

Most of ours only pass an operand on, and exist for their derivative rules:

>>> import jax
>>> halt_p = define("halt", jvp=lambda xs, dots: (xs[0], 0 * dots[0]))
>>> float(jax.grad(lambda x: x * applied(halt_p, x))(3.0))
3.0
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol, TypeAlias, TypeVar

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from remat._types import Array, Function

T = TypeVar("T")
# For each operand of a batching rule, its batch axis.
BatchDims: TypeAlias = Sequence[int | None]


class BatchAxis(Protocol):
    """The first argument of a batching rule."""

    size: int
    explicit_mesh_axis: tuple[str, ...] | None


def at_front(batch: BatchAxis, arrays: Sequence[Array], dims: Sequence[int | None]) -> list[Array]:
    """Each array with the batch as its first axis, broadcast if it has none."""
    moved: Function = batching.bdim_at_front
    return [moved(x, dim, batch.size, batch.explicit_mesh_axis) for x, dim in zip(arrays, dims, strict=True)]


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
