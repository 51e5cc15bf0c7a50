"""From what the last stage gives for each microbatch, to the step's loss and metrics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp

from remat._types import Array
from remat.trees.partition import Static

# For each term, or each report, what every microbatch gave.
Columns: TypeAlias = Sequence[Sequence[Array]]


@dataclass(frozen=True)
class Objective:
    """The last stage gives `terms` arrays that add up over the microbatches, and then its reports.

    Attributes:
        aux: The structure of a pair: the metrics, and the state that is reported with them.
        metrics: Their arrays, from the terms and the reports.
        loss: The loss, from the terms' totals and the reports. None if there is one term, whose total it is.
            The terms' cotangents are otherwise known only at the end, which costs one more forward pass.
        rescales: Whether a lone term's backward pass may start from 1 instead, and be scaled afterwards.
    """

    terms: int
    aux: Static
    metrics: Callable[[Columns, Columns], list[Array]]
    loss: Callable[[Sequence[Array], Columns], Array] | None = None
    rescales: bool = True

    def finish(self, outputs: list[list[Array]]) -> tuple[Array, list[Array], list[Array]]:
        """From the outputs of all microbatches, the loss, the metrics and the loss's slope by each term."""
        columns = list(zip(*outputs, strict=True))
        terms, reports = columns[: self.terms], columns[self.terms :]
        totals = [jnp.stack(column).sum(0) for column in terms]
        metrics = self.metrics(terms, reports)
        if self.loss is None:
            return totals[0], metrics, []
        loss, slopes = jax.value_and_grad(self.loss)(totals, reports)
        return loss, metrics, slopes
