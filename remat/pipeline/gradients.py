"""Which leaves of a tree get gradients, and the tree that those come back in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from remat.trees.marks import Frozen, is_frozen, is_inexact
from remat.trees.partition import partition


def wants_gradient(tree: Any) -> list[bool]:
    """For each array that `partition` finds, whether it is floating and not frozen."""
    arrays, static = partition(tree)
    return [is_inexact(array) and not mark for array, mark in zip(arrays, static.frozen, strict=True)]


def as_gradients(params: Any, gradients: Iterable[Any]) -> Any:
    """`gradients` in the structure of `params`: zeros for a frozen leaf, None for one not floating."""
    supply = iter(gradients)

    def gradient(leaf: Any) -> Any:
        if is_frozen(leaf):
            return Frozen(jnp.zeros_like(leaf.value)) if is_inexact(leaf.value) else None
        return next(supply) if is_inexact(leaf) else None

    return jax.tree.map(gradient, params, is_leaf=is_frozen)
