"""From what the last stage gives for each microbatch, to the step's loss and metrics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from remat.pipeline.devices import replicated
from remat.pipeline.stages import CompiledStage, Tree
from remat.trees.marks import is_inexact
from remat.trees.partition import partition


@dataclass(frozen=True)
class Objective:
    """How the terms of the last stage make a loss.

    Attributes:
        finish: The loss, from the terms summed over all microbatches. None if that sum is the loss.
            Any function gives exact gradients. If more than one number among the terms depends on the
            parameters, their cotangents are known only at the end, which costs one more forward pass.
        metric_weight: A microbatch's weight in the mean of a floating metric, from its terms and its
            number of rows. None to sum the metrics.
    """

    finish: Callable[[Any], Any] | None = None
    metric_weight: Callable[[Any, int], Any] | None = None


class Summary:
    """The program that turns the outputs of all microbatches into the loss, the metrics and the slopes.

    The slopes are the loss's derivatives by each of the terms.
    """

    def __init__(
        self, objective: Objective, lasts: Sequence[CompiledStage], per_example: Sequence[bool]
    ) -> None:
        self._objective, self._per_example = objective, per_example
        self._rows = [last.job.rows for last in lasts]
        terms, aux = lasts[0].result.static.fill(lasts[0].result.shapes)
        self._terms, self.aux = partition(terms)[1], partition(aux)[1]
        mesh = lasts[0].job.mesh
        self.run = jax.jit(self._summarise, out_shardings=replicated(mesh))
        self.shapes = self.run.eval_shape([list(last.result.shapes) for last in lasts])

    def _summarise(self, outputs: list[list[Any]]) -> tuple[Any, list[Any], list[Any]]:
        count = self._terms.count
        columns = list(zip(*outputs, strict=True))
        totals = [jnp.stack(column).sum(0) for column in columns[:count]]
        finish = self._objective.finish or (lambda total: total)
        loss, slopes = jax.value_and_grad(lambda t: finish(self._terms.fill(t)), allow_int=True)(totals)
        weights = None
        if (weigh := self._objective.metric_weight) is not None:
            pairs = zip(outputs, self._rows, strict=True)
            weights = jnp.array([weigh(self._terms.fill(output[:count]), rows) for output, rows in pairs])
        merged = zip(columns[count:], self._per_example, strict=True)
        metrics = [
            jnp.concatenate(column) if joins else _reduced(column, weights) for column, joins in merged
        ]
        return loss, metrics, [slope if is_inexact(slope) else None for slope in slopes]


def metrics_of(result: Tree) -> Sequence[Any]:
    """The types of the arrays in the last stage's aux."""
    return partition(result.static.fill(result.shapes)[1])[0]


def _reduced(column: Sequence[Any], weights: Any) -> Any:
    stacked = jnp.stack(column)
    if stacked.dtype == bool:
        return stacked.any(0)
    if weights is None or not is_inexact(stacked):
        return stacked.sum(0)
    shares = jnp.expand_dims(weights / weights.sum(), range(1, stacked.ndim))
    # A microbatch with no weight may have divided by zero.
    return jnp.where(shares == 0, 0, shares * stacked).sum(0).astype(stacked.dtype)
