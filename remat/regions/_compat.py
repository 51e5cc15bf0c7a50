"""The differences between JAX versions that regions care about."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax

# Before 0.11.2, XLA's CPU backend undoes an unrolled checkpoint. Goes when that is the oldest version.
FENCE_NEEDED = jax.__version_info__ < (0, 11, 2)


def names_in_rules_are_saved() -> bool:
    """False under `JAX_REMAT3=1`, which applies a policy before it differentiates.

    Goes when that is the only implementation of `jax.checkpoint`.
    """
    return not jax.config.values.get("jax_remat3", False)


def asks_custom_policies() -> bool:
    """False on 0.10 under `JAX_REMAT3=1`, which understands only `save_only_these_names`, outside fences.

    Goes when 0.11 is the oldest version.
    """
    return names_in_rules_are_saved() or jax.__version_info__ >= (0, 11)


def shard_map_like(params: Mapping[str, Any], body: Callable[..., Any]) -> Callable[..., Any]:
    """A `shard_map` of `body` with the settings of an existing equation.

    The parameter that lists its axes was renamed during 0.10. Goes when 0.11 is the oldest version.
    """
    return jax.shard_map(
        lambda *args: tuple(body(*args)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"],
        check_vma=params["check_vma"],
    )
