"""Reading slices of an array inside a loop without first copying it into blocks."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat.graph.microbatches import is_for_proof
from remat.loops.shardings import on_mesh_of
from remat.regions.dissolving import is_dissolved
from remat.trees.marks import is_inexact


def graft(value: Any, carrier: Any) -> Any:
    """`value`, with the derivative of `carrier`, which holds the same numbers by another route.

    The cheapest route for a value is often the worst for its gradient. A slice is best read straight
    from the whole array, but then each step would add a gradient the size of that array. The compiler
    drops the unused forward half of the carrier's route.
    """
    return _graft_p.bind(value, carrier)


def detached(x: Any) -> Any:
    """`lax.stop_gradient` for the route that a `graft` takes values from. Unlike that, it has a transpose."""
    return (
        graft(x, 0) if is_inexact(x) and not (is_dissolved() or is_for_proof()) else jax.lax.stop_gradient(x)
    )


def _batched_graft(axis: Any, args: Any, axes: Any) -> tuple[Any, int | None]:
    if all(dim is None for dim in axes):
        return graft(*args), None
    fronts = (
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(args, axes, strict=True)
    )
    return graft(*fronts), 0


def _graft_transpose(cotangent: Any, value: Any, carrier: Any) -> list[Any]:
    if type(cotangent) is ad.Zero or not ad.is_undefined_primal(carrier):
        return [None, None]
    return [None, cotangent.astype(carrier.aval.dtype)]


# Not a `custom_jvp`: linearising a scan can inline one, and the second derivative is then silently wrong.
_graft_p = Primitive("remat_graft")
_graft_p.def_impl(lambda value, carrier: value)
_graft_p.def_abstract_eval(lambda value, carrier: value)
mlir.register_lowering(_graft_p, lambda context, value, carrier: [value])
ad.defjvp(_graft_p, None, lambda tangent, value, carrier: tangent.astype(value.dtype))
ad.primitive_transposes[_graft_p] = _graft_transpose
batching.fancy_primitive_batchers[_graft_p] = _batched_graft


def at(array: Any, index: Any, axis: int = 0) -> Any:
    """`array[index]` along `axis`, for a traced index that is in range."""
    return jax.lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def put(array: Any, index: Any, row: Any, axis: int = 0) -> Any:
    """`array.at[index].set(row)` along `axis`, for a traced index that is in range."""
    array, row = on_mesh_of(row, array), on_mesh_of(array, row)
    return jax.lax.dynamic_update_index_in_dim(array, row, index, axis, allow_negative_indices=False)
