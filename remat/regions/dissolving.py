"""Tracing with regions dissolved, so that a planner can choose afresh what to keep."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import jax

MUST_SAVE_LABEL = "remat.must_save"
MUST_RECOMPUTE_LABEL = "remat.must_recompute"
MUST_OFFLOAD_LABEL = "remat.must_offload"

_dissolved = jax.make_user_context(False)


def dissolved() -> AbstractContextManager[Any]:
    """A context in which a region emits its body inline, with no checkpoint and no fence.

    Each value about which its policy gave a `MUST_` answer is named with the matching label. The
    context is part of JAX's cache keys, so no trace is shared across it.
    """
    context: AbstractContextManager[Any] = _dissolved(True)
    return context


def is_dissolved() -> bool:
    return bool(_dissolved.value)
