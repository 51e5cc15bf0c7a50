"""An optax transformation over parameters that live on different devices."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from types import UnionType
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.sharding import Mesh

from remat._types import Array, Function, PyTree
from remat.graph.ir import flatten
from remat.graph.toolkit import reached
from remat.pipeline import hosts
from remat.pipeline.batches import named_arrays
from remat.pipeline.compile.stages import Tree
from remat.pipeline.compile.state import variables_frozen
from remat.pipeline.devices import moved, type_on, without_mesh
from remat.pipeline.memory.residents import OptimizerMemory
from remat.pipeline.runtime.updates.mpmd import MpmdFunction, TreeView, result_types
from remat.targets.measuring import device_bytes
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

    started, changed = functools.partial(_started, tx), functools.partial(_changed, tx)

    by_devices = {frozenset(mesh.devices.flat): mesh for mesh in dict.fromkeys(meshes)}
    divided = functools.lru_cache(maxsize=16)(MpmdFunction)

    def type_of(array: Array) -> ShapeDtypeStruct:
        devices = frozenset(array.sharding.device_set if getattr(array, "committed", False) else ())
        return type_on(array, by_devices.get(devices, meshes[0]))

    def run(name: str, fun: Function, *args: PyTree) -> PyTree:
        args = variables_frozen(args)
        with without_mesh("A pipeline's optimizer"):
            programs = hosts.agreed(
                lambda: divided(fun, meshes[0], view(), Tree.of(args, type_of)),
                lambda _: [f"tx.{name}", "", "", hosts.describe(named_arrays([{"tree": args[:2]}]))],
            )
            return programs.run(partition(args)[0])

    def init(params: PyTree) -> PyTree:
        return run("init", started, _floating(params))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: PyTree) -> PyTree:
        # As arrays, so that a new value, such as one put in `state.hyperparams`, needs no new program.
        state, numbers = _as_arrays(state, int | float), _as_arrays(extras, float)
        return tuple(run("update", changed, updates, state, _floating(params), numbers))

    return optax.GradientTransformationExtraArgs(init, update)


def state_bytes(
    tx: optax.GradientTransformation, params: Sequence[PyTree], meshes: Sequence[Mesh], view: TreeView
) -> Counter[Mesh]:
    """What each device of each mesh would hold of the state, for the stages' trees of types."""
    return _by_mesh(result_types(functools.partial(_started, tx), meshes[0], view, _types(params, meshes)))


def memory_of(
    tx: optax.GradientTransformation, meshes: Sequence[Mesh]
) -> Callable[[Sequence[PyTree], TreeView], OptimizerMemory]:
    """From the stages' trees of types to what `tx` needs for them. Every process must make its calls."""
    import optax

    @functools.lru_cache(maxsize=4)
    def measured(placed: Tree, view: TreeView) -> OptimizerMemory:
        state = result_types(functools.partial(_started, tx), meshes[0], view, placed)
        (params,), changed = placed.types, functools.partial(_changed, optax.with_extra_args_support(tx))
        arguments = Tree.of(variables_frozen((params, state.types, params, {})), lambda shape: shape)
        try:
            update = MpmdFunction(changed, meshes[0], view, arguments)
        except (TypeError, ValueError):  # It needs more arguments, such as the loss, which only a call has.
            return OptimizerMemory(_by_mesh(state))
        added = hosts.maximum([update.added_bytes(mesh) for mesh in meshes])
        return OptimizerMemory(_by_mesh(state), Counter(dict(zip(meshes, added, strict=True))))

    return lambda params, view: measured(_types(params, meshes), view)


def _types(params: Sequence[PyTree], meshes: Sequence[Mesh]) -> Tree:
    return Tree.of((_floating(list(map(moved, params, meshes))),), lambda shape: shape)


def _by_mesh(state: Tree) -> Counter[Mesh]:
    sizes: Counter[Mesh] = Counter()
    for shape in state.shapes:
        sizes[shape.sharding.mesh] += device_bytes(shape)
    return sizes


def _changed(
    tx: optax.GradientTransformationExtraArgs,
    gradients: PyTree,
    state: PyTree,
    params: PyTree,
    extras: PyTree,
) -> PyTree:
    holds_frozen = any(partition(state)[1].frozen)
    seen, params = (gradients, params) if holds_frozen else _without_frozen((gradients, params))
    updates, state = tx.update(seen, state, params, **extras)
    return _Stepped(jax.tree.map(_still_if_frozen, gradients, updates, is_leaf=is_frozen), state)


def _started(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    return tx.init(params if _reads_frozen(tx.init, params) else _without_frozen(params))


def _floating(params: PyTree) -> PyTree:
    """`params` with None for the leaves that never get a gradient, which is the gradients' structure."""

    def kept(leaf: PyTree) -> PyTree:
        return leaf if is_inexact(unmarked(leaf)) else Frozen(None) if is_frozen(leaf) else None

    return jax.tree.map(kept, variables_frozen(hollowed(params)), is_leaf=is_frozen)


def _as_arrays(tree: PyTree, kinds: type | UnionType) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, kinds) else x, tree, is_leaf=is_frozen)


def _without_frozen(tree: PyTree) -> PyTree:
    """An optimizer keeps no moments for an empty mark, and masks and labels still fit it."""
    return jax.tree.map(lambda leaf: Frozen(None) if is_frozen(leaf) else leaf, tree, is_leaf=is_frozen)


def _reads_frozen(init: Function, params: PyTree) -> bool:
    """Whether the state is made of the frozen parameters' values, as an average of the model is."""
    arrays, static = partition(params)
    if not any(static.frozen):
        return False
    graph = flatten(jax.make_jaxpr(lambda *xs: partition(init(static.fill(xs)))[0])(*arrays))
    return not reached(graph.ops, itertools.compress(graph.inputs, static.frozen)).isdisjoint(graph.outputs)


def _still_if_frozen(gradient: PyTree, update: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, gradient) if is_frozen(gradient) else update
