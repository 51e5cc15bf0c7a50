"""The user's loss as a graph over flat arrays, at any number of examples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from remat.pipeline.splitting.forms import Form
from remat.trees.calls import lift
from remat.trees.partition import Static, array_paths, partition


@dataclass(frozen=True)
class Trace:
    """A jaxpr from the parameters, the batch and the key to the loss's terms and then the aux arrays."""

    jaxpr: Any
    aux: Static
    aux_paths: tuple[str, ...]


@dataclass(frozen=True)
class Loss:
    """`fun(params, batch)`. With the "weighted" reduction, its loss is a pair of a sum and a weight."""

    fun: Callable[..., Any]
    has_aux: bool
    reduction: str

    @property
    def is_weighted(self) -> bool:
        return self.reduction == "weighted"

    @property
    def terms(self) -> int:
        return 1 + self.is_weighted

    def trace(self, params: Form, batch: Form, key: Sequence[Any], rows: int) -> Trace:
        """`key` holds the key's type, or nothing."""
        found: list[Any] = []

        def flat(weights: list[Any], data: list[Any], keys: list[Any]) -> list[Any]:
            call = lift(self.fun, (params.fill(weights), batch.fill(data)), {"key": keys[0]} if keys else {})
            result = call.result(call.pure(*call.arrays))
            if call.mutates_state:
                raise ValueError(
                    "The loss mutates module state, such as batch statistics or a random stream, which a "
                    "pipeline cannot update microbatch by microbatch. Put the model in evaluation mode, and "
                    "draw random numbers from a `key` keyword."
                )
            terms, aux = self._unpack(result)
            arrays, static = partition(aux)
            found[:] = static, tuple(jax.tree_util.keystr(path) for path in array_paths(aux))
            return [*terms, *arrays]

        data = [aval.update(shape=(rows, *aval.shape[1:])) if aval.shape else aval for aval in batch.avals]
        return Trace(jax.make_jaxpr(flat)(list(params.avals), data, list(key)), *found)

    def _unpack(self, result: Any) -> tuple[list[Any], Any]:
        if self.has_aux and not _is_pair(result):
            raise TypeError(
                f"With has_aux=True the loss must return (loss, aux), but it returned {_kind(result)}."
            )
        loss, aux = result if self.has_aux else (result, None)
        if self.is_weighted and not _is_pair(loss):
            raise TypeError(
                f'With reduction="weighted" the loss must be (sum, weight), but it is {_kind(loss)}.'
            )
        terms = list(loss) if self.is_weighted else [loss]
        for term in terms:
            if isinstance(term, tuple | list | dict) or term is None or jnp.shape(term):
                hint = " If it also returns metrics, pass has_aux=True." if _is_pair(term) else ""
                raise TypeError(f"The loss must be a scalar, but it is {_kind(term)}.{hint}")
        if not jnp.issubdtype(jnp.result_type(terms[0]), jnp.floating):
            raise TypeError(f"The loss must be a float, but it is {_kind(terms[0])}.")
        return [jnp.asarray(term, jnp.result_type(term, float)) for term in terms], aux


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _kind(value: Any) -> str:
    if isinstance(value, jax.Array):
        return f"an array of type {value.dtype}{list(value.shape)}"
    return f"a {type(value).__name__}"
