"""The gradient of a flat function, as the user will compile it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax.experimental import checkify

from remat._types import Array, FlatFunction, Function, PyTree
from remat.compat.traces import needs_checkify


def traced_gradient(
    evaluate: FlatFunction, varied: Sequence[int], structs: Sequence[jax.ShapeDtypeStruct]
) -> jax.stages.Traced:
    """`gradient`, ready to compile. With `checkify.check`s that is under `checkify`, as the user's is."""
    traced = jax.jit(step := gradient(evaluate, varied)).trace(*structs)
    # Only the gradient shows the checks in derivative rules.
    return jax.jit(checkify.checkify(step)).trace(*structs) if needs_checkify(traced.jaxpr) else traced


def gradient(evaluate: FlatFunction, varied: Sequence[int]) -> Function:
    """`value_and_grad` of the first result, as a function of all the operands. The other results are aux."""

    def step(*operands: Array) -> PyTree:
        return jax.value_and_grad(with_aux(evaluate), tuple(varied), has_aux=True)(*operands)

    return step


def with_aux(evaluate: FlatFunction) -> Callable[..., tuple[Array, list[Array]]]:
    def loss(*operands: Array) -> tuple[Array, list[Array]]:
        first, *rest = evaluate(*operands)
        return first, rest

    return loss
