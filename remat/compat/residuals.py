"""How differentiation chooses residuals, and what it puts round them.

Each fact holds from 0.10 to 0.12, and goes when JAX documents a list of residuals with their sources.
"""

from __future__ import annotations

from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, primitives

from remat._types import Function
from remat.compat.jaxprs import op_name, op_params

# Differentiation wraps residuals in these, under its own source lines.
RESIDUAL_WRAPPERS = frozenset({"reduce_precision", "optimization_barrier", "copy"})
# With these, each branch of a cond fills the places of the others' residuals. Which one varies by version.
RESIDUAL_FILLERS = frozenset({"broadcast_in_dim", "empty", "empty2"})


def policy_saves(policy: Function, eqn: JaxprEqn) -> bool:
    """Whether a policy of `jax.checkpoint` saves or offloads the results of `eqn`, asked as JAX asks."""
    primitive = primitives.name_p if op_name(eqn) == "name" else eqn.primitive
    answer = policy(primitive, *(var.aval for var in eqn.invars), **op_params(eqn))
    return bool(answer) and answer is not Recompute
