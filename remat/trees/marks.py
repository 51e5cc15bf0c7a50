"""What counts as an array, and marking the arrays of a tree as wanting no gradient."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from remat._types import DType, PyTree
from remat.trees.containers import map_leaves
from remat.trees.frozen_arrays import Frozen as Frozen
from remat.trees.frozen_arrays import is_frozen as is_frozen
from remat.trees.frozen_arrays import unmarked as unmarked
from remat.trees.frozen_arrays import without_gradient as without_gradient


def is_array(leaf: PyTree) -> bool:
    """Whether JAX can trace this leaf. A `ShapeDtypeStruct` stands for an array, so it counts."""
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype in (np.bool_, jax.dtypes.float0)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_inexact(leaf: PyTree) -> bool:
    """Whether this leaf is a floating or complex array."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: PyTree) -> bool:
    """Whether this array, or this type, holds typed random keys."""
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def sum_dtype(leaf: PyTree) -> DType:
    """The dtype in which such arrays add up: for floats, never narrower than float32."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype))
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize < 4 else dtype


def frozen(tree: PyTree) -> PyTree:
    """Mark every array in `tree` as wanting no gradient. Nothing is copied.

    >>> jax.grad(lambda p: p["w"] * p["b"])({"w": 2.0, "b": frozen(jnp.float32(3))})
    {'b': frozen(Array(0., dtype=float32)), 'w': Array(3., dtype=float32, weak_type=True)}
    """
    return map_leaves(lambda _, leaf: Frozen(leaf) if is_array(leaf) else leaf, tree, is_frozen)


def thaw(tree: PyTree) -> PyTree:
    """Remove the marks that `frozen` made, and give back the arrays themselves.

    >>> thaw(frozen([jnp.ones(2), "text"]))
    [Array([1., 1.], dtype=float32), 'text']
    """
    return map_leaves(lambda _, leaf: unmarked(leaf), tree, is_frozen)


def requires_grad(tree: PyTree) -> PyTree:
    """True for each floating or complex array that is not frozen. The result serves as an optax mask.

    >>> requires_grad({"b": frozen(jnp.ones(2)), "steps": jnp.arange(2), "w": jnp.ones(2)})
    {'b': False, 'steps': False, 'w': True}
    """
    return map_leaves(lambda _, leaf: is_inexact(leaf), tree, is_frozen)
