"""Scans within checkpointed scans. They are ordinary JAX, so every transformation works on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from remat.loops.arithmetic import Nest
from remat.loops.body import Arrays, Body
from remat.loops.slices import at, graft
from remat.trees.marks import is_inexact


def nested_scan(
    consts: Arrays, init: Arrays, xs: Arrays, *, body: Body, nest: Nest, reverse: bool, unroll: int | bool
) -> tuple[Arrays, Arrays]:
    lengths = [math.prod(widths) for widths in nest.pieces]
    order = slice(None, None, -1 if reverse else 1)
    values = lax.stop_gradient(xs)

    def step(state: tuple[Any, Arrays], carriers: Arrays) -> tuple[Any, Arrays]:
        index, carry = state
        x = [
            at(v, index) if c is None else graft(at(v, index), c)
            for v, c in zip(values, carriers, strict=True)
        ]
        carry, y = body(consts, carry, x)
        return (index - 1 if reverse else index + 1, carry), y

    state, parts = (jnp.int32(sum(lengths) - 1 if reverse else 0), init), []
    split = [lax.split(x, lengths[order])[order] if is_inexact(x) else [None] * len(lengths) for x in xs]
    for number, widths in enumerate(nest.pieces):
        blocks = [_regrouped(pieces[number], 1, widths) for pieces in split]
        state, ys = _levels(step, widths, reverse, unroll)(state, blocks)
        parts.append([_regrouped(y, len(widths), (lengths[number],)) for y in ys])
    return state[1], [lax.concatenate(y[order], 0) for y in zip(*parts, strict=True)]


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
