"""Which devices each rank has, and moving arrays to them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding, Sharding

from remat._types import Array, DType, PyTree, Shape
from remat.compat.dispatch import is_top_level
from remat.pipeline.schedules import Schedule
from remat.pipeline.schedules.arguments import count
from remat.pipeline.schedules.kinds import KINDS
from remat.placement import ProcessMesh
from remat.trees.marks import is_array, is_key

Devices: TypeAlias = jax.Device | Mesh | ProcessMesh | Sequence[jax.Device | Mesh | ProcessMesh]
_Sources: TypeAlias = dict[jax.Device, tuple[jax.Device, tuple[slice, ...]]]

_SMALL_BUBBLE = 0.125


def meshes_of(devices: Devices) -> list[Mesh]:
    """A mesh for each entry of `devices`. One mesh stands for its slices along the first axis."""
    if isinstance(devices, Mesh | ProcessMesh):
        whole = _as_mesh(devices, 0)
        rest = {"axis_names": whole.axis_names[1:], "axis_types": whole.axis_types[1:]}
        return [Mesh(np.asarray(part), **rest) for part in np.atleast_1d(whole.devices)]
    entries = [devices] if isinstance(devices, jax.Device) else devices
    if not isinstance(entries, Sequence | np.ndarray) or isinstance(entries, str) or not len(entries):
        raise ValueError(
            f"devices={devices!r} names no device. Give a list with a device or a mesh per rank."
        )
    return [_as_mesh(entry, index) for index, entry in enumerate(entries)]


def _as_mesh(entry: jax.Device | Mesh | ProcessMesh, index: int) -> Mesh:
    mesh = entry.jax_mesh if isinstance(entry, ProcessMesh) else entry
    if isinstance(mesh, jax.Device):
        return Mesh(np.array(mesh), ())
    if not isinstance(mesh, Mesh):
        raise TypeError(f"devices[{index}] is {entry!r}. Give a jax.Device, a Mesh or a ProcessMesh.")
    return mesh


def arrange(
    stages: int, schedule: str | Schedule, microbatches: int | str, devices: Devices | None
) -> tuple[Schedule, list[Mesh]]:
    """The schedule for this many stages, and the mesh of each rank. Neighbours share if there are too few."""
    meshes = meshes_of(jax.devices() if devices is None else devices)
    if isinstance(schedule, str):
        usable = len(meshes) if devices is not None else min(len(meshes), max(stages // 2, 1))
        ranks = _ranks(schedule, stages, usable)
        schedule = built(schedule, ranks, microbatches, stages // ranks)
    elif not isinstance(schedule, Schedule):
        raise TypeError(f"schedule={schedule!r} is neither the name of a schedule nor a Schedule.")
    elif is_auto(microbatches):
        raise ValueError(
            'microbatches="auto" goes with the name of a schedule. A Schedule already has its own.'
        )
    elif (schedule.stages, schedule.microbatches) != (stages, count(microbatches, "microbatches")):
        raise ValueError(
            f"The schedule has {schedule.stages} stages and {schedule.microbatches} microbatches, but the "
            f"pipeline has {stages} stages and microbatches={microbatches}. Build one of the same size."
        )
    spreads = len(meshes) < schedule.ranks or (devices is None and jax.process_count() > 1)
    chosen = [rank * len(meshes) // schedule.ranks if spreads else rank for rank in range(schedule.ranks)]
    return schedule, [meshes[index] for index in chosen]


def is_auto(microbatches: int | str) -> bool:
    return isinstance(microbatches, str) and microbatches == "auto"


def built(kind: str, ranks: int, microbatches: int | str, chunks: int | None) -> Schedule:
    """For "auto", the first of 1, 2, 4, ... microbatches per rank whose bubble is small."""
    number = ranks if is_auto(microbatches) else count(microbatches, "microbatches")
    while True:
        schedule = Schedule.build(kind, ranks=ranks, microbatches=number, chunks=chunks)
        if not is_auto(microbatches) or schedule.simulate().bubble <= _SMALL_BUBBLE:
            return schedule
        number *= 2


def _ranks(kind: str, stages: int, meshes: int) -> int:
    chunks = KINDS[kind].chunks if kind in KINDS else 1  # `Schedule.build` refuses an unknown kind.
    if chunks is None:
        return max(ranks for ranks in range(1, meshes + 1) if stages % ranks == 0)
    if stages % chunks:
        raise ValueError(f"{kind!r} puts {chunks} stages on each rank, so it cannot run {stages} stages.")
    return stages // chunks


@functools.lru_cache(maxsize=1024)
def processes_of(mesh: Mesh) -> tuple[int, ...]:
    if jax.process_count() == 1:  # Compile-only devices are numbered by host too, but one process plans all.
        return (0,)
    return tuple(sorted({device.process_index for device in mesh.devices.flat}))


def is_local(mesh: Mesh) -> bool:
    """Whether this process has any of the mesh's devices."""
    return jax.process_index() in processes_of(mesh)


@contextlib.contextmanager
def without_mesh(who: str) -> Iterator[None]:
    """A context in which the caller's mesh does not apply. Refuses to run under a transformation."""
    if not is_top_level():
        raise TypeError(
            f"{who} cannot run under jax.jit, jax.grad or another transformation: it compiles a program "
            "for each stage's devices itself. Call it from plain Python."
        )
    with jax.set_mesh(None), jax.disable_jit(False):
        yield


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, jax.P())


