"""`ProcessMesh`: a grid of device indices with named axes."""

from __future__ import annotations

import functools
import math
import numbers
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class _Grid:
    """Everything that tells two meshes apart."""

    shape: tuple[int, ...]
    ids: tuple[int, ...] | None  # None for the mesh of a tracer, whose devices JAX hides
    names: tuple[str, ...]
    types: tuple[AxisType, ...]
    pool: tuple[jax.Device, ...] | None = None  # the devices that `ids` index; None for `jax.devices()`


@jax.tree_util.register_static
@dataclass(init=False, repr=False, unsafe_hash=True, slots=True)
class ProcessMesh:
    """A grid of indices into `jax.devices()`, in any order, with a name for each axis.

    Building one touches no device. It is a pytree without leaves, so a jitted function can take or
    return it. Two are equal when their shapes, devices, names and axis types are. `ids` may also be a
    `jax.sharding.Mesh`, and `mesh=` is Paddle's name for it.

    >>> mesh = ProcessMesh([[2, 4, 5], [0, 1, 3]], ["data", "model"])
    >>> mesh.shape, mesh.process_ids
    ([2, 3], [2, 4, 5, 0, 1, 3])
    >>> mesh[1], mesh["data"]
    (ProcessMesh([0, 1, 3], ['model']), ProcessMesh([2, 0], ['data']))
    """

    _grid: _Grid

    def __init__(
        self,
        ids: ArrayLike | Mesh | AbstractMesh | _Grid | None = None,
        dim_names: Sequence[str] | None = None,
        *,
        axis_types: AxisType | Sequence[AxisType] | None = None,
        mesh: ArrayLike | None = None,
    ) -> None:
        if (ids is None) == (mesh is None):
            raise TypeError("Give the device indices once, as in ProcessMesh([[0, 1], [2, 3]], ['x', 'y']).")
        grid = ids if isinstance(ids, _Grid) else _grid_of(mesh if ids is None else ids)
        if dim_names is not None:
            grid = replace(grid, names=_checked_names(dim_names, len(grid.shape)))
        if axis_types is not None:
            grid = replace(grid, types=_checked_types(axis_types, len(grid.shape)))
        self._grid = grid

    @property
    def shape(self) -> list[int]:
        return list(self._grid.shape)

    @property
    def ndim(self) -> int:
        return len(self._grid.shape)

    @property
    def size(self) -> int:
        return math.prod(self._grid.shape)

    @property
    def dim_names(self) -> list[str]:
        return list(self._grid.names)

    @property
    def axis_types(self) -> tuple[AxisType, ...]:
        return self._grid.types

    @property
    def process_ids(self) -> list[int]:
        """The device indices, in row-major order."""
        if self._grid.ids is None:
            raise ValueError(
                f"{self!r} is the mesh of a traced array, and JAX hides its devices while tracing. "
                "Pass the ProcessMesh to the function as an argument."
            )
        return list(self._grid.ids)

    @property
    def mesh(self) -> np.ndarray:
        """The device indices, as an array of the mesh's shape."""
        return np.reshape(self.process_ids, self._grid.shape)

    @property
    def jax_mesh(self) -> Mesh | AbstractMesh:
        """The same grid as a `jax.sharding.Mesh`. This is what first looks for the devices."""
        if self._grid.ids is None:
            return AbstractMesh(self._grid.shape, self._grid.names, axis_types=self._grid.types)
        pool = self._grid.pool or jax.devices()
        if (highest := max(self._grid.ids)) >= len(pool):
            raise ValueError(
                f"{self!r} uses device {highest}, but JAX sees only {len(pool)} {pool[0].platform} "
                f"device(s). For more CPU devices, call jax.config.update('jax_num_cpu_devices', "
                f"{highest + 1}) before any other JAX call, or set "
                f"XLA_FLAGS=--xla_force_host_platform_device_count={highest + 1}."
            )
        devices = np.reshape([pool[index] for index in self._grid.ids], self._grid.shape)
        return Mesh(devices, self._grid.names, axis_types=self._grid.types)

    def get_dim_size(self, dim: str | int) -> int:
        """The length of an axis, given by name or by position."""
        return self._grid.shape[self._axis(dim) if isinstance(dim, str) else dim]

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> ProcessMesh:
        """The mesh with that axis moved to the front, or the slice at `index` along it."""
        moved = self[dim_name, *(name for name in self._grid.names if name != dim_name)]
        return moved if index is None else moved[index]

    def get_submesh_with_dim(self, dim_name: str, process_id: int | None = None) -> ProcessMesh:
        """The line along that axis through `process_id`, by default through the mesh's first device.

        Paddle takes the calling rank's line, but one JAX process has many devices.

        >>> ProcessMesh(mesh=[[0, 1], [2, 3]], dim_names=["x", "y"]).get_submesh_with_dim("x", 3)
        ProcessMesh([1, 3], ['x'])
        """
        if process_id is not None and process_id not in self:
            raise ValueError(f"{self!r} has no device {process_id}.")
        position = 0 if process_id is None else self.process_ids.index(process_id)
        index: list[int | slice] = [*map(int, np.unravel_index(position, self.shape))]
        index[self._axis(dim_name)] = slice(None)
        return self[tuple(index)]

    def __getitem__(self, index: int | slice | str | tuple[int | slice | str, ...]) -> ProcessMesh:
        """A sub-mesh. Integers and slices index as in NumPy; names keep those axes, at 0 on the others."""
        parts: tuple[Any, ...] = index if isinstance(index, tuple) else (index,)
        if parts and all(isinstance(part, str) for part in parts):
            kept = [self._axis(name) for name in _checked_names(parts, len(parts))]
            moved = np.moveaxis(self.mesh, kept, range(len(kept)))
            ids = moved.reshape(*moved.shape[: len(kept)], -1)[..., 0]
        elif all(isinstance(part, numbers.Integral | slice) for part in parts):
            ids = self.mesh[parts]
            kept = [axis for axis in range(self.ndim) if axis >= len(parts) or isinstance(parts[axis], slice)]
        else:
            raise TypeError(f"Index a ProcessMesh with integers and slices, or with names; got {index!r}.")
        grid = replace(_grid_of(np.atleast_1d(ids)), pool=self._grid.pool)
        if kept:
            names, types = zip(*((self.dim_names[axis], self.axis_types[axis]) for axis in kept), strict=True)
            grid = replace(grid, names=names, types=types)
        return ProcessMesh(grid)

    def __contains__(self, process_id: object) -> bool:
        return process_id in self.process_ids

    def _axis(self, name: str) -> int:
        if name not in self._grid.names:
            raise ValueError(f"The mesh has no axis named {name!r}; its axes are {self.dim_names}.")
        return self._grid.names.index(name)

    def __repr__(self) -> str:
        ids = f"<shape {self.shape}>" if self._grid.ids is None else self.mesh.tolist()
        types = "" if set(self.axis_types) == {AxisType.Auto} else f", axis_types={self.axis_types}"
        return f"ProcessMesh({ids}, {self.dim_names}{types})"


