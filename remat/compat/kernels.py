"""The operands and parameters of cuDNN's attention and of Pallas calls."""

from __future__ import annotations

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

# Operands of cuDNN's attention. Those that a call does not use are empty.
CUDNN_BIAS, CUDNN_PAGE_TABLES, CUDNN_COTANGENT = 3, slice(8, 10), 12
# Its `layout` for BNTH. The other is BTNH.
CUDNN_HEADS_FIRST = 1

_SPLASH_BACKWARD = tuple(f"splash_{kind}_{of}" for kind in ("mha", "mqa") for of in ("dq", "dkv"))


def is_splash(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "pallas_call" and (eqn.params["name"] or "").startswith("splash_")


def splash_cotangents(eqn: JaxprEqn) -> tuple[int, ...]:
    """The operands in which a backward kernel of splash attention is linear. Other kernels have none."""
    if not (eqn.params["name"] or "").startswith(_SPLASH_BACKWARD):
        return ()
    # After q, k, v and the logsumexp: the output's cotangent, and its product with the output.
    dtypes = (getattr(var.aval, "dtype", int) for var in eqn.invars)
    return tuple(port for port, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.inexact))[-2:]


def axis_picked(index_map: Jaxpr, step: int) -> int | None:
    """The axis of an operand whose block is numbered by this axis of a kernel's grid."""
    jaxpr = index_map.jaxpr
    return next((axis for axis, var in enumerate(jaxpr.outvars) if var is jaxpr.invars[step]), None)
