"""The gradient of a flat function, as the user will compile it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import checkify

from remat.compat.jaxprs import all_eqns
from remat.planner.trace.program import Evaluate


def traced_gradient(
    evaluate: Evaluate, varied: Sequence[int], structs: Sequence[jax.ShapeDtypeStruct]
) -> jax.stages.Traced:
    """`gradient`, ready to compile. With `checkify.check`s that is under `checkify`, as the user's is."""
    step = gradient(evaluate, varied)
    traced = jax.jit(step).trace(*structs)
    # Only the gradient shows the checks in derivative rules.
    eqns = all_eqns(traced.jaxpr) if traced.jaxpr.effects else ()
    if any(eqn.primitive.name == "check" and not eqn.params["debug"] for eqn in eqns):
        return jax.jit(checkify.checkify(step)).trace(*structs)
    return traced


def gradient(evaluate: Evaluate, varied: Sequence[int]) -> Callable[..., Any]:
    """`value_and_grad` of `evaluate` as a function of all the operands."""

    def step(*operands: Any) -> Any:
        loss = of_varied(evaluate, varied, operands)
        return jax.value_and_grad(loss, has_aux=True)([operands[index] for index in varied])

    return step


def of_varied(evaluate: Evaluate, varied: Sequence[int], operands: Sequence[Any]) -> Callable[..., Any]:
    """`evaluate` as a function from a list of the `varied` operands to `(loss, other results)`."""

    def loss(changed: list[Any]) -> tuple[Any, list[Any]]:
        first, *rest = evaluate(
            *(dict(enumerate(operands)) | dict(zip(varied, changed, strict=True))).values()
        )
        return first, rest

    return loss
