"""What counts as an array, and marking the arrays of a tree as wanting no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remat.trees.containers import key_orders, reordered
from remat.trees.frozen_arrays import Frozen as Frozen
from remat.trees.frozen_arrays import is_frozen as is_frozen
from remat.trees.frozen_arrays import without_gradient as without_gradient
from remat.trees.ties import keeping_ties


def is_array(leaf: Any) -> bool:
    """Whether JAX can trace this leaf. A `ShapeDtypeStruct` stands for an array, so it counts."""
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype in (np.bool_, jax.dtypes.float0)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_inexact(leaf: Any) -> bool:
    """Whether this leaf is a floating or complex array."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def frozen(tree: Any) -> Any:
    """Mark every array in `tree` as wanting no gradient. Nothing is copied.

    >>> jax.grad(lambda p: p["w"] * p["b"])({"w": 2.0, "b": frozen(jnp.float32(3))})
    {'b': frozen(Array(0., dtype=float32)), 'w': Array(3., dtype=float32, weak_type=True)}
    """
    return _mapped(lambda leaf: Frozen(leaf) if is_array(leaf) else leaf, tree)


def thaw(tree: Any) -> Any:
    """Remove the marks that `frozen` made, and give back the arrays themselves.

    >>> thaw(frozen([jnp.ones(2), "text"]))
    [Array([1., 1.], dtype=float32), 'text']
    """
    return _mapped(lambda leaf: leaf.value if is_frozen(leaf) else leaf, tree)


def requires_grad(tree: Any) -> Any:
    """True for each floating or complex array that is not frozen. The result serves as an optax mask.

    >>> requires_grad({"b": frozen(jnp.ones(2)), "steps": jnp.arange(2), "w": jnp.ones(2)})
    {'b': False, 'steps': False, 'w': True}
    """
    return _mapped(is_inexact, tree)


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    changed = keeping_ties(lambda hollow: jax.tree.map(change, hollow, is_leaf=is_frozen), tree)
    return reordered(changed, key_orders(tree))
