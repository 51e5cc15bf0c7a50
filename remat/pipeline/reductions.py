"""How a loss over one microbatch counts towards the loss over the whole batch."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from remat.pipeline.keywords import key_for
from remat.pipeline.objectives import Objective
from remat.pipeline.programs import call_stateless
from remat.pipeline.stages import Microbatch
from remat.trees.marks import is_array
from remat.trees.partition import partition

# Folded into the last stage's key for the loss, far from the small numbers that a stage folds in itself.
_LOSS_STREAM = 2**31 - 1

_OBJECTIVES = {
    "mean": Objective(metric_weight=lambda terms, rows: rows),
    "sum": Objective(),
    "weighted": Objective(
        finish=lambda totals: totals[0] / jnp.where(totals[1] == 0, 1, totals[1]),
        metric_weight=lambda terms, rows: terms[1],
    ),
}


@dataclass(frozen=True)
class Reduction:
    loss_fn: Callable[..., Any]
    kind: str
    has_aux: bool

    def __post_init__(self) -> None:
        if not callable(self.loss_fn):
            raise TypeError(
                f"loss_fn is a {type(self.loss_fn).__name__}. Give a function loss_fn(y, labels)."
            )
        if not isinstance(self.kind, str) or self.kind not in _OBJECTIVES:
            raise ValueError(f'reduction={self.kind!r} is unknown. Give "mean", "sum" or "weighted".')

    @property
    def objective(self) -> Objective:
        return _OBJECTIVES[self.kind]

    def terms(self, y: Any, microbatch: Microbatch) -> tuple[Any, Any]:
        """What this microbatch adds to the totals, and its metrics."""
        labels = microbatch.batch["labels"]
        key = None if microbatch.key is None else jax.random.fold_in(microbatch.key, _LOSS_STREAM)
        result = call_stateless(self.loss_fn, y, labels, **key_for(self.loss_fn, key))
        loss, aux = _pair(result, "has_aux=True", "(loss, metrics)") if self.has_aux else (result, None)
        aux = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, numbers.Number) else leaf, aux)
        if self.kind != "weighted":
            share = microbatch.rows / microbatch.total_rows if self.kind == "mean" else 1
            return _scalar(loss, "loss") * share, aux
        total, weight = _pair(loss, 'reduction="weighted"', "(sum, weight)")
        # The true weight is known only at the end. A guess keeps narrow cotangents at about their true size.
        per_row = max((array.size // microbatch.rows for array in partition(labels)[0]), default=1)
        guess = 2 ** (per_row * microbatch.total_rows).bit_length()
        return (_scalar(total, "sum") / float(guess), _scalar(weight, "weight") / float(guess)), aux


def _pair(result: Any, option: str, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"With {option}, loss_fn must return {form}, but it gave {_outline(result)}.")
    return result[0], result[1]


def _scalar(value: Any, what: str) -> Any:
    if not (is_array(value) or isinstance(value, numbers.Real)) or jnp.ndim(value):
        raise TypeError(
            f"The {what} that loss_fn returns must be a scalar, but it is {_outline(value)}. Reduce it over "
            'the examples; for metrics pass has_aux=True, and for (sum, weight) pass reduction="weighted".'
        )
    value = jnp.asarray(value)
    return value.astype(jnp.promote_types(value.dtype, jnp.float32))


def _outline(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}" if is_array(leaf) else leaf, tree)
