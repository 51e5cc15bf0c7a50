"""A program, compiled for one mesh.

Programs pass values to each other by number, in an environment. One that makes gradients adds them to running
totals in the same executable, so a microbatch's own gradients never outlive the call.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding, Sharding

from remat._types import Array, PyTree
from remat.compat.traces import is_in_host_memory
from remat.graph.ir import Env, Graph, Value, flatten, is_call_or_checkpoint, run
from remat.graph.partitions import partition_of, spec_of, splits
from remat.pipeline.devices import is_local, replicated
from remat.targets.measuring import Measurement, measure
from remat.targets.target import Target
from remat.trees.marks import is_key, sum_dtype

# What a call sends on, and a tiny array that is ready when all its results are.
Issued: TypeAlias = tuple[list[Array], Array | None]


class MeshProgram:
    """A process that will never run the program only traces it, unless there are shardings to choose.

    If the program does not fit the devices, `measurement` says so, and it cannot be called.

    Args:
        program: Its outputs are kept for later programs. The compiler chooses their shardings.
        types: The type and the sharding of each value so far. Those of the new outputs are added.
        sends: The values to return, each with the type that it must have.
        gradients: For each parameter, the value to add to its running total, which is donated.
        parks: The outputs that are to wait in host memory. A program that reads one fetches it.
    """

    def __init__(
        self,
        program: Graph,
        mesh: Mesh,
        types: dict[Value, ShapeDtypeStruct],
        sends: Sequence[tuple[Value, ShapeDtypeStruct]] = (),
        gradients: Mapping[Value, Value] | None = None,
        parks: Collection[Value] = (),
    ) -> None:
        gradients = gradients or {}
        writes = [value for value in program.outputs if value not in types or value in parks]
        self.reads, self.writes, self._sources = program.inputs, writes, tuple(gradients)
        read = [types[value] for value in program.inputs]

        def apply(reads: list[Array], totals: list[Array]) -> PyTree:
            run(program.ops, env := program.environment(jax.tree.map(_fetched, reads, read)))
            added = zip(totals, gradients.values(), strict=True)
            sums = [total + jnp.asarray(env[value]).astype(total.dtype) for total, value in added]
            kept = [jax.tree.map(_parked, env[v]) if v in parks else env[v] for v in writes]
            return kept, [env[value] for value, _ in sends], sums, False

        totals = [total_type(types[source]) for source in gradients]
        whole = replicated(mesh)
        pinned = [shape.sharding for _, shape in sends], [total.sharding for total in totals], whole
        free = mesh.size > 1 or parks
        jitted = jax.jit(apply, donate_argnums=1, out_shardings=(None if free else whole, *pinned))
        traced = jitted.trace(read, totals)
        shapes = traced.out_info[0]
        shardings = jax.tree.map(lambda _: whole, shapes)
        self.measurement = Measurement(0)
        if (program.ops or writes or sends or gradients) and (is_local(mesh) or mesh.size > 1):
            args = jax.tree.leaves([read, totals])  # What links the halves of a loop is a tree.
            self.measurement = measure(traced, args, Target.of([*mesh.devices.flat]), to_run=True)
        self.compiled = self.measurement.compiled
        if self.compiled is not None:
            shardings = [*self.compiled.output_shardings[0]]
        elif mesh.size > 1:
            shardings = _likely_shardings(traced.jaxpr, jax.tree.leaves([read, totals]), mesh)[: len(writes)]
        for index in (index for index, value in enumerate(writes) if value in parks):
            # The executables of compile-only devices do not say which memory a result is in.
            shardings[index] = jax.tree.map(_parked_sharding, shapes[index], shardings[index])
        placed = jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, shardings)
        types.update(zip(writes, placed, strict=True))
        self._apply, self._types, self._shardings = apply, (read, totals), (shardings, *pinned)

    def __call__(self, env: Env, totals: Env) -> Issued:
        """Update `env` and `totals`."""
        if self.compiled is None:
            return [], None
        return self._store(env, totals, self.compiled(*self._load(env, totals)))

    def _load(self, env: Env, totals: Env) -> tuple[list[Array], list[Array]]:
        return [env[value] for value in self.reads], [totals[source] for source in self._sources]

    def _store(self, env: Env, totals: Env, outputs: PyTree) -> Issued:
        results, sent, sums, done = outputs
        env.update(zip(self.writes, results, strict=True))
        totals.update(zip(self._sources, sums, strict=True))
        return sent, done


class JointProgram:
    """Independent programs as one executable, in which one's collectives can overlap another's work."""

    def __init__(self, parts: Sequence[MeshProgram], mesh: Mesh) -> None:
        def apply(reads: Sequence[list[Array]], totals: Sequence[list[Array]]) -> PyTree:
            return [part._apply(*args) for part, *args in zip(parts, reads, totals, strict=True)]

        self.parts, types = parts, tuple(zip(*(part._types for part in parts), strict=True))
        jitted = jax.jit(apply, donate_argnums=1, out_shardings=[part._shardings for part in parts])
        with jax.set_mesh(mesh):
            target = Target.of([*mesh.devices.flat])
            self.measurement = measure(jitted.trace(*types), jax.tree.leaves(types), target, to_run=True)

    def __call__(self, calls: Sequence[tuple[Env, Env]]) -> list[Issued]:
        """With an `env` and `totals` for each part."""
        assert self.measurement.compiled is not None
        args = (part._load(*call) for part, call in zip(self.parts, calls, strict=True))
        outputs = self.measurement.compiled(*zip(*args, strict=True))
        return [part._store(*call, own) for part, call, own in zip(self.parts, calls, outputs, strict=True)]


def is_parked(shape: ShapeDtypeStruct) -> bool:
    return is_in_host_memory(jax.typeof(shape))  # A compile-only sharding has no `memory_kind`.


def _is_worth_parking(x: Array | ShapeDtypeStruct) -> bool:
    return x.size > 1 and not is_key(x)


def _parked(array: Array) -> Array:
    return jax.device_put(array, jax.memory.Space.Host) if _is_worth_parking(array) else array


def _parked_sharding(shape: ShapeDtypeStruct, sharding: Sharding) -> Sharding:
    return sharding.with_memory_kind("pinned_host") if _is_worth_parking(shape) else sharding


def _fetched(array: Array, shape: ShapeDtypeStruct) -> Array:
    return jax.device_put(array, jax.memory.Space.Device) if is_parked(shape) else array


def _likely_shardings(jaxpr: Jaxpr, args: Sequence[ShapeDtypeStruct], mesh: Mesh) -> list[NamedSharding]:
    """Those of the results of a program that could not be compiled, so that later ones can be traced."""
    graph = flatten(jaxpr, is_call_or_checkpoint)
    found = splits(
        graph, {v: partition_of(x.sharding, x.ndim) for v, x in zip(graph.inputs, args, strict=True)}
    )
    return [NamedSharding(mesh, spec_of(found[value], graph.avals[value].shape)) for value in graph.outputs]


def total_type(shape: ShapeDtypeStruct) -> ShapeDtypeStruct:
    """The type in which gradients of this type add up: never narrower than float32."""
    return shape if (dtype := sum_dtype(shape)) == shape.dtype else shape.update(dtype=dtype)
