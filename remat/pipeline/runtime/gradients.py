"""Which leaves of a tree get gradients, and the tree that those come back in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from remat.pipeline.devices import is_local, put, without_mesh
from remat.pipeline.runtime.cotangents import is_entry
from remat.trees.marks import Frozen, is_frozen, is_inexact
from remat.trees.partition import partition
from remat.trees.ties import KeyPath, Tie, Ties, hollowed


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


def added_over_ties(params: Any, gradients: Any) -> Any:
    """The gradients of the hollow form of `params`, from those that have one for each place of a variable.

    Each total is on the devices of the variable's first place.
    """
    ties = Ties.marked_in(params := hollowed(params))
    if not ties:
        return gradients
    found = dict(jax.tree.leaves_with_path(gradients, is_entry))
    with without_mesh("A pipeline"):
        for path, gradient in found.items():
            if (origin := ties.origin(path)) != path and is_inexact(gradient):
                sharding = found[origin].sharding
                arrived = put(gradient, sharding)
                if is_local(sharding.mesh):
                    found[origin] += arrived
    marks = dict(jax.tree.leaves_with_path(params, lambda node: is_entry(node) or isinstance(node, Tie)))

    def total(path: KeyPath, _: Any) -> Any:
        return marks[path] if isinstance(marks.get(path), Tie) else found[path]

    return jax.tree.map_with_path(total, gradients, is_leaf=is_entry)
