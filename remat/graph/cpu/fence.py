"""A conditional that XLA cannot see through, which makes it compile a checkpoint on its own.

Without one, the CPU backend may merge a replay with the forward pass, or schedule every replay at
once, and the checkpoint then saves nothing. The fence is, with both branches the same:

    lax.cond(lax.optimization_barrier(True), checkpoint(f), checkpoint(f), *args)
"""

from __future__ import annotations

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from remat._types import Array, Function, PyTree
from remat.compat.jaxprs import inner_jaxprs

# Not a real platform. Listed beside "cpu", it tells our conditionals from a user's, even once transformed.
_MARK = "remat_fence"


def behind_fence(fun: Function, fast: Function) -> Function:
    """A flat function `fun`, or when it is compiled for CPU, the equal function `fast` behind a fence.

    The fence doubles the function's lowered code. Eager calls and other platforms do not get one.
    """

    def on_cpu(*args: Array) -> PyTree:
        opaque = lax.optimization_barrier(np.True_)
        if not isinstance(opaque, jax.core.Tracer):
            return fun(*args)
        return lax.cond(opaque, fast, fast, *args)

    return lambda *args: lax.platform_dependent(*args, default=fun, cpu=on_cpu, **{_MARK: on_cpu})


def unfenced(eqn: JaxprEqn) -> Jaxpr | None:
    """What a fence encloses, as a jaxpr of `eqn.invars[1:]`. None for any other equation.

    After differentiation, open a fence's forward and backward halves both or neither: each branch
    lays out its residuals in its own way.
    """
    platforms = eqn.params.get("branches_platforms")
    return eqn.params["branches"][-1] if platforms and _MARK in (platforms[0] or ()) else None


def fence_depth(jaxpr: Jaxpr) -> int:
    """How deeply fences nest in `jaxpr`."""
    depth = 0
    for eqn in jaxpr.eqns:
        if (body := unfenced(eqn)) is not None:
            depth = max(depth, 1 + fence_depth(body))
        else:
            depth = max([depth, *map(fence_depth, inner_jaxprs(eqn))])
    return depth
