"""Linearity rules: the groups of operands in which an op is linear, while the others stay fixed.

`add` has the one group (0, 1), `mul` has (0,) and (1,), and `div` has only (0,).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from remat.compat.kernels import splash_cotangents
from remat.graph.primitives.prices.cost import dtype

Groups: TypeAlias = Sequence[Sequence[int]]
LinearRule: TypeAlias = Callable[[JaxprEqn], Groups]


def groups(*operands: Sequence[int]) -> LinearRule:
    return lambda eqn: operands


def never(eqn: JaxprEqn) -> Groups:
    return []


def in_all(eqn: JaxprEqn) -> Groups:
    return [range(len(eqn.invars))]


def cast(eqn: JaxprEqn) -> Groups:
    """Rounding to an integer or a flag is not linear."""
    source, result = (dtype(var) for var in (*eqn.invars, *eqn.outvars))
    rounds = result == jnp.bool_ or (
        jnp.issubdtype(source, jnp.inexact) and not jnp.issubdtype(result, jnp.inexact)
    )
    return [] if rounds else [(0,)]


def reduced_precision(eqn: JaxprEqn) -> Groups:
    """Only if it drops no bits, as when a checkpoint puts it on a saved value."""
    own = jnp.finfo(dtype(eqn.invars[0]))  # type: ignore[no-untyped-call]
    keeps = eqn.params["exponent_bits"] >= own.nexp and eqn.params["mantissa_bits"] >= own.nmant
    return [(0,)] if keeps else []


def select(eqn: JaxprEqn) -> Groups:
    return [range(1, len(eqn.invars))]


def gather(eqn: JaxprEqn) -> Groups:
    """An index out of range must add no constant term. The default fill, NaN, only marks a mistake."""
    fill = eqn.params["fill_value"]
    fills_in = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and fill and fill == fill
    return [] if fills_in else [(0,)]


def scatter(eqn: JaxprEqn) -> Groups:
    return [(0, 2)] if eqn.params["update_jaxpr"] is None else []


def pallas(eqn: JaxprEqn) -> Groups:
    return [ports] if (ports := splash_cotangents(eqn)) else []
