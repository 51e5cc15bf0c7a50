"""Cotangents that are known to be zero. To compute with them would turn an infinite slope into a NaN."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remat.graph.ir import Env, Op, Value
from remat.pipeline.programs.cutting import Program
from remat.regions.saving import LINEAR

_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "mul"})


def run_with_zeros(program: Program, known: Mapping[Value, Any], zeros: Collection[Value]) -> Env:
    """`program(known)`, where the values in `zeros` are zero and so is every product with one."""
    env, zeros, constant = {**program.constants, **known}, set(zeros), known_zeros(program)
    for op in program.ops:
        results = op.bind(*(env[value] for value in op.inputs))
        if not zeros.isdisjoint(op.inputs) and _gives_zero(
            op, [v in zeros or v in constant for v in op.inputs]
        ):
            results = [jnp.zeros_like(result) for result in results]
            zeros.update(op.outputs)
        env.update(zip(op.outputs, results, strict=True))
    return env


def known_zeros(program: Program) -> set[Value]:
    """The values that are zero whatever the program reads, as the gradient of an unused input is."""
    zeros = _zero_constants(program)
    for op in program.ops:
        if op.name in LINEAR and zeros.issuperset(op.inputs):
            zeros.update(op.outputs)
    return zeros


def _zero_constants(program: Program) -> set[Value]:
    return {value for value, constant in program.constants.items() if _is_zero(constant)}


def _is_zero(constant: Any) -> bool:
    if isinstance(constant, jax.Array) or np.size(constant) != 1:
        return False
    # The tangent of an integer has the type float0, which holds no number to compare.
    return bool(np.asarray(constant).dtype != jax.dtypes.float0 and np.all(constant == 0))


def _gives_zero(op: Op, flags: list[bool]) -> bool:
    """`flags` says which operands are zero."""
    if op.name in _PRODUCTS:
        return any(flags)
    if op.name == "div":
        return flags[0]
    if op.name == "select_n":
        return all(flags[1:])
    return op.name in LINEAR and all(flags)
