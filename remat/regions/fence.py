"""A conditional that XLA cannot see through, which makes it compile a checkpoint on its own.

Without one, the CPU backend may merge a replay with the forward pass, or schedule every replay at
once, and the checkpoint then saves nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from remat.compat.versions import FENCE_NEEDED
from remat.graph.ir import inner_jaxprs
from remat.graph.respelling import respelled
from remat.graph.spellings import CONVOLUTION
from remat.regions.forms import are_plain

__all__ = ["FENCE_NEEDED", "fence_depth", "fenced", "fenced_checkpoint", "unfenced"]

# Not a real platform. Listed beside "cpu", it tells our conditionals from a user's, even once transformed.
_MARK = "remat_fence"


def fenced(flat_fun: Callable[..., Any], respell: Collection[str] = (CONVOLUTION,)) -> Callable[..., Any]:
    """`flat_fun`, usually a checkpoint, behind a fence when it is compiled for CPU.

    The fence doubles the function's lowered code. Eager calls and other platforms do not get one.
    Behind it the `respell` ops are respelled, since XLA would run convolutions slowly there.
    """
    branch = respelled(flat_fun, () if are_plain() else respell)

    def on_cpu(*args: Any) -> Any:
        opaque = lax.optimization_barrier(np.True_)
        if not isinstance(opaque, jax.core.Tracer):
            return flat_fun(*args)
        return lax.cond(opaque, branch, branch, *args)

    return lambda *args: lax.platform_dependent(*args, default=flat_fun, cpu=on_cpu, **{_MARK: on_cpu})


def fenced_checkpoint(
    flat_fun: Callable[..., Any],
    *,
    policy: Callable[..., Any] | None = None,
    respell: Collection[str] = (CONVOLUTION,),
) -> Callable[..., Any]:
    """`jax.checkpoint(flat_fun, policy=policy)`, fenced, and with the same residuals.

    A conditional returns copies of the arguments that its backward half reads, so in a scan
    `fenced(jax.checkpoint(f))` stacks the weights. A second checkpoint outside keeps the arguments
    themselves, and replays only that copying. Its barrier serves both, so other platforms get just one.
    """
    return jax.checkpoint(fenced(jax.checkpoint(flat_fun, prevent_cse=False), respell), policy=policy)


def unfenced(eqn: JaxprEqn) -> Any | None:
    """What a fence encloses, as a jaxpr of `eqn.invars[1:]`. None for any other equation.

    After differentiation, open a fence's forward and backward halves both or neither: each branch
    lays out its residuals in its own way.
    """
    platforms = eqn.params.get("branches_platforms")
    return eqn.params["branches"][-1] if platforms and _MARK in (platforms[0] or ()) else None


def fence_depth(jaxpr: Any) -> int:
    """How deeply fences nest in `jaxpr`."""
    depth = 0
    for eqn in jaxpr.eqns:
        if (body := unfenced(eqn)) is not None:
            depth = max(depth, 1 + fence_depth(body))
        else:
            depth = max([depth, *map(fence_depth, inner_jaxprs(eqn))])
    return depth
