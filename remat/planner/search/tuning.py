"""Choosing among plans that fit by running them, where the model's ranking is not trusted."""

from __future__ import annotations

import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from remat._types import Array, FlatFunction
from remat.compat.compiler import out_of_memory
from remat.compat.jaxprs import all_eqns, op_name
from remat.compat.traces import innermost
from remat.graph.ir import flatten, is_inexact
from remat.placement.hosts import all_gathered
from remat.planner.verify.measuring import GradientStep
from remat.targets.measuring import executable

_ROUNDS = 3
_WITH_ARRAYS = "Give it a budget= and call .plan_for(*args) with real arrays first, or leave out tune."


def check_tunable(step: GradientStep) -> None:
    program, target = step.program, step.target
    if not target.devices or not set(target.devices) <= set(jax.devices(target.devices[0].platform)):
        raise ValueError(f"tune=True runs the step, but this process has no {target.kind}. Leave it out.")
    if program.is_one_shard:
        raise ValueError(f"tune=True runs {program.name} alone, but it is one shard of a map. Leave it out.")
    gradient = step.traced(program.unplanned).jaxpr  # which shows the backward rules too
    if any(op.has_side_effects for op in flatten(gradient).ops):
        raise ValueError(f"tune=True would repeat the side effects of {program.name}. Leave it out.")
    for eqn in () if all(map(_is_concrete, program.operands)) else all_eqns(gradient):
        if op_name(eqn) == "while" or "callback" in op_name(eqn):
            raise ValueError(
                f"tune=True would run {program.name} on made-up values, on which its {op_name(eqn)} may "
                f"fail or never end. {_WITH_ARRAYS}"
            )


def step_seconds(step: GradientStep, forms: Sequence[FlatFunction]) -> list[float]:
    """The time of each form's gradient: the least of a few interleaved runs, on the slowest host.

    Operands that are traced or abstract get made-up values.
    """
    steps = [executable(step.traced(form), step.target) for form in forms]

    def seconds(compiled: jax.stages.Compiled) -> float:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*operands))
        return time.perf_counter() - start

    with jax.core.eval_context():
        try:
            operands = list(map(_operand, step.program.operands, step.structs, steps[0].input_shardings[0]))
            least = np.min([list(map(seconds, steps)) for _ in range(_ROUNDS)], axis=0)
        except jax.errors.JaxRuntimeError as error:
            if not out_of_memory(error):
                raise
            raise ValueError(f"There is no room to time {step.program.name} here. {_WITH_ARRAYS}") from error
        if len({device.process_index for device in step.target.devices}) > 1:
            least = all_gathered(least.view(np.uint8)).view(least.dtype).max(axis=0)
    return list(map(float, least))


def _is_concrete(operand: Array) -> bool:
    return not isinstance(innermost(operand), jax.core.Tracer | jax.ShapeDtypeStruct)


def _operand(given: Array, struct: jax.ShapeDtypeStruct, sharding: Sharding | None) -> Array:
    """Made-up floats are small and positive, which few functions turn into NaNs or denormals."""
    if _is_concrete(given):
        return innermost(given)

    def made() -> Array:
        if jnp.issubdtype(struct.dtype, jax.dtypes.prng_key):
            return jnp.zeros(struct.shape, struct.dtype)
        if not is_inexact(struct):
            return jnp.ones(struct.shape, struct.dtype)
        noise = jax.random.uniform(jax.random.key(0), struct.shape, minval=0.001, maxval=0.02)
        return noise.astype(struct.dtype)

    array: Array = jax.jit(made, out_shardings=sharding)()
    return array
