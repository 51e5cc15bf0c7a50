"""Rules for random ops. Under `vmap` each row has a key of its own, and its numbers come from that alone.

What one key draws never splits, since a tile would draw other numbers than its part of the whole.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from remat.graph.axes.cuts import Cut, Split, port_shapes
from remat.graph.axes.lanes import leading, split_along_lane
from remat.graph.ir import Op

if TYPE_CHECKING:
    from remat.graph.axes.proof import Prover

# The port whose axes are those of the keys. They lead every other port that is not a scalar.
PER_KEY = {
    **dict.fromkeys(("random_bits", "random_gamma", "random_poisson", "random_split", "random_unwrap"), 0),
    **dict.fromkeys(("random_clone", "random_fold_in", "random_seed", "random_wrap", "threefry2x32"), -1),
}


def is_random(op: Op) -> bool:
    return op.name.startswith(("random_", "rng_", "threefry")) and op.name != "random_gamma_grad"


def has_several_keys(op: Op) -> bool:
    return op.name in PER_KEY and _key_axes(op) > 0


def split_per_key(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    split = split_along_lane(op, port, cut, lambda params, shapes: leading(shapes, _key_axes(op)))
    if split is None or split.ports[PER_KEY[op.name]] is None:
        return None
    if all(_draws_alone(prover.graph.avals[value].dtype) for value in (*op.inputs, *op.outputs)):
        return split
    # Each tile would draw from its own first key: independent numbers, but other ones.
    return replace(split, drawback="draws the bits of all rows from the first row's key")


def _key_axes(op: Op) -> int:
    return len(port_shapes(op)[PER_KEY[op.name]])


def _draws_alone(dtype: Any) -> bool:
    return not jnp.issubdtype(dtype, jax.dtypes.prng_key) or "rbg" not in dtype.name
