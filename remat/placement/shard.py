"""`shard_tensor`: put arrays on a mesh."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from remat._types import Array, PyTree, Shape
from remat.placement.mesh import AnyMesh, ProcessMesh, as_process_mesh, on_platform
from remat.placement.placements import DistAttr, Placement, Replicate, Shard
from remat.trees.containers import map_leaves
from remat.trees.frozen_arrays import unmarked
from remat.trees.marks import frozen, is_array, is_frozen
from remat.trees.ties import KeyPath

_Placeable: TypeAlias = Array | np.ndarray | np.generic | jax.ShapeDtypeStruct


def shard_tensor(
    data: PyTree,
    mesh: AnyMesh,
    placements: Sequence[Placement] | Callable[[KeyPath, Array], Sequence[Placement]],
    dtype: DTypeLike | None = None,
    place: str | None = None,
    stop_gradient: bool | None = None,
) -> PyTree:
    """Put an array, a list of numbers, or every array of a pytree on `mesh`. It is differentiable.

    `placements` has one entry for each mesh axis, and a short list is padded with `Replicate()`. It may
    also be a function of a leaf's key path and the leaf. `dtype` casts, and `place` picks the platform.
    `stop_gradient` freezes the result if True and thaws it if False. Inside `jit` the placement is a
    constraint on the compiler, and a `ShapeDtypeStruct` just gains a sharding.

    >>> mesh = ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
    >>> x = shard_tensor(np.ones((4, 6)), mesh, [Replicate(), Shard(-1)])
    >>> x.addressable_shards[0].data.shape
    (4, 3)
    """
    grid = as_process_mesh(mesh) if place is None else on_platform(as_process_mesh(mesh), place)
    dtype = _checked_dtype(dtype)
    if stop_gradient not in (None, True, False):
        raise TypeError(f"stop_gradient must be True, False or None; got {stop_gradient!r}.")

    def shard(path: KeyPath, leaf: PyTree) -> PyTree:
        where = f"data{jax.tree_util.keystr(path)}"
        array = _as_array(unmarked(leaf), where, alone=not path)
        if not is_array(array):
            return leaf
        wanted = placements(path, array) if callable(placements) else placements
        placed = _put(_fitting(_cast(array, dtype), where), _attr(wanted, grid, array.shape, where).sharding)
        return frozen(placed) if stop_gradient or (stop_gradient is None and is_frozen(leaf)) else placed

    if _is_numbers(data):
        return shard((), data)
    return map_leaves(shard, data, lambda x: is_frozen(x) or (isinstance(x, list) and _is_numbers(x)))


def _attr(placements: Sequence[Placement], mesh: ProcessMesh, shape: Shape, where: str) -> DistAttr:
    if not isinstance(placements, list | tuple) or not all(
        isinstance(p, Shard | Replicate) for p in placements
    ):
        raise TypeError(
            f"The placements of {where} must be a list with Shard(dim) or Replicate() for each mesh axis; "
            f"got {placements!r}."
        )
    if len(placements) > mesh.ndim:
        raise ValueError(
            f"{where} has {len(placements)} placements, but there is one for each mesh axis, and the mesh "
            f"has only {mesh.dim_names}."
        )
    axes: list[tuple[str, ...]] = [() for _ in shape]
    for name, placement in zip(mesh.dim_names, placements, strict=False):
        if isinstance(placement, Shard):
            if not -len(shape) <= placement.dim < len(shape):
                raise ValueError(
                    f"{where} has shape {shape}, so it has no dimension {placement.dim} for mesh axis "
                    f"{name!r} to shard. For a pytree, placements can be a function of the path and the leaf."
                )
            axes[placement.dim] += (name,)
    for dim, names in enumerate(axes):
        if shape[dim] % (parts := math.prod(map(mesh.get_dim_size, names))):
            raise ValueError(
                f"{where} has shape {shape}, and its dimension {dim}, of size {shape[dim]}, is not divisible "
                f"by {parts}, the size of mesh axis {' times '.join(map(repr, names))}. "
                "Pad it, or replicate it."
            )
    while axes and not axes[-1]:  # as JAX spells its results, so that feeding one back hits jit's cache
        axes.pop()
    return DistAttr(mesh, axes)


def _put(array: _Placeable, sharding: NamedSharding) -> PyTree:
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=array.weak_type)
    if not isinstance(sharding.mesh, Mesh):
        return jax.sharding.reshard(array, sharding)
    # On CPU, JAX may take over a NumPy buffer as it is, and its owner may refill it.
    placed = jax.device_put(array.copy() if isinstance(array, np.ndarray) else array, sharding)
    if not isinstance(placed, jax.core.Tracer) or placed.to_concrete_value() is not None:
        return placed
    # Inside jit, `device_put` sets the type but does not bind the compiler.
    if AxisType.Explicit in sharding.mesh.axis_types:
        placed = jax.sharding.reshard(placed, _over(AxisType.Explicit, sharding))
    if AxisType.Auto in sharding.mesh.axis_types:
        placed = jax.lax.with_sharding_constraint(placed, _over(AxisType.Auto, sharding))
    return placed


def _over(kind: AxisType, sharding: NamedSharding) -> NamedSharding:
    """The part of `sharding` that is over mesh axes of one type."""
    mesh = sharding.mesh
    chosen = {name for name, its in zip(mesh.axis_names, mesh.axis_types, strict=True) if its == kind}
    specs = (
        tuple(name for name in jax.tree.leaves(spec) if name in chosen) or None for spec in sharding.spec
    )
    return NamedSharding(mesh, PartitionSpec(*specs))


def _cast(array: _Placeable, dtype: DTypeLike | None) -> _Placeable:
    if dtype is None or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, dtype)
    return array.astype(dtype)


def _fitting(array: _Placeable, where: str) -> _Placeable:
    """Without x64, JAX would wrap a 64-bit integer round in silence."""
    if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "iu":
        usable = jax.dtypes.canonicalize_dtype(array.dtype)
        if usable != array.dtype and (array.astype(usable) != array).any():
            raise ValueError(
                f"{where} has integers that do not fit in {usable}. "
                "Call jax.config.update('jax_enable_x64', True), or give a dtype to cast them to."
            )
    return array


def _checked_dtype(dtype: DTypeLike | None) -> DTypeLike | None:
    if dtype is None:
        return None
    usable = jax.dtypes.canonicalize_dtype(dtype)
    if usable != jnp.dtype(dtype) and not any(dtype is plain for plain in (int, float, complex)):
        raise ValueError(
            f"dtype={jnp.dtype(dtype).name} needs JAX's x64 mode, or the result would be {usable}. "
            f"Call jax.config.update('jax_enable_x64', True), or ask for {usable}."
        )
    return usable


def _as_array(leaf: PyTree, where: str, *, alone: bool) -> PyTree:
    """Lists of numbers become arrays. A bare number does only when alone, since modules hold settings."""
    if _is_numbers(leaf) and (alone or isinstance(leaf, list)):
        try:
            leaf = np.asarray(leaf)
        except ValueError:
            raise ValueError(f"{where} is a ragged list: its rows differ in length.") from None
    if alone and not is_array(leaf):
        raise TypeError(f"shard_tensor takes arrays, lists of numbers and pytrees of them; got {leaf!r:.80}.")
    return leaf


def _is_numbers(node: PyTree) -> bool:
    if type(node) in (list, tuple):
        return bool(node) and all(map(_is_numbers, node))
    return isinstance(node, numbers.Number | np.bool_)
