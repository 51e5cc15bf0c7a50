"""The devices that a call's arrays are on, as far as a trace can see them.

Memory depends on the device and on how each array is split, and a call shows these in different degrees:

    an array or a ShapeDtypeStruct    its devices and its split
    a tracer on Explicit axes         the kind and number of its devices, and its split
    a tracer on Auto axes             the same, but its split is *hidden*: only the compiler knows it
    a tracer with no mesh             nothing

What is hidden is taken from example arguments that the same program was planned for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from remat._types import Array
from remat.compat.traces import committed_sharding, device_kind_of, innermost, is_in_host_memory, named_meshes
from remat.graph.partitions import Partition, partition_of, spec_of
from remat.targets.target import CompilerOptions, Target, default_device, find_devices


def is_differentiated(array: Array) -> bool:
    return innermost(array) is not array


def is_ref(array: Array) -> bool:
    return isinstance(jax.typeof(array), jax.ref.AbstractRef)


def is_hidden(array: Array) -> bool:
    """Whether `array` is a tracer whose type may not show all of its sharding."""
    inner = innermost(array)
    return isinstance(inner, jax.core.Tracer) and not jax.typeof(inner).sharding.mesh.are_all_axes_explicit


def hidden_mesh(arrays: Sequence[Array]) -> AbstractMesh | None:
    """The mesh of a traced array whose split over Auto axes only the compiler knows."""
    meshes = (jax.typeof(x).sharding.mesh for x in map(innermost, arrays) if isinstance(x, jax.core.Tracer))
    return next(filter(_has_auto_split, meshes), None)


def is_staged(arrays: Sequence[Array]) -> bool:
    """Whether a call is being traced to be compiled, and not run op by op."""
    return any(isinstance(innermost(array), jax.core.Tracer) for array in arrays)


def struct_of(array: Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """`array` as the compiler would get it. For a tracer, the mesh is abstract."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    aval = jax.typeof(array := innermost(array))
    if not isinstance(array, jax.core.Tracer):
        sharding = committed_sharding(array)
    elif aval.sharding.mesh.empty:
        sharding = None
    else:
        sharding = aval.sharding.with_memory_kind("pinned_host") if is_in_host_memory(aval) else aval.sharding
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type, is_ref=is_ref(array)
    )


def placed_on(device: jax.Device, array: Array, path: str) -> jax.ShapeDtypeStruct:
    """`array`'s type on one device, in a mesh, so that even a trace shows which kind of device that is."""
    struct = struct_of(array)
    if struct.sharding is None or struct.sharding.num_devices == 1:
        return with_split(struct, Mesh(np.array([device]), ("device",)), ((),) * struct.ndim)
    raise ValueError(
        f"device= is for one device, but {path} is sharded over {struct.sharding.num_devices}. Leave it out, "
        "and make the arguments' Mesh from remat.devices(name, count)."
    )


def mesh_of(structs: Sequence[jax.ShapeDtypeStruct]) -> Mesh | AbstractMesh | None:
    return next((s.sharding.mesh for s in structs if isinstance(s.sharding, NamedSharding)), None)


def with_split(
    struct: jax.ShapeDtypeStruct, mesh: Mesh | AbstractMesh, split: Partition
) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(mesh, spec_of(split, struct.shape))
    return _placed(struct, sharding.with_memory_kind("pinned_host") if is_on_host(struct) else sharding)


def pinned(array: Array, struct: jax.ShapeDtypeStruct) -> Array:
    """`array`, split over Auto axes as `struct` is. The compiler goes by that, which a trace hides."""
    sharding = struct.sharding
    if not isinstance(sharding, NamedSharding) or struct.is_ref or is_on_host(struct):
        return array
    if not _has_auto_split(mesh := sharding.mesh.abstract_mesh):
        return array
    whole = partition_of(sharding, struct.ndim)
    split = tuple(tuple(axis for axis in axes if axis[0] in mesh.auto_axes) for axes in whole)
    wanted = NamedSharding(mesh, spec_of(split, struct.shape))
    # Its gradient stays free. Held to the same split, it can take far more memory.
    pin: jax.custom_jvp[Array] = jax.custom_jvp(lambda x: jax.lax.with_sharding_constraint(x, wanted))
    pin.defjvp(lambda primals, tangents: (pin(*primals), tangents[0]))
    return pin(array)


def is_on_host(struct: jax.ShapeDtypeStruct) -> bool:
    return struct.sharding is not None and struct.sharding.memory_kind == "pinned_host"


def target_of(
    structs: Sequence[jax.ShapeDtypeStruct],
    jaxpr: Jaxpr,
    examples: Sequence[jax.Device],
    options: CompilerOptions,
) -> Target:
    """The devices of the arrays. A trace shows at most their kind and number, so then others stand in."""
    for sharding in (struct.sharding for struct in structs if struct.sharding is not None):
        if not isinstance(mesh := getattr(sharding, "mesh", None), AbstractMesh):
            return Target.of(tuple(sharding.device_set if mesh is None else mesh.devices.flat), options)
    if (mesh := mesh_of(structs) or jax.sharding.get_abstract_mesh()).empty:
        return Target.of(examples[:1] or [default_device()], options)
    kind = device_kind_of(mesh.abstract_mesh) or str((*examples, default_device())[0].device_kind)
    # JAX refuses arguments on other devices, or in another order, than a mesh that the function names.
    named = (tuple(m.devices.flat) for m in named_meshes(jaxpr) if m.size == mesh.size)
    return Target(kind, next(named, ()) or find_devices(kind, mesh.size, examples), options)


def compilable(structs: Sequence[jax.ShapeDtypeStruct], target: Target) -> list[jax.ShapeDtypeStruct]:
    """`structs` with the target's devices in each abstract mesh, unless `jax.set_mesh` supplies them."""

    def placed(struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if not isinstance(sharding := struct.sharding, NamedSharding):
            # A trace shows no such sharding, so without it an example lowers to the same text as a trace.
            return struct if is_on_host(struct) or struct.format.layout else _placed(struct, None)
        if isinstance(mesh := sharding.mesh, Mesh) or not jax.sharding.get_abstract_mesh().empty:
            return struct
        if len(target.devices) != mesh.size:
            raise ValueError(
                f"The traced arguments are on {mesh.size} devices of kind {target.kind!r}, which this "
                "process does not have, so remat needs example arguments. Pass them to .plan_for(*args) or "
                "remat.plan before jit."
            )
        concrete = Mesh(np.array(target.devices).reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
        return _placed(struct, sharding.update(mesh=concrete))

    return list(map(placed, structs))


def _has_auto_split(mesh: AbstractMesh) -> bool:
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _placed(struct: jax.ShapeDtypeStruct, sharding: NamedSharding | None) -> jax.ShapeDtypeStruct:
    return cast(jax.ShapeDtypeStruct, struct.update(sharding=sharding))
