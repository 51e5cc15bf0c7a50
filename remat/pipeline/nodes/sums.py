"""The running sums of a node's gradients, which its user reads and assigns between passes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from remat._types import Array, PyTree
from remat.pipeline.runtime.gradients import as_gradients
from remat.trees.marks import is_frozen, is_inexact, sum_dtype
from remat.trees.partition import partition, wants_gradient
from remat.trees.ties import Ties


@dataclass(frozen=True)
class Sums:
    """Running totals of gradients. That of a parameter narrower than float32 is paired with its rounding.

    The user sees only the rounded one, since in bfloat16 256 + 1 is 256.
    """

    pairs: Sequence[tuple[Array, Array | None]] = ()

    def shown_as(self, params: PyTree) -> PyTree:
        """The totals in the structure and dtypes of `params`. Each place of a shared variable has it all."""
        ties = Ties.of(params)
        shown = (total if short is None else short for total, short in self.pairs)
        return ties.restored(as_gradients(ties.hollowed(params), shown))

    def behind(self, gradients: PyTree, params: PyTree, owner: str) -> list[Array]:
        """The totals to go on from: ours for the leaves of `gradients` that the user has not replaced."""
        ties = Ties.of(params)
        arrays, static = partition(ties.hollowed(params))
        trained = list(itertools.compress(arrays, wants_gradient(arrays, static)))
        if gradients is None:
            return [jnp.zeros_like(array, sum_dtype(array)) for array in trained]
        shown = [leaf for leaf in jax.tree.leaves(ties.hollowed(gradients), is_frozen) if is_inexact(leaf)]
        if [leaf.shape for leaf in shown] != [array.shape for array in trained]:
            raise ValueError(f"{owner} has param_grads that do not match its params. Call clear_grads().")
        ours = {id(short): total for total, short in self.pairs}
        return [ours[id(leaf)] if id(leaf) in ours else jnp.asarray(leaf, sum_dtype(leaf)) for leaf in shown]
