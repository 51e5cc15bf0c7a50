"""Giving a value the derivative of another, so that each takes its cheapest route through a loop.

row = graft(whole[i], block[j])      # read from the whole array, differentiated as a row of a block
"""

from __future__ import annotations

from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from remat._types import Array
from remat.compat.primitives import applied, define, like_pair
from remat.graph.microbatches import is_for_proof
from remat.loops.shardings import on_mesh_of
from remat.regions.dissolving import is_dissolved
from remat.trees.marks import is_inexact


def may_reroute() -> bool:
    """False in a trace that a planner or a proof will read, which could not follow a row through a buffer."""
    return not (is_dissolved() or is_for_proof())


def graft(value: Array, carrier: ArrayLike) -> Array:
    """`value`, with the derivative of `carrier`, which holds the same numbers by another route.

    The cheapest route for a value is often the worst for its gradient. A slice is best read straight
    from the whole array, but then each step would add a gradient the size of that array. The compiler
    drops the unused forward half of the carrier's route.
    """
    return applied(_graft_p, value, carrier)


def detached(x: Array) -> Array:
    """`lax.stop_gradient` for the route that a `graft` takes values from. Unlike that, it has a transpose."""
    return graft(x, 0) if is_inexact(x) and may_reroute() else lax.stop_gradient(x)


def _graft_transpose(cotangent: Array, value: Array, carrier: ad.UndefinedPrimal) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero) or not ad.is_undefined_primal(carrier):
        return [None, None]
    return [None, cotangent.astype(carrier.aval.dtype)]


# Not a `custom_jvp`: linearising a scan can inline one, and the second derivative is then silently wrong.
_graft_p = define("remat_graft", transpose=_graft_transpose, batched=like_pair)
ad.defjvp(_graft_p, None, lambda tangent, value, carrier: tangent.astype(value.dtype))


def at(array: Array, index: ArrayLike, axis: int = 0) -> Array:
    """`array[index]` along `axis`, for a traced index that is in range."""
    row: Array = lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)
    return row


def put(array: Array, index: Array, row: Array, axis: int = 0) -> Array:
    """`array.at[index].set(row)` along `axis`, for a traced index that is in range."""
    array, row = on_mesh_of(row, array), on_mesh_of(array, row)
    array = lax.dynamic_update_index_in_dim(array, row, index, axis, allow_negative_indices=False)
    return array
