"""Keeping track of Explicit and manual mesh axes, which are part of an array's type."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def zeros_of(aval: Any) -> Any:
    zeros = sharded_as(jnp.zeros(aval.shape, aval.dtype), aval)
    varying = tuple(aval.manual_axis_type.varying)
    return lax.pcast(zeros, varying, to="varying") if varying else zeros


def zeros_leave_mesh(aval: Any, arrays: Iterable[Any]) -> bool:
    """Whether JAX would make a zero tangent of this type on no mesh, though `arrays` are on an Explicit one.

    A loop that carries such zeros fails under `vmap` over an Explicit axis.
    """
    if any(aval.sharding.spec) or not jax.sharding.get_abstract_mesh().empty:
        return False
    return any(AxisType.Explicit in jax.typeof(array).sharding.mesh.axis_types for array in arrays)


def slice_type(array: Any, axis: int, size: int) -> Any:
    """A slice stays sharded along its axis if it divides evenly."""
    aval = jax.typeof(array)
    shape = (*aval.shape[:axis], size, *aval.shape[axis + 1 :])
    shards = math.prod(aval.sharding.mesh.shape[name] for name in jax.tree.leaves(aval.sharding.spec[axis]))
    return aval.update(
        shape=shape, sharding=_without(aval.sharding, axis) if size % shards else aval.sharding
    )


def unsharded(x: Any, axis: int) -> Any:
    """`x`, whole along `axis`. Explicit axes refuse to slice or merge a sharded one."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, _without(sharding, axis)) if sharding.spec[axis] else x


def sharded_as(x: Any, aval: Any) -> Any:
    explicit = AxisType.Explicit in aval.sharding.mesh.axis_types
    return (
        jax.sharding.reshard(x, aval.sharding) if explicit and jax.typeof(x).sharding != aval.sharding else x
    )


def on_mesh_of(other: Any, x: Any) -> Any:
    """`x`, replicated over the Explicit mesh of `other` if it is on none. A carry can gain one as it goes."""
    mesh = jax.typeof(other).sharding.mesh
    if AxisType.Explicit in mesh.axis_types and jax.typeof(x).sharding.mesh.empty:
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
    return x


def sharded_along(x: Any, axis: int, source: Any, source_axis: int) -> Any:
    """Ask the compiler to shard `axis` of `x` over the same Auto axes as `source_axis` of `source`."""
    auto = AxisType.Auto in jax.typeof(source).sharding.mesh.axis_types
    if not auto or x.shape[axis] != source.shape[source_axis]:
        return x
    others = [dim for dim in range(source.ndim) if dim != source_axis]
    line = jnp.any(lax.stop_gradient(source) != 0, others)
    # Shardings propagate through the select, which the compiler only then finds to do nothing.
    return jnp.where(lax.broadcast_in_dim(line, x.shape, [axis]), x, x)


def _without(sharding: Any, axis: int) -> Any:
    parts = [None if dim == axis else part for dim, part in enumerate(sharding.spec)]
    return sharding.update(spec=sharding.spec.update(partitions=parts))
