"""Reading and writing the rows of an array that rides in a loop's carry, where its gradient stays in place.

Scanning over an array copies a block of it at every level of a nest. Carrying it copies nothing, but a
gradient would save a carry at every checkpoint. So a row takes both routes, which hold the same numbers.
Values and cotangents use the carry, what a derivative has to save uses the blocks, and the compiler drops
the rest. These are primitives for the reason that `graft` is one.

For 4,096 steps and 32 checkpoints, the gradient then holds 38 rows, where blocks alone take 1,206.

    xs      readable -> read, on each step         its transpose stores the row's cotangent in the buffer
    ys      write, on each step -> joined          its transpose picks the row's cotangent from the buffer
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, partial_eval

from remat._types import Array, Function, PyTree
from remat.compat.primitives import BatchAxis, BatchDims, applied, at_front, define, first, like_pair
from remat.compat.transforms import known_values
from remat.loops.body import Arrays
from remat.loops.grafts import at, put

_dense: Function = ad.instantiate_zeros


def witness(*arrays: Array) -> Array:
    """A scalar that has a tangent if any of `arrays` has.

    JAX skips the rule of an op whose operands have no tangents. With this among them, every derivative
    of the loop reaches the rules that keep a buffer from being saved.
    """
    return applied(_witness_p, *arrays)


def readable(array: Array, seen: Array) -> Array:
    """`array`, for `read` alone to close over. The zeros that the loops add up for it are never needed."""
    return applied(_readable_p, array, seen)


def read(buffer: Array, row: Array, whole: Array, index: Array, seen: Array, axis: int = 0) -> Arrays:
    """`(buffer, row)`, where the row's cotangent goes to the buffer's, in place.

    `whole` is `readable`, `buffer` is the same array as the loop carries it, and `row` is `whole[index]`.
    No row may be read twice, and the last buffer must go unused.
    """
    return list(_read_p.bind(buffer, row, whole, index, seen, axis=axis))


def write(buffer: Array, row: Array, index: Array, seen: Array) -> tuple[Array, Array]:
    """The buffer with the row in it, and the row again, to stack. Only `joined` may use the two results.

    The buffer starts as zeros, and no row may be written twice.
    """
    carried, stacked = _fork_p.bind(row, seen)
    return _store(buffer, carried, index, 0), stacked


def joined(buffer: Array, stack: Array) -> Array:
    """The rows that were both written and stacked. Its values are the buffer's."""
    return applied(_join_p, buffer, stack)


def _store(buffer: Array, row: Array, index: Array, axis: int) -> Array:
    """Add a row where the buffer is zero. Unlike `put`, its transpose leaves the cotangent unchanged."""
    return applied(_store_p, buffer, row, index, axis=axis)


def _is_zero(tangent: object) -> bool:
    return type(tangent) is ad.Zero


def _linear(operands: Sequence[Array], *cotangents: Array | None) -> list[Array | None]:
    """`cotangents`, for the operands that are being transposed."""
    return [ct if ad.is_undefined_primal(x) else None for x, ct in zip(operands, cotangents, strict=True)]


def _indexed(access: Callable[..., Array], axis: int, array: Array, index: Array, *row: Array) -> Array:
    """`at` or `put`. Under a batched `cond`, `index` has a value for each entry of the leading axes."""
    access = functools.partial(access, axis=axis - jnp.ndim(index))
    for _ in range(jnp.ndim(index)):
        access = jax.vmap(access)
    return access(array, index, *row)


def _batched_access(
    count: int, op: Primitive, batch: BatchAxis, xs: Arrays, dims: BatchDims, axis: int
) -> PyTree:
    """The batching rule for `count` arrays and then an index. Results have the batch in front, or none."""
    if is_batched := any(dim is not None for dim in dims[: count + 1]):
        count += dims[count] is not None or jnp.ndim(xs[count]) > 0
        xs = [*at_front(batch, xs[:count], dims[:count]), *xs[count:]]
    # The rows' axis moves, since transposing a buffer would copy it at every step.
    results, dim = op.bind(*xs, axis=axis + is_batched), 0 if is_batched else None
    return results, [dim, dim] if op.multiple_results else dim