AnyMesh: TypeAlias = ProcessMesh | Mesh | AbstractMesh


def as_process_mesh(mesh: AnyMesh) -> ProcessMesh:
    """`mesh` as a `ProcessMesh`, whichever kind of mesh it is."""
    if isinstance(mesh, ProcessMesh):
        return mesh
    if isinstance(mesh, Mesh | AbstractMesh):
        return ProcessMesh(mesh)
    raise ValueError(
        "The mesh must be an instance of remat.ProcessMesh or jax.sharding.Mesh, but it is a "
        f"{type(mesh).__name__}. Wrap device indices in remat.ProcessMesh(...)."
    )


def on_platform(mesh: ProcessMesh, place: str | jax.Device) -> ProcessMesh:
    """The same indices, into the devices of the platform that `place` names."""
    if isinstance(place, jax.Device):
        return ProcessMesh(replace(mesh._grid, pool=_unless_default(place.client.devices())))
    platform, colon, index = place.lower().partition(":") if isinstance(place, str) else ("", "", "")
    if not platform.isalpha() or (colon and not index.isdecimal()):
        raise ValueError(f"place={place!r} names no platform. Give 'cpu', 'gpu', 'gpu:0' or 'tpu'.")
    try:
        pool = jax.devices(platform)
    except RuntimeError as error:
        raise ValueError(
            f"place={place!r} is not available: JAX has no {platform} devices here, and is running on "
            f"{jax.default_backend()}. Leave `place` out, or install JAX for that platform."
        ) from error
    if index and int(index) >= len(pool):
        raise ValueError(f"place={place!r} is not available: JAX sees only {len(pool)} {platform} device(s).")
    return ProcessMesh(replace(mesh._grid, pool=_unless_default(pool)))


