"""Tracing with regions dissolved, so that a planner can choose afresh what to keep.

Saved plans know a loss by this trace, so what regions and loops emit in it must not change.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import jax

MUST_SAVE_LABEL = "remat.must_save"
MUST_RECOMPUTE_LABEL = "remat.must_recompute"
MUST_OFFLOAD_LABEL = "remat.must_offload"

_dissolved = jax.make_user_context(False)


def dissolved() -> AbstractContextManager[None]:
    """A context in which a region emits its body inline, with no checkpoint and no fence.

    Each value about which its policy gave a `MUST_` answer is named with the matching label. The
    context is part of JAX's cache keys, so no trace is shared across it.
    """
    context: AbstractContextManager[None] = _dissolved(True)
    return context


def is_dissolved() -> bool:
    return bool(_dissolved.value)
