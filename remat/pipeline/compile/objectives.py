"""From what the last stage gives for each microbatch, to the step's loss and metrics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp

from remat._types import Array
from remat.pipeline.compile.stages import CompiledStage
from remat.pipeline.devices import replicated
from remat.trees.partition import Static

# For each term, or each report, what every microbatch gave.
Columns: TypeAlias = Sequence[Sequence[Array]]


@dataclass(frozen=True)
class Objective:
    """The last stage gives `terms` arrays that add up over the microbatches, and then its reports.

    Attributes:
        aux: The structure of the metrics.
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


class Finish:
    """The program that turns the outputs of all microbatches into the loss, the metrics and the slopes.

    The slopes are the loss's derivatives by each of the terms.
    """

    def __init__(self, objective: Objective, lasts: Sequence[CompiledStage]) -> None:
        self._objective = objective
        self.run = jax.jit(self._summarise, out_shardings=replicated(lasts[0].job.mesh))
        self.shapes = self.run.eval_shape([list(last.result.shapes) for last in lasts])

    def _summarise(self, outputs: list[list[Array]]) -> tuple[Array, list[Array], list[Array]]:
        objective, columns = self._objective, list(zip(*outputs, strict=True))
        terms, reports = columns[: objective.terms], columns[objective.terms :]
        totals = [jnp.stack(column).sum(0) for column in terms]
        metrics = objective.metrics(terms, reports)
        if objective.loss is None:
            return totals[0], metrics, []
        loss, slopes = jax.value_and_grad(objective.loss)(totals, reports)
        return loss, metrics, slopes