def _grid_of(ids: ArrayLike | Mesh | AbstractMesh | None) -> _Grid:
    if isinstance(ids, Mesh | AbstractMesh):
        return _grid_of_mesh(ids)
    try:
        array = np.asarray(ids)
    except jax.errors.TracerArrayConversionError:
        raise ValueError("The mesh's ids are traced values. Give them as a list or a NumPy array.") from None
    except ValueError:
        raise ValueError(f"The mesh's ids are ragged: the rows of {ids!r} differ in length.") from None
    if array.size == 0:
        raise ValueError(f"A mesh needs at least one device, but its ids are {ids!r}.")
    if array.ndim == 0 or array.dtype.kind not in "iu":
        raise ValueError(
            f"The mesh's ids must be a nested list or an array of integers, but they are {ids!r}."
        )
    flat = tuple(array.ravel().tolist())
    if min(flat) < 0:
        raise ValueError(f"The mesh's ids index jax.devices(), so they cannot be negative; got {min(flat)}.")
    if repeated := _repeated(flat):
        raise ValueError(f"The mesh's ids must be unique, but {repeated} are repeated.")
    names = tuple(f"d{axis}" for axis in range(array.ndim))
    return _Grid(array.shape, flat, names, (AxisType.Auto,) * array.ndim)


@functools.lru_cache(maxsize=64)
def _grid_of_mesh(mesh: Mesh | AbstractMesh) -> _Grid:
    if mesh.empty:
        raise ValueError("A mesh needs at least one axis, but this jax.sharding.Mesh is empty.")
    grid = _Grid(tuple(mesh.axis_sizes), None, tuple(mesh.axis_names), tuple(mesh.axis_types))
    if isinstance(mesh, AbstractMesh):
        return grid
    pool = mesh.devices.flat[0].client.devices()
    position = {device: index for index, device in enumerate(pool)}
    return replace(grid, ids=tuple(position[d] for d in mesh.devices.flat), pool=_unless_default(pool))


def _unless_default(pool: list[jax.Device]) -> tuple[jax.Device, ...] | None:
    return None if pool == jax.devices() else tuple(pool)


def _checked_names(names: Sequence[str], ndim: int) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"dim_names must be a list of non-empty strings, such as ['x']; got {names!r}.")
    if len(names) != ndim:
        raise ValueError(f"dim_names has {len(names)} name(s), {list(names)}, but the mesh has {ndim} axes.")
    if repeated := _repeated(names):
        raise ValueError(f"dim_names must be unique, but {repeated} are repeated.")
    return tuple(names)


def _checked_types(types: AxisType | Sequence[AxisType], ndim: int) -> tuple[AxisType, ...]:
    each = (types,) * ndim if isinstance(types, AxisType) else types
    if not isinstance(each, list | tuple) or [type(kind) for kind in each] != [AxisType] * ndim:
        raise ValueError(
            f"axis_types must be one jax.sharding.AxisType, or {ndim}, one for each axis; got {types!r}."
        )
    return tuple(each)


def _repeated(items: Sequence[Hashable]) -> list[Hashable]:
    return [item for item, count in Counter(items).items() if count > 1]
