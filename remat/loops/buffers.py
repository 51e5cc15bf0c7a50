"""Reading and writing the rows of an array that rides in a loop's carry, where its gradient stays in place.

Scanning over an array copies a block of it at every level of a nest. Carrying it copies nothing, but a
gradient would save a carry at every checkpoint. So a row takes both routes, which hold the same numbers.
Values and cotangents use the carry, what a derivative has to save uses the blocks, and the compiler drops
the rest. These are primitives for the reason that `graft` is one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from remat.loops.slices import at, put


def witness(*arrays: Any) -> Any:
    """A scalar that has a tangent if any of `arrays` has.

    JAX skips the rule of an op whose operands have no tangents. With this among them, every derivative
    of the loop reaches the rules that keep a buffer from being saved.
    """
    return _witness_p.bind(*arrays)[0]


def readable(array: Any, seen: Any) -> Any:
    """`array`, for `read` alone to close over. The zeros that the loops add up for it are never needed."""
    return _readable_p.bind(array, seen)[0]


def read(buffer: Any, row: Any, whole: Any, index: Any, seen: Any, axis: int = 0) -> Sequence[Any]:
    """`(buffer, row)`, where the row's cotangent goes to the buffer's, in place.

    `whole` is `readable`, `buffer` is the same array as the loop carries it, and `row` is `whole[index]`.
    No row may be read twice, and the last buffer must go unused.
    """
    return list(_read_p.bind(buffer, row, whole, index, seen, axis=axis))


def write(buffer: Any, row: Any, index: Any, seen: Any) -> tuple[Any, Any]:
    """The buffer with the row in it, and the row again, to stack. Only `joined` may use the two results.

    The buffer starts as zeros, and no row may be written twice.
    """
    carried, stacked = _fork_p.bind(row, seen)
    return _store(buffer, carried, index, 0), stacked


def joined(buffer: Any, stack: Any) -> Any:
    """The rows that were both written and stacked. Its values are the buffer's."""
    return _join_p.bind(buffer, stack)[0]


