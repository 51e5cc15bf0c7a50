"""What differs between the supported versions of JAX and XLA, and between their modes."""

from __future__ import annotations

import jax

# Before 0.12, linearising a scan inlines the `custom_jvp`s in it. Goes when that is the oldest version.
LOOPS_DROP_JVP_RULES = jax.__version_info__ < (0, 12)

# Before 0.11.2, a constant cotangent (that of `ys.sum()`) is built whole if a scan carries it. Goes when that
# is the oldest version.
LOOPS_BUILD_CONSTANT_CARRIES = jax.__version_info__ < (0, 11, 2)

# Before 0.11.2, XLA's CPU backend undoes an unrolled checkpoint. Goes when that is the oldest version.
FENCE_NEEDED = jax.__version_info__ < (0, 11, 2)

# On 0.12, XLA's CPU backend can die with SIGFPE on an array whose size is a multiple of this. 0.10 does not.
# Goes when no supported version does.
FATAL_ELEMENTS_ON_CPU = 2**36 if jax.__version_info__ >= (0, 11) else None


def names_in_rules_are_saved() -> bool:
    """False under `JAX_REMAT3=1`, which applies a policy before it differentiates.

    Goes when that is the only implementation of `jax.checkpoint`.
    """
    return not jax.config.values.get("jax_remat3", False)


def rules_skip_unread_results() -> bool:
    """False under `JAX_CUSTOM_JVP3=1`, which pulls zeros back from a `custom_jvp`'s unread results.

    Goes when JAX leaves them out there too.
    """
    return not jax.config.values.get("jax_custom_jvp3", False)


def policy_name(policy: object) -> str | None:
    """For one of `jax.checkpoint_policies`, its name, or that of the function that made it."""
    name: str = getattr(policy, "__qualname__", type(policy).__name__)
    return name.split(".")[0] if str(getattr(policy, "__module__", "")).startswith("jax.") else None


def asks_custom_policies() -> bool:
    """False on 0.10 under `JAX_REMAT3=1`, which understands only `save_only_these_names`, outside fences.

    Goes when 0.11 is the oldest version.
    """
    return names_in_rules_are_saved() or jax.__version_info__ >= (0, 11)
