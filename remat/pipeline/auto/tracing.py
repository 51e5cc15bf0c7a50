"""The user's loss as a graph over flat arrays, at any number of examples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from remat.pipeline.auto.forms import Form
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.trees.calls import lift
from remat.trees.partition import Static, partition


def trace(loss: Reduction, params: Form, batch: Form, key: Sequence[Any], rows: int) -> tuple[Any, Static]:
    """A jaxpr from the parameters, the batch and the key to the terms and the aux arrays, and aux's form.

    `key` holds the key's type, or nothing.
    """
    found: list[Static] = []

    def flat(weights: list[Any], data: list[Any], keys: list[Any]) -> list[Any]:
        call = lift(loss.loss_fn, (params.fill(weights), batch.fill(data)), {"key": keys[0]} if keys else {})
        result = call.result(call.pure(*call.arrays))
        if call.mutates_state:
            raise ValueError(
                "The loss mutates module state, such as batch statistics or a random stream, which a "
                "pipeline cannot update microbatch by microbatch. Put the model in evaluation mode, and "
                "draw random numbers from a `key` keyword."
            )
        terms, aux = loss.unpack(result)
        arrays, static = partition(aux)
        found.append(static)
        return [*terms, *arrays]

    data = [aval.update(shape=(rows, *aval.shape[1:])) if aval.shape else aval for aval in batch.avals]
    return jax.make_jaxpr(flat)(list(params.avals), data, list(key)), found[-1]
