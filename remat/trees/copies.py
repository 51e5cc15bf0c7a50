"""Detaching and cloning the arrays of a pytree."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from remat._types import Array, Function, PyTree
from remat.trees.containers import map_leaves
from remat.trees.marks import is_array, without_gradient


def detach(tree: PyTree) -> PyTree:
    """Cut the gradient to whatever made the arrays in `tree`. Nothing is copied.

    Frozen marks stay, and leaves that are not arrays come back as they are.

    >>> jax.grad(lambda x: x * detach(x))(3.0)
    Array(3., dtype=float32, weak_type=True)
    """
    return map_arrays(without_gradient, tree)


def detach_and_requires_grad(tree: PyTree) -> PyTree:
    """Paddle's name for `detach`: each array wants a gradient afterwards if it did before."""
    return detach(tree)


def detach_variable(inputs: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
    """PyTorch's name for `detach`. It takes only a tuple."""
    if not isinstance(inputs, tuple):
        raise RuntimeError(
            f"Only tuple inputs are supported, but this is a {type(inputs).__name__}. "
            "Use remat.detach for any other pytree."
        )
    detached: tuple[PyTree, ...] = detach(inputs)
    return detached


def clone(tree: PyTree) -> PyTree:
    """Copy each array to a new buffer on the same devices. Gradients flow through the copy.

    >>> x = jnp.ones(2)
    >>> y = clone(x)
    >>> x.delete()
    >>> y
    Array([1., 1.], dtype=float32)
    """
    return map_arrays(_copy, tree)


def clone_and_clear_dataptr(tree: PyTree, clear_dataptr: bool = False) -> PyTree:
    """`clone`, without the entries of lists, tuples and dicts that are not arrays.

    With `clear_dataptr`, each array is a deleted one instead, which has a shape, a dtype and a
    sharding but holds no memory. Under tracing it is a `ShapeDtypeStruct`.

    >>> clone_and_clear_dataptr([jnp.ones(1), None, "s", 123])
    [Array([1.], dtype=float32)]
    """
    return map_arrays(_husk if clear_dataptr else _copy, _only_arrays(tree))


def map_arrays(change: Callable[[Array], PyTree], tree: PyTree) -> PyTree:
    """`tree` with `change` applied to each array, its dicts in their own order and its ties kept."""
    return map_leaves(lambda _, leaf: change(leaf) if is_array(leaf) else leaf, tree)


def _copy(array: PyTree) -> PyTree:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        return jax.device_put(array, may_alias=False)  # Unlike `copy`, works outside the array's mesh.
    return array.copy()


def _husk(array: Array | jax.ShapeDtypeStruct) -> Array | jax.ShapeDtypeStruct:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    if not isinstance(array, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            husk: Array = _copy(array) if isinstance(array, jax.Array) else jnp.array(array)
        husk.delete()
        return husk
    aval = jax.typeof(array)
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _only_arrays(tree: PyTree) -> PyTree:
    def wanted(entry: PyTree) -> bool:
        return is_array(entry) or (entry is not None and jax.tree_util.is_tree_node(type(entry)))

    if type(tree) in (list, tuple):
        return type(tree)(_only_arrays(entry) for entry in tree if wanted(entry))
    if isinstance(tree, dict) and wanted(tree):
        kept = tree.copy()
        kept.clear()
        kept.update((key, _only_arrays(entry)) for key, entry in tree.items() if wanted(entry))
        return kept
    if isinstance(tree, tuple) and wanted(tree):  # A named tuple cannot lose a field.
        make: Function = type(tree)
        return make(*(_only_arrays(entry) if wanted(entry) else None for entry in tree))
    return tree
