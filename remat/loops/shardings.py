"""Keeping track of Explicit and manual mesh axes, which are part of an array's type."""

from __future__ import annotations

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from remat._types import Array, Aval


def zeros_of(aval: Aval) -> Array:
    zeros = sharded_as(jnp.zeros(aval.shape, aval.dtype), aval)
    varying = tuple(aval.manual_axis_type.varying)
    return lax.pcast(zeros, varying, to="varying") if varying else zeros


def zeros_leave_mesh(aval: Aval, arrays: Iterable[Array]) -> bool:
    """Whether JAX would make a zero tangent of this type on no mesh, though `arrays` are on an Explicit one.

    A loop that carries such zeros fails under `vmap` over an Explicit axis.
    """
    if any(aval.sharding.spec) or not jax.sharding.get_abstract_mesh().empty:
        return False
    return any(AxisType.Explicit in jax.typeof(array).sharding.mesh.axis_types for array in arrays)


def slice_type(array: Array, axis: int, size: int) -> Aval:
    """A slice stays sharded along its axis if it divides evenly."""
    aval = jax.typeof(array)
    shape = (*aval.shape[:axis], size, *aval.shape[axis + 1 :])
    shards = math.prod(aval.sharding.mesh.shape[name] for name in jax.tree.leaves(aval.sharding.spec[axis]))
    sharding = _without(aval.sharding, axis) if size % shards else aval.sharding
    sliced: Aval = aval.update(shape=shape, sharding=sharding)
    return sliced


def unsharded(x: Array, axis: int) -> Array:
    """`x`, whole along `axis`. Explicit axes refuse to slice or merge a sharded one."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, _without(sharding, axis)) if sharding.spec[axis] else x


def sharded_as(x: Array, aval: Aval) -> Array:
    moves = AxisType.Explicit in aval.sharding.mesh.axis_types and jax.typeof(x).sharding != aval.sharding
    return jax.sharding.reshard(x, aval.sharding) if moves else x


def on_mesh_of(other: Array, x: Array) -> Array:
    """`x`, replicated over the Explicit mesh of `other` if it is on none. A carry can gain one as it goes."""
    mesh = jax.typeof(other).sharding.mesh
    if AxisType.Explicit in mesh.axis_types and jax.typeof(x).sharding.mesh.empty:
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
    return x


def sharded_along(x: Array, axis: int, source: Array, source_axis: int) -> Array:
    """Ask the compiler to shard `axis` of `x` over the same Auto axes as `source_axis` of `source`."""
    auto = AxisType.Auto in jax.typeof(source).sharding.mesh.axis_types
    if not auto or x.shape[axis] != source.shape[source_axis]:
        return x
    others = [dim for dim in range(source.ndim) if dim != source_axis]
    line = jnp.any(lax.stop_gradient(source) != 0, others)
    # Shardings propagate through the select, which the compiler only then finds to do nothing.
    return jnp.where(lax.broadcast_in_dim(line, x.shape, [axis]), x, x)


def _without(sharding: NamedSharding, axis: int) -> NamedSharding:
    parts = [None if dim == axis else part for dim, part in enumerate(sharding.spec)]
    return sharding.update(spec=sharding.spec.update(partitions=parts))
