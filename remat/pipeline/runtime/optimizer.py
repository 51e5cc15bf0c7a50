"""An optax transformation over parameters that live on different devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.sharding import Mesh

from remat._types import Array, Function, PyTree
from remat.pipeline import hosts
from remat.pipeline.batches import named_arrays
from remat.pipeline.compile.stages import Tree
from remat.pipeline.devices import type_on, without_mesh
from remat.pipeline.runtime.mpmd import MpmdFunction, TreeView
from remat.trees.marks import Frozen, is_frozen, is_inexact, unmarked
from remat.trees.partition import partition
from remat.trees.ties import hollowed

if TYPE_CHECKING:
    import optax


class _Stepped(NamedTuple):
    """Not a plain pair, whose index could be taken for a stage's in the path of a result."""

    stepped_updates: PyTree
    stepped_state: PyTree


def across_stages(
    tx: optax.GradientTransformation, meshes: Sequence[Mesh], view: Callable[[], TreeView] = TreeView
) -> optax.GradientTransformationExtraArgs:
    """`tx` for trees whose every leaf is on one of `meshes`. Each mesh holds the state of its own leaves.

    `view()` says how `tx` sees those trees. It is asked at each call, since placing parameters may change it.
    """
    import optax

    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"tx is a {type(tx).__name__}. Give an optax transformation, such as optax.adamw(1e-3)."
        )
    tx = optax.with_extra_args_support(tx)

    def changed(gradients: PyTree, state: PyTree, params: PyTree, extras: PyTree) -> PyTree:
        updates, state = tx.update(gradients, state, params, **extras)
        return _Stepped(jax.tree.map(_still_if_frozen, updates, is_leaf=is_frozen), state)

    by_devices = {frozenset(mesh.devices.flat): mesh for mesh in dict.fromkeys(meshes)}
    divided = functools.lru_cache(maxsize=16)(MpmdFunction)

    def type_of(array: Array) -> ShapeDtypeStruct:
        devices = frozenset(array.sharding.device_set if getattr(array, "committed", False) else ())
        return type_on(array, by_devices.get(devices, meshes[0]))

    def run(name: str, fun: Function, *args: PyTree) -> PyTree:
        with without_mesh("A pipeline's optimizer"):
            programs = hosts.agreed(
                lambda: divided(fun, meshes[0], view(), Tree.of(args, type_of)),
                lambda _: [f"tx.{name}", "", "", hosts.describe(named_arrays([{"tree": args[:2]}]))],
            )
            return programs.run(partition(args)[0])

    def init(params: PyTree) -> PyTree:
        return run("init", tx.init, _floating(params))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: PyTree) -> PyTree:
        numbers = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, extras)
        return tuple(run("update", changed, updates, state, _floating(params), numbers))

    return optax.GradientTransformationExtraArgs(init, update)


def _floating(params: PyTree) -> PyTree:
    """`params` with None for the leaves that never get a gradient, which is the gradients' structure."""

    def kept(leaf: PyTree) -> PyTree:
        return leaf if is_inexact(unmarked(leaf)) else None

    return jax.tree.map(kept, hollowed(params), is_leaf=is_frozen)


def _still_if_frozen(update: PyTree) -> PyTree:
    return Frozen(jnp.zeros_like(update.value)) if is_frozen(update) else update