def type_on(array: Array | ShapeDtypeStruct, mesh: Mesh) -> ShapeDtypeStruct:
    """The type that `array` has on `mesh`. It stays split over those of its axes that the mesh has too."""
    aval = jax.typeof(array) if not isinstance(array, ShapeDtypeStruct) else array
    spec = getattr(getattr(array, "sharding", None), "spec", jax.P())
    return _type(aval.shape, aval.dtype, aval.weak_type, mesh, spec)


@functools.lru_cache(maxsize=2**14)
def _type(shape: Shape, dtype: DType, weak: bool, mesh: Mesh, spec: jax.P) -> ShapeDtypeStruct:
    def kept(size: int, axes: PyTree) -> tuple[str, ...] | None:
        names = tuple(name for name in jax.tree.leaves(axes) if name in mesh.axis_names)
        return names if names and size % ways(mesh, names) == 0 else None

    parts = [kept(size, axes) for size, axes in zip(shape, spec, strict=False)]
    while parts and parts[-1] is None:
        parts.pop()
    return ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, jax.P(*parts)), weak_type=weak)


def ways(mesh: Mesh, axes: PyTree) -> int:
    """Into how many parts one entry of a partition spec splits a dimension."""
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(axes))


def put(array: Array | np.ndarray, sharding: Sharding) -> Array:
    """`jax.device_put`, for random keys too. Every host must make these calls, in the same order."""
    if isinstance(array, np.ndarray):
        # On CPU, JAX may take over the buffer as it is, and its owner may refill it while a step runs.
        array = array.copy()
    elif getattr(array, "sharding", None) == sharding:
        return array
    elif is_key(array) and jax.process_count() > 1:
        data = put(jax.random.key_data(array), sharding)  # JAX moves only plain arrays between hosts.
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    elif (
        jax.process_count() > 1
        and getattr(array, "committed", False)
        and _shares_hosts(array.sharding, sharding)
    ):
        return _copied_within_hosts(array, sharding)
    placed: Array = jax.device_put(array, sharding)
    return placed


def _host(device: PyTree) -> int:
    return int(device.process_index)


def _shares_hosts(source: Sharding, target: Sharding) -> bool:
    """Whether these are other devices of the same several hosts, as when each host has the whole pipeline."""
    ours, theirs = ({_host(device) for device in each.device_set} for each in (source, target))
    return len(ours) > 1 and theirs <= ours and source.device_set != target.device_set


def _copied_within_hosts(array: Array, sharding: Sharding) -> Array:
    """JAX does not reshard between such devices, so each shard is copied from one on its own host."""
    if (sources := _local_sources(array.shape, array.sharding, sharding)) is None:
        array = jax.device_put(array, replicated(array.sharding.mesh))  # type: ignore[attr-defined]
        sources = _local_sources(array.shape, array.sharding, sharding) or {}
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    parts = [
        jax.device_put(shards[source][index] if index else shards[source], device)
        for device, (source, index) in sources.items()
        if _host(device) == jax.process_index()
    ]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, parts, dtype=array.dtype)


@functools.lru_cache(maxsize=2**12)
def _local_sources(shape: Shape, source: Sharding, target: Sharding) -> _Sources | None:
    """For each device of `target`, one on its host that has its part, and where. None if one has none."""
    held = {
        (_host(device), str(index)): device for device, index in source.devices_indices_map(shape).items()
    }
    whole = str((slice(None),) * len(shape))
    found: _Sources = {}
    for device, index in target.devices_indices_map(shape).items():
        if same := held.get((_host(device), str(index))):
            found[device] = same, ()
        elif full := held.get((_host(device), whole)):
            found[device] = full, index
        else:
            return None
    return found


def moved(tree: PyTree, mesh: Mesh) -> PyTree:
    """`tree` with its arrays on `mesh`. Those that are there already are not copied."""

    def move(leaf: PyTree) -> PyTree:
        if not is_array(leaf):
            return leaf
        shape = type_on(leaf, mesh)
        return shape if isinstance(leaf, ShapeDtypeStruct) else put(leaf, shape.sharding)

    return jax.tree.map(move, tree)


def keep_freed_memory(meshes: Sequence[Mesh]) -> None:
    """Stop glibc from returning a microbatch's buffers to the system, only to fault them in for the next.

    On CPU that costs up to a third of a forward pass. glibc keeps twice the largest block that it has seen
    freed, up to 64 MiB in all, so it is enough to free one. The block is never touched.
    """
    if any(mesh.devices.flat[0].platform == "cpu" for mesh in meshes):
        np.empty(31 * 2**20, np.uint8)


def stand_in(shape: ShapeDtypeStruct) -> Array:
    """An array that this process does not compute. Array shards that it has here are zero."""
    if is_key(shape):
        data = jax.eval_shape(jax.random.key_data, shape)
        raw = stand_in(ShapeDtypeStruct(data.shape, data.dtype, sharding=shape.sharding))
        return jax.random.wrap_key_data(raw, dtype=shape.dtype)
    local = shape.sharding.addressable_devices
    part = shape.sharding.shard_shape(shape.shape)
    shards = [jax.device_put(np.zeros(part, shape.dtype), device) for device in local]
    return jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, shards, dtype=shape.dtype)
