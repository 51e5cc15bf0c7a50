"""The differences between JAX versions that regions care about."""

from __future__ import annotations

import jax

# Before 0.11.2, XLA's CPU backend undoes an unrolled checkpoint. Goes when that is the oldest version.
FENCE_NEEDED = jax.__version_info__ < (0, 11, 2)


def names_in_jvp_rules_are_saved() -> bool:
    """False under `JAX_REMAT3=1`, which applies a policy before it differentiates.

    Goes when that is the only implementation of `jax.checkpoint`.
    """
    return not jax.config.values.get("jax_remat3", False)