def _store(buffer: Any, row: Any, index: Any, axis: int) -> Any:
    """Add a row where the buffer is zero. Unlike `put`, its transpose leaves the cotangent unchanged."""
    return _store_p.bind(buffer, row, index, axis=axis)[0]


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _linear(operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """`cotangents`, for the operands that are being transposed."""
    return [ct if ad.is_undefined_primal(x) else None for x, ct in zip(operands, cotangents, strict=True)]


def _at_front(batch: Any, arrays: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    return [
        batching.bdim_at_front(x, dim, batch.size, batch.explicit_mesh_axis)
        for x, dim in zip(arrays, dims, strict=True)
    ]


def _indexed(access: Callable[..., Any], axis: int, array: Any, index: Any, *row: Any) -> Any:
    """`at` or `put`. Under a batched `cond`, `index` has a value for each entry of the leading axes."""
    access = functools.partial(access, axis=axis - jnp.ndim(index))
    for _ in range(jnp.ndim(index)):
        access = jax.vmap(access)
    return access(array, index, *row)


def _batched_access(primitive: Primitive, count: int, batch: Any, operands: Any, dims: Any, axis: int) -> Any:
    """The batching rule for `count` arrays and then an index. The result has the batch in front, or none."""
    if all(dim is None for dim in dims[: count + 1]):
        return primitive.bind(*operands, axis=axis), None
    count += dims[count] is not None or jnp.ndim(operands[count]) > 0
    # The rows' axis moves, since transposing a buffer would copy it at every step.
    return primitive.bind(
        *_at_front(batch, operands[:count], dims[:count]), *operands[count:], axis=axis + 1
    ), 0


def _primitive(
    name: str,
    evaluate: Callable[..., Any],
    *,
    jvp: Callable[..., Any],
    transpose: Callable[..., Any],
    batched: Callable[..., Any],
    types: Callable[..., Any] | None = None,
) -> Primitive:
    """A primitive with a list of results. One that only passes operands on needs no `types`."""
    primitive = Primitive(f"remat_{name}")
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(types or evaluate)
    lowering = mlir.lower_fun(evaluate) if types else lambda _, *args, **params: evaluate(*args, **params)
    mlir.register_lowering(primitive, lowering)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batched
    return primitive


def _witness_jvp(primals: Any, dots: Any) -> tuple[Any, Any]:
    return [witness(*primals)], _witness_dot_p.bind(*(dot for dot in dots if not _is_zero(dot)))


def _witness_of_known(trace: Any, *arrays: Any) -> list[Any]:
    """A witness is never linear, or `linear_transpose` would take every row that is read for linear too."""
    values = (trace.to_jaxpr_tracer(array).pval.get_known() for array in arrays)
    return [witness(*(value for value in values if value is not None))]


def _witness_primitive(name: str) -> Primitive:
    primitive: Primitive = _primitive(
        name,
        lambda *_: [jnp.zeros((), jnp.float32)],
        types=lambda *_: [jax.core.ShapedArray((), jnp.dtype(jnp.float32))],
        jvp=_witness_jvp,
        transpose=lambda _, *arrays: [None] * len(arrays),
        batched=lambda _, arrays, dims: (primitive.bind(*arrays), [None]),
    )
    return primitive


# The tangent has to stay linear, or JAX would take it for zero.
_witness_p, _witness_dot_p = _witness_primitive("witness"), _witness_primitive("witness_dot")
partial_eval.custom_partial_eval_rules[_witness_p] = _witness_of_known


# Like `read`, it leaves the primal values when they are differentiated, so later derivatives pass it by.
_readable_p = _primitive(
    "readable",
    lambda array, seen: [array],
    jvp=lambda primals, dots: (
        [primals[0]],
        [dots[0] if _is_zero(dots[0]) else readable(dots[0], primals[1])],
    ),
    transpose=lambda *_: [None, None],
    batched=lambda _, operands, dims: ([readable(*operands)], [dims[0]]),
)


def _read_jvp(primals: Any, dots: Any, *, axis: int) -> tuple[Any, Any]:
    # The primal row no longer depends on the buffer, which is therefore never saved.
    buffer, row, _, index, seen = primals
    if _is_zero(dots[0]):
        return [buffer, row], dots[:2]
    # Using the row's own tangent would make the transposed loops stack blocks of zeros for it.
    whole = ad.instantiate_zeros(dots[2])
    return [buffer, row], read(dots[0], _indexed(at, axis, whole, index), whole, index, seen, axis)


def _read_transpose(cotangents: Any, *operands: Any, axis: int) -> list[Any]:
    buffer, row = cotangents
    if not _is_zero(row):
        buffer = _store(ad.instantiate_zeros(buffer), row, operands[3], axis)
    return [buffer, None, None, None, None]


def _batched_read(batch: Any, operands: Any, dims: Any, *, axis: int) -> tuple[Any, Any]:
    results, dim = _batched_access(_read_p, 3, batch, operands, dims, axis)
    return results, [dim, dim]


_read_p = _primitive(
    "read",
    lambda buffer, row, *_, axis: [buffer, row],
    jvp=_read_jvp,
    transpose=_read_transpose,
    batched=_batched_read,
)


def _store_jvp(primals: Any, dots: Any, *, axis: int) -> tuple[Any, Any]:
    buffer, row = map(ad.instantiate_zeros, dots[:2])
    return _store_p.bind(*primals, axis=axis), [_store(buffer, row, primals[2], axis)]


def _store_transpose(cotangents: Any, *operands: Any, axis: int) -> list[Any]:
    (buffer,) = cotangents
    row = None if _is_zero(buffer) else _indexed(at, axis, buffer, operands[2])
    return _linear(operands, [buffer, row, None])


def _batched_store(batch: Any, operands: Any, dims: Any, *, axis: int) -> tuple[Any, Any]:
    results, dim = _batched_access(_store_p, 2, batch, operands, dims, axis)
    return results, [dim]


_store_p = _primitive(
    "store",
    lambda buffer, row, index, *, axis: [_indexed(put, axis, buffer, index, row)],
    types=lambda buffer, *_, axis: [buffer],
    jvp=_store_jvp,
    transpose=_store_transpose,
    batched=_batched_store,
)


# A join gives its whole cotangent to both routes, so a fork takes that of one, and not their sum.
def _fork_jvp(primals: Any, dots: Any) -> tuple[Any, Any]:
    return _fork_p.bind(*primals), [dots[0]] * 2 if _is_zero(dots[0]) else _fork_p.bind(dots[0], primals[1])


def _fork_transpose(cotangents: Any, row: Any, seen: Any) -> list[Any]:
    if all(map(_is_zero, cotangents)):
        return [None, None]
    return _linear([row, seen], [*_pick_p.bind(*map(ad.instantiate_zeros, cotangents), seen), None])


def _batched_pair(primitive: Primitive, batch: Any, operands: Any, dims: Any) -> tuple[Any, Any]:
    if dims[0] is None and dims[1] is None:
        return primitive.bind(*operands), [None]
    return primitive.bind(*_at_front(batch, operands[:2], dims[:2]), *operands[2:]), [0]


_fork_p: Primitive = _primitive(
    "fork",
    lambda row, seen: [row, row],
    jvp=_fork_jvp,
    transpose=_fork_transpose,
    batched=lambda _, operands, dims: (_fork_p.bind(*operands), [dims[0]] * 2),
)

_join_p: Primitive = _primitive(
    "join",
    lambda buffer, stack: [buffer],
    types=lambda buffer, stack: [stack],  # only the stack keeps a weak type
    jvp=lambda primals, dots: ([joined(*primals)], [joined(*map(ad.instantiate_zeros, dots))]),
    transpose=lambda cotangents, *operands: _linear(operands, [cotangents[0]] * 2),
    batched=lambda *args: _batched_pair(_join_p, *args),
)

# A second derivative takes the stacked route, or it would save the cotangent's buffer at every checkpoint.
_pick_p: Primitive = _primitive(
    "pick",
    lambda carried, stacked, seen: [carried],
    jvp=lambda primals, dots: ([primals[1]], [dots[1]]),
    transpose=lambda cotangents, *operands: _linear(operands, [None, cotangents[0], None]),
    batched=lambda *args: _batched_pair(_pick_p, *args),
)
