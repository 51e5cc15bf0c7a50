"""Scans within checkpointed scans. They are ordinary JAX, so every transformation works on them.

For 6 steps at widths (2, 3), the forward pass keeps the carries into steps 0 and 3. A ' is a backward step:

    forward   0 1 2 3 4 5
    backward              3 4  5 5' 4 4' 3 3'  0 1  2 2' 1 1' 0 0'
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from remat._types import Array, Aval, Function, Shape
from remat.compat.transforms import cotangent_type
from remat.compat.versions import LOOPS_BUILD_CONSTANT_CARRIES, names_in_rules_are_saved
from remat.loops.arithmetic import NestedScans
from remat.loops.body import Arrays, LoopBody
from remat.loops.buffers import joined, read, readable, witness, write
from remat.loops.grafts import at, detached, graft, may_reroute, put
from remat.loops.shardings import zeros_leave_mesh, zeros_of
from remat.trees.marks import is_inexact


class _State(NamedTuple):
    """The loops' carry. Large `xs` and `ys` ride in it whole, by position; see `remat.loops.buffers`."""

    row: Array
    carry: Arrays
    xs: dict[int, Array]
    ys: dict[int, Array]


def nested_scan(
    consts: Arrays,
    init: Arrays,
    xs: Arrays,
    body: LoopBody,
    nest: NestedScans,
    reverse: bool,
    unroll: int | bool,
) -> tuple[Arrays, Arrays]:
    body = body.for_checkpoints()
    lengths = [math.prod(widths) for widths in nest.pieces]
    order = slice(None, None, -1 if reverse else 1)
    values = [detached(x) for x in xs]
    state = _start(consts, init, xs, body, nest, reverse)
    seen = witness(*consts, *init, *xs) if state.xs or state.ys else state.row
    wholes = {i: readable(x, seen) for i, x in state.xs.items()}
    # Where the cotangent of `ys.sum()` would be built whole, its blocks cost less.
    carries_d_ys = carries_cotangents() and not LOOPS_BUILD_CONSTANT_CARRIES
    in_place = [i for i, y in state.ys.items() if is_inexact(y) and carries_d_ys]

    def step(state: _State, carriers: list[Array | None]) -> tuple[_State, Arrays]:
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
    split = [lax.split(x, lengths[order])[order] if is_inexact(x) else None for x in xs]
    for number, widths in enumerate(nest.pieces):
        blocks = [None if x is None else _regrouped(x[number], 1, widths) for x in split]
        state, ys = _levels(step, widths, reverse, unroll)(state, blocks)
        parts.append([_regrouped(y, len(widths), (lengths[number],)) for y in ys])
    ys = [lax.concatenate(y[order], 0) for y in zip(*parts, strict=True)]
    for i, buffer in state.ys.items():
        ys[i] = joined(buffer, ys[i]) if i in in_place else graft(joined(buffer, detached(ys[i])), ys[i])
    return state.carry, ys


def _start(
    consts: Arrays, init: Arrays, xs: Arrays, body: LoopBody, nest: NestedScans, reverse: bool
) -> _State:
    length, operands = sum(map(math.prod, nest.pieces)), (*consts, *init, *xs)

    def carried(rows: list[Aval]) -> dict[int, Aval]:
        """The types of the rows to carry whole: none if there are no blocks, or all fit in one carry."""
        types = {i: t for i, t in enumerate(rows) if _is_plain(t) and not zeros_leave_mesh(t, operands)}
        large = length * _bytes(types.values()) > _bytes(map(jax.typeof, init))
        return types if large and nest.depth > 1 and may_reroute() else {}

    return _State(
        jnp.int32(length - 1 if reverse else 0),
        init,
        {i: xs[i] for i in carried(body.x_types) if is_inexact(xs[i]) and carries_cotangents()},
        {i: lax.broadcast(zeros_of(aval), (length,)) for i, aval in carried(body.y_types).items()},
    )


def _is_plain(aval: Aval) -> bool:
    """False for keys, host memory and pending sums over devices, whose types a buffer would not keep."""
    if aval.memory_space != jax.memory.Space.Device:
        return False
    if jnp.issubdtype(aval.dtype, jnp.inexact):
        return bool(cotangent_type(aval).update(weak_type=aval.weak_type) == aval)
    return bool(jnp.issubdtype(aval.dtype, jnp.integer) or aval.dtype == jnp.bool_)


def _bytes(avals: Iterable[Aval]) -> int:
    """A symbolic dimension, as under `jax.export`, counts as 1, since it cannot be compared."""
    return sum(math.prod(n for n in t.shape if isinstance(n, int)) * t.dtype.itemsize for t in avals)


def carries_cotangents() -> bool:
    """False under `JAX_REMAT3=1`, which replays inner checkpoints undifferentiated and so saves buffers."""
    return names_in_rules_are_saved()


def _levels(step: Function, widths: Shape, reverse: bool, unroll: int | bool) -> Function:
    if not widths:
        return step
    unrolled = unroll if len(widths) == 1 else 1
    # Only a real loop keeps the compiler from merging a replay with the forward pass.
    is_loop = widths[0] > 1 and unrolled is not True and unrolled < widths[0]
    inner = jax.checkpoint(_levels(step, widths[1:], reverse, unroll), prevent_cse=not is_loop)
    return lambda state, blocks: lax.scan(inner, state, blocks, widths[0], reverse, unrolled)


def _regrouped(array: Array, axes: int, sizes: Shape) -> Array:
    """`array` with its first `axes` axes reshaped to `sizes`."""
    return array.reshape(*sizes, *array.shape[axes:])
