"""A node's parameters and their gradients, which its user reads and assigns between passes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from remat.pipeline.runtime.gradients import as_gradients, wants_gradient
from remat.trees.marks import is_frozen, is_inexact
from remat.trees.partition import partition
from remat.trees.ties import Ties


@dataclass(frozen=True)
class Sums:
    """Running totals of gradients. Beside that of a parameter narrower than float32 is its `rounded` value.

    The user sees only the rounded one, since in bfloat16 256 + 1 is 256.
    """

    totals: Sequence[jax.Array] = ()
    rounded: Sequence[jax.Array | None] = ()

    def shown_as(self, params: Any) -> Any:
        """The totals in the structure and dtypes of `params`. Each place of a shared variable has it all."""
        ties = Ties.of(params)
        shown = (total if short is None else short for total, short in self._pairs())
        return ties.restored(as_gradients(ties.hollowed(params), shown))

    def behind(self, gradients: Any, params: Any, owner: str) -> list[jax.Array]:
        """The totals to go on from: ours for the leaves of `gradients` that the user has not replaced."""
        ties = Ties.of(params)
        params = ties.hollowed(params)
        trained = list(itertools.compress(partition(params)[0], wants_gradient(params)))
        if gradients is None:
            return [jnp.zeros_like(array, _wide(array)) for array in trained]
        shown = [leaf for leaf in jax.tree.leaves(ties.hollowed(gradients), is_frozen) if is_inexact(leaf)]
        if [leaf.shape for leaf in shown] != [array.shape for array in trained]:
            raise ValueError(f"{owner} has param_grads that do not match its params. Call clear_grads().")
        ours = {id(short): total for total, short in self._pairs()}
        return [ours[id(leaf)] if id(leaf) in ours else jnp.asarray(leaf, _wide(leaf)) for leaf in shown]

    def _pairs(self) -> list[tuple[jax.Array, jax.Array | None]]:
        return list(zip(self.totals, self.rounded, strict=True))


def with_ties_of(old: Any, new: Any, owner: str) -> Any:
    """`new`, sharing the variables that `old` shares if it has the same structure, as an update of it has."""
    ties = Ties.of(old)
    if not ties or ties == Ties.of(new) or not _alike(old, new):
        return new
    leaves = dict(jax.tree.leaves_with_path(new))
    for path, leaf in leaves.items():
        if (origin := ties.origin(path)) != path and _differ(leaf, leaves[origin]):
            raise ValueError(
                f"In {owner}, params{keystr(origin)} and params{keystr(path)} are one shared variable, but "
                "the new params give them different values. Update the model in place, as nnx.Optimizer "
                "does, or make a new node to untie them."
            )
    return ties.restored(new)


def _alike(old: Any, new: Any) -> bool:
    structure: object = jax.tree.structure(old)
    return structure == jax.tree.structure(new)


def _differ(a: Any, b: Any) -> bool:
    known = all(is_inexact(x) and not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in (a, b))
    return known and not np.all(jnp.array_equal(a, b, equal_nan=True))


def _wide(array: Any) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jnp.float32 if dtype.itemsize < 4 else dtype
