"""Scans within checkpointed scans. They are ordinary JAX, so every transformation works on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from remat.compat.versions import names_in_rules_are_saved
from remat.graph.ir import Value
from remat.graph.microbatches import is_for_proof
from remat.loops.arithmetic import Nest
from remat.loops.body import Arrays, Body
from remat.loops.buffers import joined, read, readable, witness, write
from remat.loops.shardings import zeros_leave_mesh, zeros_of
from remat.loops.slices import at, detached, graft, put
from remat.regions.dissolving import is_dissolved
from remat.trees.marks import is_inexact

# Before 0.12, a constant cotangent (that of `ys.sum()`) is built whole if a loop carries it, which costs
# more than its blocks. Goes when 0.12 is the oldest version.
_CARRIES_CONSTANTS = jax.__version_info__ >= (0, 12)


class _State(NamedTuple):
    """The loops' carry. Large `xs` and `ys` ride in it whole, by position; see `remat.loops.buffers`."""

    row: Any
    carry: Arrays
    xs: dict[int, Any]
    ys: dict[int, Any]


def nested_scan(
    consts: Arrays, init: Arrays, xs: Arrays, *, body: Body, nest: Nest, reverse: bool, unroll: int | bool
) -> tuple[Arrays, Arrays]:
    body = body.for_checkpoints()
    lengths = [math.prod(widths) for widths in nest.pieces]
    order = slice(None, None, -1 if reverse else 1)
    values = [detached(x) for x in xs]
    state = _start(consts, init, xs, body, nest, reverse)
    seen = witness(*consts, *init, *xs) if state.xs or state.ys else None
    wholes = {i: readable(x, seen) for i, x in state.xs.items()}
    in_place = [i for i, y in state.ys.items() if is_inexact(y) and _CARRIES_CONSTANTS and _saves_by_jvp()]

    def step(state: _State, carriers: Arrays) -> tuple[_State, Arrays]:
        row, inputs, outputs = state.row, dict(state.xs), dict(state.ys)
        x = [at(v, row) if c is None else graft(at(v, row), c) for v, c in zip(values, carriers, strict=True)]
        for i, buffer in state.xs.items():
            inputs[i], x[i] = read(buffer, x[i], wholes[i], row, seen)
        carry, y = body(consts, state.carry, x)
        for i, buffer in state.ys.items():
            if i in in_place:
                outputs[i], y[i] = write(buffer, y[i], row, seen)
            else:
                outputs[i] = put(buffer, row, detached(y[i]))
        return _State(row - 1 if reverse else row + 1, carry, inputs, outputs), y

    parts = []
    split = [lax.split(x, lengths[order])[order] if is_inexact(x) else [None] * len(lengths) for x in xs]
    for number, widths in enumerate(nest.pieces):
        blocks = [_regrouped(pieces[number], 1, widths) for pieces in split]
        state, ys = _levels(step, widths, reverse, unroll)(state, blocks)
        parts.append([_regrouped(y, len(widths), (lengths[number],)) for y in ys])
    ys = [lax.concatenate(y[order], 0) for y in zip(*parts, strict=True)]
    for i, buffer in state.ys.items():
        if i in in_place:
            ys[i] = joined(buffer, ys[i])
        else:
            ys[i] = graft(joined(buffer, detached(ys[i])), ys[i])
    return state.carry, ys


def _start(consts: Arrays, init: Arrays, xs: Arrays, body: Body, nest: Nest, reverse: bool) -> _State:
    length, operands = sum(map(math.prod, nest.pieces)), (*consts, *init, *xs)

    def carried(rows: Sequence[Value]) -> dict[int, Any]:
        """The types of the rows to carry whole: none if there are no blocks, or all fit in one carry."""
        types = {i: body.graph.avals[row] for i, row in enumerate(rows)}
        types = {
            i: aval for i, aval in types.items() if _is_plain(aval) and not zeros_leave_mesh(aval, operands)
        }
        large = length * _bytes(types.values()) > _bytes(map(jax.typeof, init))
        return types if large and nest.depth > 1 and not (is_dissolved() or is_for_proof()) else {}

    return _State(
        jnp.int32(length - 1 if reverse else 0),
        init,
        {i: xs[i] for i in carried(body.x) if is_inexact(xs[i]) and _saves_by_jvp()},
        {i: lax.broadcast(zeros_of(aval), (length,)) for i, aval in carried(body.y).items()},
    )


def _is_plain(aval: Any) -> bool:
    """False for keys, host memory and pending sums over devices, whose types a buffer would not keep."""
    if aval.memory_space != jax.memory.Space.Device:
        return False
    if jnp.issubdtype(aval.dtype, jnp.inexact):
        return bool(aval.to_ct_aval().update(weak_type=aval.weak_type) == aval)
    return bool(jnp.issubdtype(aval.dtype, jnp.integer) or aval.dtype == jnp.bool_)


def _bytes(avals: Iterable[Any]) -> int:
    """A symbolic dimension, as under `jax.export`, counts as 1, since it cannot be compared."""
    return sum(
        math.prod((size for size in aval.shape if isinstance(size, int)), start=aval.dtype.itemsize)
        for aval in avals
    )


def _saves_by_jvp() -> bool:
    """False under `JAX_REMAT3=1`, which replays inner checkpoints undifferentiated and so saves buffers."""
    return names_in_rules_are_saved()


def _levels(step: Callable[..., Any], widths: tuple[int, ...], reverse: bool, unroll: int | bool) -> Any:
    if not widths:
        return step
    unrolled = unroll if len(widths) == 1 else 1
    # Only a real loop keeps the compiler from merging a replay with the forward pass.
    is_loop = widths[0] > 1 and unrolled is not True and unrolled < widths[0]
    inner = jax.checkpoint(_levels(step, widths[1:], reverse, unroll), prevent_cse=not is_loop)
    return lambda state, blocks: lax.scan(inner, state, blocks, widths[0], reverse, unrolled)


def _regrouped(array: Any, axes: int, sizes: tuple[int, ...]) -> Any:
    """`array` with its first `axes` axes reshaped to `sizes`."""
    return None if array is None else array.reshape(*sizes, *array.shape[axes:])
