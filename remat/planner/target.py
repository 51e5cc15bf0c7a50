"""The devices that a call's arrays are on, as far as a trace can see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from remat.graph.shards import Split


def innermost(array: Any) -> Any:
    """The value under any derivative tracers, which in eager code is a concrete array."""
    while isinstance(array, jax.core.Tracer) and hasattr(array, "primal"):
        array = array.primal
    return array


def is_differentiated(array: Any) -> bool:
    return innermost(array) is not array


def is_ref(array: Any) -> bool:
    return isinstance(jax.typeof(array), jax.ref.AbstractRef)


def is_batched(array: Any) -> bool:
    inner = innermost(array)
    return isinstance(inner, jax.core.Tracer) and getattr(inner, "batch_dim", None) is not None


def is_hidden(array: Any) -> bool:
    """Whether `array` is a tracer whose type may not show all of its sharding."""
    inner = innermost(array)
    return isinstance(inner, jax.core.Tracer) and not jax.typeof(inner).sharding.mesh.are_all_axes_explicit


def hidden_mesh(arrays: Sequence[Any]) -> Any | None:
    """The mesh of a traced array whose split over Auto axes only the compiler knows."""
    for array in map(innermost, arrays):
        if isinstance(array, jax.core.Tracer):
            mesh = jax.typeof(array).sharding.mesh
            if any(
                kind == AxisType.Auto and n > 1
                for kind, n in zip(mesh.axis_types, mesh.axis_sizes, strict=True)
            ):
                return mesh
    return None


def struct_of(array: Any) -> jax.ShapeDtypeStruct:
    """`array` as the compiler would get it. For a tracer, the mesh is abstract."""
    array = innermost(array)
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    aval = jax.typeof(array)
    if isinstance(array, jax.core.Tracer):
        sharding = None if aval.sharding.mesh.empty else aval.sharding
    else:
        sharding = array.sharding if getattr(array, "committed", False) else None
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type, is_ref=is_ref(array)
    )


def mesh_of(structs: Sequence[jax.ShapeDtypeStruct]) -> Any | None:
    return next((s.sharding.mesh for s in structs if isinstance(s.sharding, NamedSharding)), None)


def with_split(struct: jax.ShapeDtypeStruct, mesh: Any, split: Split) -> jax.ShapeDtypeStruct:
    spec = jax.P(*(tuple(name for name, _ in axes) or None for axes in split))
    return _placed(struct, NamedSharding(mesh, spec))


def compilable(structs: Sequence[jax.ShapeDtypeStruct]) -> list[jax.ShapeDtypeStruct]:
    """`structs` with this process's devices in each abstract mesh, unless `jax.set_mesh` supplies them."""
    if not jax.sharding.get_abstract_mesh().empty:
        return list(structs)
    meshes = [s.sharding.mesh for s in structs if isinstance(s.sharding, NamedSharding)]
    known = {mesh.abstract_mesh: mesh for mesh in meshes if isinstance(mesh, Mesh)}

    def placed(struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = struct.sharding
        if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
            return struct
        mesh = known.get(sharding.mesh) or _concrete(sharding.mesh)
        return _placed(struct, NamedSharding(mesh, sharding.spec))

    return list(map(placed, structs))


def device_kind(structs: Sequence[jax.ShapeDtypeStruct]) -> str | None:
    """The kind of device that the arrays are committed to, if any is."""
    for sharding in (struct.sharding for struct in structs if struct.sharding is not None):
        if not isinstance(mesh := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return str(next(iter(sharding.device_set)).device_kind)
        if mesh.abstract_device is not None:
            return str(mesh.abstract_device.device_kind)
    return None


def default_device_kind() -> str:
    chosen = jax.config.values["jax_default_device"]
    device = chosen if hasattr(chosen, "device_kind") else jax.local_devices(backend=chosen)[0]
    return str(device.device_kind)


def _placed(struct: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return cast(jax.ShapeDtypeStruct, struct.update(sharding=sharding))


def _concrete(mesh: Any) -> Mesh:
    kind = mesh.abstract_device and mesh.abstract_device.device_kind
    present = dict.fromkeys((*jax.devices(), *jax.devices("cpu")))
    devices = [device for device in present if kind in (None, device.device_kind)]
    if len(devices) < mesh.size:
        raise ValueError(
            f"The traced arguments are on {mesh.size} devices of kind {kind!r}, which this process does not "
            "have, so remat needs example arguments. Pass them to .plan_for(*args) or remat.plan before "
            "jit."
        )
    return Mesh(np.array(devices[: mesh.size]).reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
