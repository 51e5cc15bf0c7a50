"""The flag that tells code whether it is inside a region.

A custom derivative rule must see the flag that its function saw, or value and gradient would disagree. JAX
calls it later, so each rule is wrapped to set the flag again: in a region's trace by an edit, and under
`recompute_context`, which traces nothing, on its way to the transformation that will call it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from remat._types import Array, FlatFunction
from remat.compat.transforms import interposed
from remat.graph.editing import edited, with_edited_bodies, with_edited_rules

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
        self._entries: list[contextlib.ExitStack] = []

    @property
    def active(self) -> bool:
        return is_in_recompute()

    def __enter__(self) -> RecomputeContext:
        self._entries.append(entry := contextlib.ExitStack())
        entry.enter_context(_flag(True))
        entry.enter_context(interposed(_flagging_at_any_depth, lambda: self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._entries.pop().close()

    def __call__(self, fun: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fun)
        def flagged(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return fun(*args, **kwargs)

        return flagged

    def __repr__(self) -> str:
        return f"recompute_context(active={self.active})"


recompute_context = RecomputeContext()


def flagged_trace(fun: FlatFunction, *arrays: Array) -> Jaxpr:
    """The jaxpr of `fun` with the flag set, for it and for its custom rules."""
    with _flag(True):
        return edited(jax.make_jaxpr(fun)(*arrays), _flagging_rules)


def _flagging_rules(eqn: JaxprEqn) -> JaxprEqn:
    return with_edited_rules(eqn, _flagging_rules, lambda: recompute_context)


def _flagging_at_any_depth(eqn: JaxprEqn) -> JaxprEqn:
    return _flagging_rules(with_edited_bodies(eqn, _flagging_rules))
