"""Rules for random numbers. A tile gets the very bits that the whole draw has in its place.

Threefry (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") hashes a key and a counter. With
`jax_threefry_partitionable`, an entry's counter is its position in the flattened draw, so

    bits(key, (4, 8))[i, j] == hash(key, 8 * i + j)

and a tile needs only iotas and elementwise ops, which split again along any other axis.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.random import threefry2x32_p

from remat._types import Array, Aval, DType
from remat.compat.primitives import BatchAxis, BatchDims, applied, at_front, define
from remat.compat.traces import zeros_like
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.rules.mapped import split_mapped
from remat.graph.ir import Op

# The high and the low 32 bits of some counters. Without `jax_enable_x64` there is no wider type.
Words: TypeAlias = tuple[Array, Array]


def split_per_key(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """Along an axis of the keys, each row draws by itself."""
    split = split_mapped(op, port, cut)
    keys = (aval.dtype for aval in op.avals if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key))
    if split is None or not any("rbg" in dtype.name for dtype in keys):
        return split
    # Each tile would draw from its own first key: independent numbers, but other ones.
    return replace(split, drawback="draws the bits of all rows from the first row's key")


def split_bits(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    if cut.axis < len(op.shapes[0]):
        return split_per_key(prover, op, port, cut)
    return Split((None,), (cut,), functools.partial(_drawn, op, cut)) if draws_by_position(op) else None


def draws_by_position(op: Op) -> bool:
    """Whether `op` draws random bits of which any part can be made alone."""
    if op.name != "random_bits" or op.avals[0].dtype != _threefry_keys():
        return False
    with op.eqn.ctx.manager:
        return bool(jax.config.values["jax_threefry_partitionable"]) and max(op.shapes[1], default=0) <= 2**32


@functools.cache
def _threefry_keys() -> DType:
    dtype: DType = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype
    return dtype


def _drawn(op: Op, cut: Cut, tile: Tile, operands: Sequence[Array]) -> list[Array]:
    (keys, whole), out = op.shapes, op.avals[1]
    shape = cut.tile_shape(whole, tile)

    def spread(words: Array, axes: Sequence[int]) -> Array:
        return lax.broadcast_in_dim(words, shape, axes) if words.ndim else words

    with op.context():
        high = low = zeros_like(out.update(shape=shape, dtype=np.dtype("uint32")))
        for axis in range(len(keys), len(shape)):
            is_cut, stride = axis == cut.axis, math.prod(whole[axis + 1 :])
            positions = cut.positions(whole, tile, np.uint32) if is_cut else lax.iota(np.uint32, shape[axis])
            if math.prod(whole[len(keys) :]) <= 2**32:
                low += spread(positions * np.uint32(stride % 2**32), [axis])
            else:
                upper, lower = (spread(words, [axis]) for words in _times(positions, stride))
                high, low = _plus((high, low), (upper, lower))
        key = [
            spread(word, range(len(keys))) for word in jnp.unstack(jax.random.key_data(*operands), axis=-1)
        ]
        return [applied(_threefry_p, *key, high, low, dtype=out.dtype)]


def _plus(a: Words, b: Words) -> Words:
    low = a[1] + b[1]
    return a[0] + b[0] + (low < b[1]).astype(np.uint32), low


def _times(x: Array, factor: int) -> Words:
    """By long multiplication in 16-bit digits."""
    top, middle, bottom = map(np.uint32, (factor >> 32, factor >> 16 & 0xFFFF, factor & 0xFFFF))
    bits = np.uint32(16)
    upper, lower = x >> bits, x & np.uint32(0xFFFF)
    total = x * top + upper * middle, lower * bottom
    for cross in (upper * bottom, lower * middle):
        total = _plus(total, (cross >> bits, cross << bits))
    return total


def _hashed(*words: Array, dtype: DType) -> Array:
    halves: list[Array] = threefry2x32_p.bind(*words)
    first, second = halves
    if dtype.itemsize == 8:
        return lax.shift_left(first.astype(dtype), np.asarray(32, dtype)) | second.astype(dtype)
    return lax.convert_element_type(first ^ second, dtype)


def _type_of(*words: Aval, dtype: DType) -> Aval:
    result: Aval = words[-1].update(dtype=dtype)
    return result


def _batched(
    op: Primitive, batch: BatchAxis, words: Sequence[Array], dims: BatchDims, *, dtype: DType
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return applied(op, *words, dtype=dtype), None
    moved = at_front(batch, words, dims)
    spread = (lax.broadcast_in_dim(x, moved[-1].shape, range(x.ndim)) for x in moved)
    return applied(op, *spread, dtype=dtype), 0


# Unlike JAX's own op it has one result and draws nothing itself, so it is as any elementwise op to a tiler.
_threefry_p = define("remat_threefry", _hashed, types=_type_of, batched=_batched)
