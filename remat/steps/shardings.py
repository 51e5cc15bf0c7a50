"""Where a call's arrays are, and how the operands of its losses are split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding, Sharding

from remat._types import Array, PyTree, Shape
from remat.compat.dispatch import is_top_level
from remat.graph.ir import flatten, is_call_or_checkpoint
from remat.graph.partitions import Partition, body_splits, partition_of, splits
from remat.graph.toolkit import bodies_of
from remat.planner.enclosing import MarkedLoss, label
from remat.planner.trace.operands import compilable, is_hidden, mesh_of, struct_of, target_of, with_split


def each_leaf(option: PyTree, tree: PyTree) -> list[PyTree]:
    """`in_shardings` or `out_shardings`, which may be a prefix of `tree`, for each of its leaves."""
    parts = by_prefix(option, tree.unflatten(range(tree.num_leaves)))
    return [entry for entry, part in parts for _ in jax.tree.leaves(part)]


def by_prefix(option: PyTree, tree: PyTree) -> list[tuple[PyTree, PyTree]]:
    """Each entry of a prefix, in which None is one too, with the part of `tree` that it stands for."""
    pairs: list[tuple[PyTree, PyTree]] = []
    jax.tree.map(lambda *pair: pairs.append(pair), option, tree, is_leaf=lambda x: x is None)
    return pairs


def as_asked(struct: jax.ShapeDtypeStruct, entry: PyTree) -> jax.ShapeDtypeStruct:
    """`struct`, with the sharding that an entry of `in_shardings` or `out_shardings` gives it."""
    if isinstance(entry, jax.P):
        entry = NamedSharding(jax.sharding.get_abstract_mesh(), entry)
    sharding = getattr(entry, "sharding", entry)  # A `Format` holds one.
    return sharded(struct, sharding) if isinstance(sharding, Sharding) else struct


def sharded(struct: jax.ShapeDtypeStruct, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    """A new one, since `struct.update` would keep the memory space of the old sharding in its type."""
    return jax.ShapeDtypeStruct(
        struct.shape, struct.dtype, sharding=sharding, weak_type=struct.weak_type, is_ref=struct.is_ref
    )


def type_of(leaf: PyTree) -> jax.ShapeDtypeStruct:
    """A leaf as the compiler gets it. A tracer's hidden split is taken as none, to be on the safe side."""
    struct = struct_of(leaf)
    if not isinstance(leaf, jax.core.Tracer) or struct.sharding is None:
        return struct
    if is_hidden(leaf):
        return sharded(struct, None)
    return compilable([struct], target_of([struct], jax.make_jaxpr(tuple)(), (), ()))[0]


def concrete_mesh(structs: Sequence[jax.ShapeDtypeStruct], devices: Sequence[jax.Device]) -> Mesh:
    mesh = mesh_of(structs) or jax.sharding.get_abstract_mesh()
    if isinstance(mesh, Mesh):
        return mesh
    if mesh.empty:
        return Mesh(np.array(devices), ("device",))
    if is_top_level() and (current := jax.sharding.get_mesh()).abstract_mesh == mesh:
        return current
    return Mesh(np.array(devices).reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types)


def spelt_out(sharding: Sharding | None, mesh: Mesh, *, on_host: bool) -> NamedSharding:
    """`sharding`, or else a replicated one, with its kind of memory.

    Unless every argument and result has that, `jax.jit` may donate a host buffer to a result on the device.
    """
    named = sharding if isinstance(sharding, NamedSharding) else NamedSharding(mesh, jax.P())
    kind = "pinned_host" if on_host else named.memory_kind or "device"
    if (found := NamedSharding(named.mesh, named.spec, memory_kind=kind)).memory_kind == kind:
        return found
    # Compile-only devices have no memories to name.
    return NamedSharding(named.mesh.abstract_mesh, named.spec, memory_kind=kind)


def naming_devices(results: list[Array], wanted: Sequence[NamedSharding], mesh: Mesh) -> list[Array]:
    """`results`, of which the smallest is placed on `mesh`, if no sharding in `wanted` has devices."""
    if isinstance(wanted[0].mesh, Mesh):
        return results
    n = min(range(len(results)), key=lambda n: (wanted[n].memory_kind != "device", results[n].size))
    placed = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, wanted[n].spec))(results[n])
    return [*results[:n], placed, *results[n + 1 :]]


def with_splits(
    losses: dict[str, MarkedLoss], labelled: Jaxpr, structs: Sequence[jax.ShapeDtypeStruct]
) -> dict[str, MarkedLoss]:
    """`losses`, with their operands split as is likely in a `labelled` trace with these arguments."""
    mesh = mesh_of(structs)
    assert mesh is not None
    named = {
        name: (shape, split)
        for name, shape, split in _named(labelled, [partition_of(x.sharding, x.ndim) for x in structs])
    }

    def placed(name: str, struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        split = _unbatched(*named[name], struct.shape) if name in named else None
        # Inside a `shard_map` an operand is a shard already.
        is_manual = isinstance(struct.sharding, NamedSharding) and struct.sharding.mesh.manual_axes
        return struct if split is None or is_manual else with_split(struct, mesh, split)

    def completed(key: str, loss: MarkedLoss) -> MarkedLoss:
        operands = tuple(placed(label(key, n), struct) for n, struct in enumerate(loss.step.structs))
        return replace(loss, step=replace(loss.step, structs=operands))

    return {key: completed(key, loss) for key, loss in losses.items()}


def _named(jaxpr: Jaxpr, given: Sequence[Partition]) -> Iterator[tuple[str, Shape, Partition]]:
    graph = flatten(jaxpr, is_call_or_checkpoint)
    found = splits(graph, dict(zip(graph.inputs, given, strict=False)))
    for op in graph.ops:
        if op.name == "name":
            yield op.params["name"], op.shapes[0], found[op.inputs[0]]
        for body in bodies_of(op):
            yield from _named(body.jaxpr, body_splits(op, body, found))


def _unbatched(batched: Shape, split: Partition, shape: Shape) -> Partition | None:
    """The split of an array of `shape`, to which `vmap`s have added axes, most often in front.

    >>> _unbatched((3, 8, 5), ((), (("data", 4),), ()), (8, 5))
    ((('data', 4),), ())
    """
    axes = zip(reversed(batched), reversed(split), strict=True)
    own = [
        next((mesh_axes for length, mesh_axes in axes if length == size), None) for size in reversed(shape)
    ]
    return None if None in own else cast(Partition, tuple(reversed(own)))
