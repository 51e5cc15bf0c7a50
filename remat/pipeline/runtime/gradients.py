"""Which leaves of a tree get gradients, and the tree that those come back in."""

from __future__ import annotations

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from remat._types import Array, PyTree
from remat.pipeline.devices import is_local, put, without_mesh
from remat.pipeline.runtime.cotangents import is_entry
from remat.trees.marks import Frozen, is_frozen, is_inexact
from remat.trees.ties import KeyPath, Tie, Ties, hollowed


def as_gradients(params: PyTree, gradients: Iterable[Array]) -> PyTree:
    """`gradients` in the structure of `params`: zeros for a frozen leaf, None for one not floating."""
    supply = iter(gradients)

    def gradient(leaf: PyTree) -> PyTree:
        if is_frozen(leaf):
            return Frozen(jnp.zeros_like(leaf.value) if is_inexact(leaf.value) else None)
        return next(supply) if is_inexact(leaf) else None

    return jax.tree.map(gradient, params, is_leaf=is_frozen)


def added(total: Array, gradient: Array, mesh: Mesh) -> Array:
    """Their sum on `mesh`, where `total` is. Every process must make this call."""
    arrived = put(gradient, total.sharding)
    return total + arrived if is_local(mesh) else total


def added_over_ties(params: PyTree, gradients: PyTree) -> PyTree:
    """The gradients of the hollow form of `params`, from those that have one for each stage of a variable.

    Each total is on the devices of the variable's first place.
    """
    ties = Ties.marked_in(params := hollowed(params))
    if not ties:
        return gradients
    found = dict(jax.tree.leaves_with_path(gradients, is_entry))
    with without_mesh("A pipeline"):
        for path, gradient in found.items():
            if (origin := ties.origin(path)) != path and is_inexact(gradient):
                found[origin] = added(found[origin], gradient, found[origin].sharding.mesh)
    marks = dict(jax.tree.leaves_with_path(params, _is_entry_or_tie))

    def total(path: KeyPath, _: PyTree) -> PyTree:
        return marks[path] if isinstance(marks.get(path), Tie) else found[path]

    return jax.tree.map_with_path(total, gradients, is_leaf=_is_entry_or_tie)


def _is_entry_or_tie(node: PyTree) -> bool:
    return is_entry(node) or isinstance(node, Tie)
