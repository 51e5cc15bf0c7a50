"""Control flow on a flag that differs between the elements of a `vmap`, or a `shard_map`'s shards.

A loop goes on while `any_active`, and each step is masked by `where_active`, as `vmap` does to a while loop:

    element 0     step  step  mask  mask
    element 1     step  step  step  step
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from remat._types import Array, PyTree
from remat.graph.microbatches.rows import VOTE_SCOPE
from remat.loops.body import Arrays
from remat.trees.marks import is_array


def any_active(flag: Array) -> Array:
    """Whether `flag` is true anywhere, as one boolean that all elements and shards share."""
    if varying := _varying(flag):
        flag = lax.pmax(flag.astype(jnp.int32), varying) > 0
    shared: Array = _any_in_batch(flag)
    return shared


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


@_any_in_batch.def_vmap
def _reduce_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    with jax.named_scope(VOTE_SCOPE):
        any_flag = jnp.any(flags)
    return _any_in_batch(any_flag), False


def where_active(flag: Array, change: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
    """`change(arrays)` where `flag` is true, and `arrays` elsewhere."""
    if not _varying(flag):
        return list(lax.cond(flag, change, list, arrays))
    # A conditional would leave some shards waiting in a collective that the others skip.
    changed = change([jnp.where(flag, x, lax.stop_gradient(x)) for x in arrays])
    return [jnp.where(flag, new, old) for new, old in zip(changed, arrays, strict=True)]


def varying_like(flag: Array, tree: PyTree) -> PyTree:
    """`tree`, typed as differing between the shards that `flag` differs between: each stops on its own."""

    def cast(x: Array) -> Array:
        axes = tuple(axis for axis in _varying(flag) if is_array(x) and axis not in _varying(x))
        return lax.pcast(x, axes, to="varying") if axes else x

    return jax.tree.map(cast, tree) if _varying(flag) else tree


def fail_if(flag: Array, arrays: Arrays, message: str) -> Arrays:
    """Raise `RuntimeError` if `flag` is true anywhere, at the latest when `arrays` are computed."""
    failed = any_active(flag)
    if not isinstance(failed, jax.core.Tracer):
        return _fail(message=message) if failed else arrays
    meshes = (jax.typeof(x).sharding.mesh for x in (flag, *arrays))
    mesh = next((mesh for mesh in meshes if set(mesh.axis_types) - {AxisType.Manual}), None)
    failed = lax.cond(failed, lambda: _fail_p.bind(message=message, mesh=mesh), lambda: False)
    # The results and their gradients now depend on the check, so the compiler cannot drop it.
    return [jnp.where(failed, jnp.zeros_like(x), x) for x in arrays]


def _fail(*, message: str, **_: object) -> NoReturn:
    raise RuntimeError(message)


def _fail_on_every_device(*, message: str, mesh: AbstractMesh | None) -> PyTree:
    """A plain callback runs on one device. If it raised there, the others would wait for that one."""

    def call_back() -> PyTree:
        return jax.pure_callback(functools.partial(_fail, message=message), jax.ShapeDtypeStruct((), bool))

    if mesh is None:
        return call_back()
    return jax.shard_map(call_back, mesh=mesh, in_specs=(), out_specs=PartitionSpec())()


# A primitive puts the shard_map off until lowering. Before then, a vmap may hold some of the mesh's axes.
_fail_p = Primitive("remat_fail")
_fail_p.def_impl(_fail)
_fail_p.def_abstract_eval(lambda **_: jax.core.ShapedArray((), bool))
mlir.register_lowering(_fail_p, mlir.lower_fun(_fail_on_every_device, False), cacheable=False)


def _varying(x: Array) -> tuple[str, ...]:
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying))
