"""Regions and loops in their plain forms: no op respelled, and no array carried in place.

A saved plan knows its loss by the ops that it traces to with regions dissolved. So the plain forms have to
stay as they are, and a better form applies only outside this context.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import jax

from remat.regions.dissolving import is_dissolved

_plain = jax.make_user_context(False)


def plain_forms(wanted: bool) -> AbstractContextManager[Any]:
    """A context with plain forms, if they are `wanted` here or further out. JAX's caches tell it apart."""
    context: AbstractContextManager[Any] = _plain(wanted or _plain.value)
    return context


def are_plain() -> bool:
    return bool(_plain.value) or is_dissolved()
