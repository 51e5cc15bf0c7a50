"""A run of equal slices, as one scan whose every trip is a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from remat.graph.cpu import fenced
from remat.loops.body import Arrays, Body
from remat.loops.shardings import sharded_as, unsharded, zeros_of
from remat.loops.slices import graft
from remat.regions.dissolving import is_dissolved
from remat.trees.marks import is_inexact


@dataclass(frozen=True)
class Span:
    """`count` slices of `size`, from `start` on, along one axis of each array."""

    body: Body
    axes: tuple[int, ...]
    start: int
    count: int
    size: int
    summed: bool
    checkpointed: bool


def run_span(consts: Arrays, arrays: Arrays, *, span: Span) -> Arrays:
    """Each result's sum over the slices, or its stack."""
    arrays = [*map(unsharded, arrays, span.axes)]
    apply = _on_slice(span, consts, arrays)
    if span.checkpointed and not is_dissolved():
        apply = jax.jit(apply)  # To hold the constants of `checkify`'s index checks, as a checkpoint cannot.
    if span.checkpointed and span.count > 1:
        apply = jax.checkpoint(apply, prevent_cse=False)
    elif span.checkpointed:  # one trip is no loop, and the compiler would interleave it with its neighbours
        apply = fenced(jax.checkpoint(apply))

    def add(totals: Arrays, inputs: tuple[Any, Arrays]) -> tuple[Arrays, None]:
        return [total + y.astype(total.dtype) for total, y in zip(totals, apply(*inputs), strict=True)], None

    offsets = span.start + span.size * jnp.arange(span.count)
    inputs = offsets, [_blocks(array, axis, span) for array, axis in zip(arrays, span.axes, strict=True)]
    if not span.summed:
        return list(lax.map(lambda each: apply(*each), inputs))
    return lax.scan(add, [_widened(zeros_of(span.body.graph.avals[y])) for y in span.body.y], inputs)[0]


def _on_slice(span: Span, consts: Arrays, arrays: Arrays) -> Callable[[Any, Arrays], Arrays]:
    """The body at an offset. Gradients go to the slice's carriers, and to float32 twins of narrow consts."""
    body, steady = span.body.for_checkpoints(), lax.stop_gradient(arrays)
    narrow = {i: const for i, const in enumerate(consts) if is_inexact(const) and const.dtype.itemsize < 4}
    twins = {i: (lax.stop_gradient(const), _widened(const)) for i, const in narrow.items()}

    def read(number: int, offset: Any, carrier: Any) -> Any:
        array, axis = steady[number], span.axes[number]
        piece = lax.dynamic_slice_in_dim(array, offset, span.size, axis, allow_negative_indices=False)
        aval = span.body.graph.avals[span.body.x[number]]
        return sharded_as(piece if carrier is None else graft(piece, carrier), aval)

    def apply(offset: Any, carriers: Arrays) -> Arrays:
        own = [graft(*twins[i]) if i in twins else const for i, const in enumerate(consts)]
        return body(own, [], [read(number, offset, c) for number, c in enumerate(carriers)])[1]

    return apply


def _blocks(array: Any, axis: int, span: Span) -> Any:
    """The slices along a new first axis. Only the gradient passes through them; see `graft`."""
    if not is_inexact(array):
        return None
    part = lax.slice_in_dim(array, span.start, span.start + span.count * span.size, axis=axis)
    shape = (*array.shape[:axis], span.count, span.size, *array.shape[axis + 1 :])
    return jnp.moveaxis(part.reshape(shape), axis, 0)


def _widened(x: Any) -> Any:
    """`x` in the dtype that its sums accumulate in."""
    if x.dtype == jnp.bool_:
        return x.astype(int)
    return x.astype(jnp.float32) if is_inexact(x) and x.dtype.itemsize < 4 else x
