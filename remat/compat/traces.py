"""What a trace or a rule is shown of the arrays, devices and checks behind it.

None of this differs between 0.10 and 0.12. Each goes when JAX documents a way to ask.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import jax
from jax.extend.core import Jaxpr
from jax.interpreters.ad import zeros_like_aval
from jax.interpreters.mlir import LoweringRuleContext
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from remat._types import Array, Aval
from remat.compat.jaxprs import all_eqns


class MappedAxis(Protocol):
    """What one of `batching.fancy_primitive_batchers` is told of the `vmap`."""

    size: int


def lowering_target(context: LoweringRuleContext) -> tuple[set[str], int | None]:
    """A lowering rule's platforms, as `Device.platform` spells them, and its number of devices."""
    platforms = context.platforms or context.module_context.platforms
    device_count = getattr(context.module_context.axis_context, "num_devices", None)
    return {"gpu" if name in ("cuda", "rocm") else name for name in platforms}, device_count


def innermost(array: Array) -> Array:
    """The value under any derivative tracers, which in eager code is a concrete array.

    Were `primal` renamed, nothing would raise: every operand would just seem not to be differentiated.
    """
    while isinstance(array, jax.core.Tracer) and hasattr(array, "primal"):
        array = array.primal
    return array


def committed_sharding(array: Array) -> Sharding | None:
    """The sharding that `jit` must respect. A NumPy array has none, nor has one on the default device."""
    return array.sharding if getattr(array, "committed", False) else None


def is_in_host_memory(aval: Aval) -> bool:
    return getattr(aval, "memory_space", None) is jax.memory.Space.Host


def device_kind_of(mesh: AbstractMesh) -> str | None:
    """A tracer's mesh has no devices, but remembers their kind if it was made from some."""
    return None if mesh.abstract_device is None else str(mesh.abstract_device.device_kind)


def named_meshes(jaxpr: Jaxpr) -> Iterator[Mesh]:
    """The concrete meshes among the parameters of its ops, such as those of a sharding constraint."""
    params = (param for eqn in all_eqns(jaxpr) for param in eqn.params.values())
    parts = (part for param in params for part in (param if isinstance(param, tuple) else (param,)))
    meshes = (part.mesh if isinstance(part, NamedSharding) else part for part in parts)
    return (mesh for mesh in meshes if isinstance(mesh, Mesh))


def needs_checkify(jaxpr: Jaxpr) -> bool:
    """Whether it has a `checkify.check`. A `debug_check` is the same primitive, but compiles to nothing."""
    eqns = all_eqns(jaxpr) if jaxpr.effects else ()
    return any(eqn.primitive.name == "check" and not eqn.params["debug"] for eqn in eqns)


def zeros_like(aval: Aval) -> Array:
    """`zeros_like_aval`, which would drop an Explicit sharding outside `jax.set_mesh`, and fail for keys."""
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.extended):
        return jax.numpy.zeros(aval.shape, aval.dtype)
    if not any(aval.sharding.spec.partitions) or not jax.sharding.get_abstract_mesh().empty:
        return zeros_like_aval(aval)
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return zeros_like_aval(aval)