def _witness_primitive(name: str) -> Primitive:
    return define(
        name,
        lambda *_: jnp.zeros((), jnp.float32),
        types=lambda *_: jax.core.ShapedArray((), jnp.dtype(jnp.float32)),
        jvp=lambda xs, dots: (witness(*xs), _witness_dot_p.bind(*(d for d in dots if not _is_zero(d)))),
        transpose=lambda _, *arrays: [None] * len(arrays),
        batched=lambda op, _, arrays, dims: (op.bind(*arrays), None),
    )


# The tangent has to stay linear, or JAX would take it for zero. The witness itself never is, or
# `linear_transpose` would take every row that is read for linear too.
_witness_p, _witness_dot_p = _witness_primitive("remat_witness"), _witness_primitive("remat_witness_dot")
partial_eval.custom_partial_eval_rules[_witness_p] = lambda trace, *xs: witness(*known_values(trace, xs))

# Like `read`, it leaves the primal values when they are differentiated, so later derivatives pass it by.
_readable_p = define(
    "remat_readable",
    jvp=lambda xs, dots: (xs[0], dots[0] if _is_zero(dots[0]) else readable(dots[0], xs[1])),
    transpose=lambda *_: [None, None],
)


def _read_jvp(primals: Arrays, dots: Arrays, *, axis: int) -> tuple[Arrays, Arrays]:
    # The primal row no longer depends on the buffer, which is therefore never saved.
    buffer, row, _, index, seen = primals
    if _is_zero(dots[0]):
        return [buffer, row], dots[:2]
    # Using the row's own tangent would make the transposed loops stack blocks of zeros for it.
    whole = _dense(dots[2])
    return [buffer, row], read(dots[0], _indexed(at, axis, whole, index), whole, index, seen, axis)


def _read_transpose(cotangents: Arrays, *operands: Array, axis: int) -> list[Array | None]:
    buffer, row = cotangents
    stored = buffer if _is_zero(row) else _store(_dense(buffer), row, operands[3], axis)
    return [stored, None, None, None, None]


_read_p = define(
    "remat_read",
    lambda buffer, row, *_, axis: [buffer, row],
    jvp=_read_jvp,
    transpose=_read_transpose,
    batched=functools.partial(_batched_access, 3),
    multiple_results=True,
)


def _store_jvp(primals: Arrays, dots: Arrays, *, axis: int) -> tuple[Array, Array]:
    buffer, row, index = primals
    return _store(buffer, row, index, axis), _store(_dense(dots[0]), _dense(dots[1]), index, axis)


def _store_transpose(buffer: Array, *operands: Array, axis: int) -> list[Array | None]:
    row = None if _is_zero(buffer) else _indexed(at, axis, buffer, operands[2])
    return _linear(operands, buffer, row, None)


_store_p = define(
    "remat_store",
    lambda buffer, row, index, *, axis: _indexed(put, axis, buffer, index, row),
    types=first,
    jvp=_store_jvp,
    transpose=_store_transpose,
    batched=functools.partial(_batched_access, 2),
)


# A join gives its whole cotangent to both routes, so a fork takes that of one, and not their sum.
def _fork_jvp(primals: Arrays, dots: Arrays) -> tuple[Arrays, Arrays]:
    return _fork_p.bind(*primals), [dots[0]] * 2 if _is_zero(dots[0]) else _fork_p.bind(dots[0], primals[1])


def _fork_transpose(cotangents: Arrays, row: Array, seen: Array) -> list[Array | None]:
    picked = None if all(map(_is_zero, cotangents)) else _pick_p.bind(*map(_dense, cotangents), seen)
    return _linear([row, seen], picked, None)


_fork_p = define(
    "remat_fork",
    lambda row, seen: [row, row],
    jvp=_fork_jvp,
    transpose=_fork_transpose,
    batched=lambda op, _, operands, dims: (op.bind(*operands), [dims[0]] * 2),
    multiple_results=True,
)

_join_p = define(
    "remat_join",
    types=lambda buffer, stack: stack,  # only the stack keeps a weak type
    jvp=lambda primals, dots: (joined(*primals), joined(*map(_dense, dots))),
    transpose=lambda cotangent, *operands: _linear(operands, cotangent, cotangent),
    batched=like_pair,
)

# A second derivative takes the stacked route, or it would save the cotangent's buffer at every checkpoint.
_pick_p = define(
    "remat_pick",
    jvp=lambda primals, dots: (primals[1], dots[1]),
    transpose=lambda cotangent, *operands: _linear(operands, None, cotangent, None),
    batched=like_pair,
)
