"""The flag that tells code whether it is inside a region."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import JaxprEqn

from remat.graph.editing import with_edited_rules

P = ParamSpec("P")
R = TypeVar("R")

# Part of JAX's cache keys, so a jitted helper is traced once for each value.
_flag = jax.make_user_context(False)


def is_in_recompute() -> bool:
    """Whether a region's body is running or being traced in this thread, first forward pass included.

    >>> import remat
    >>> is_in_recompute(), remat.recompute(is_in_recompute)
    (False, True)
    """
    return bool(_flag.value)


class RecomputeContext(threading.local):
    """Sets the flag of `is_in_recompute`, as a context manager or a decorator. It checkpoints nothing.

    >>> with recompute_context:
    ...     recompute_context.active
    True
    """

    def __init__(self) -> None:
        self._entries: list[Any] = []  # JAX's entry objects hold one old value each, so they cannot nest.

    @property
    def active(self) -> bool:
        return is_in_recompute()

    def __enter__(self) -> RecomputeContext:
        entry = _flag(True)
        entry.__enter__()
        self._entries.append(entry)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entries.pop().__exit__(*exception)

    def __call__(self, fun: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fun)
        def flagged(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return fun(*args, **kwargs)

        return flagged

    def __repr__(self) -> str:
        return f"recompute_context(active={self.active})"


recompute_context = RecomputeContext()


def flagging_rules(eqn: JaxprEqn) -> JaxprEqn:
    """An edit that shows custom derivative rules the flag, although JAX traces them after the region ends."""
    return with_edited_rules(eqn, flagging_rules, lambda: recompute_context)
