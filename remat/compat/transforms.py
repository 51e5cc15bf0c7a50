"""What JAX's transformations tell a primitive's rules, and how to stand between them and the user's code.

All of it is the same in every supported version.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import (
    JaxprEqn,
    Primitive,
    find_top_trace,
    new_jaxpr_eqn,
    set_current_trace,
)

from remat._types import Array, Aval, Function, Params, PyTree
from remat.compat.dispatch import is_top_level
from remat.compat.rules import Context


def is_staging() -> bool:
    """Whether ops are being recorded for a compiler, as under `jit` but not under `grad` alone."""
    return isinstance(jax.device_put(False), jax.core.Tracer)


def known_values(trace: Any, arrays: Iterable[Array]) -> list[Array]:
    """Those of a partial evaluation rule's operands that are known."""
    values = (trace.to_jaxpr_tracer(array).pval.get_known() for array in arrays)
    return [value for value in values if value is not None]


def cotangent_type(aval: Aval) -> Aval:
    """It differs from `aval` in weakness, and in sums over devices that are pending."""
    cotangent: Aval = aval.to_ct_aval()
    return cotangent


def interposed(edit: Callable[[JaxprEqn], JaxprEqn], context: Context) -> AbstractContextManager[object]:
    """A context in which the transformation under way gets each op with `edit` applied to its parameters.

    Functions that it is handed, such as custom rules, run in `context` whenever it calls them. No value
    becomes a tracer, and Flax sees the same trace. With no transformation under way, this does nothing.
    """
    if is_top_level():
        return contextlib.nullcontext()
    return set_current_trace(_Interposer(find_top_trace(()), edit, context))


class _Interposer:
    """JAX hands every op to one of the current trace's `process_` methods."""

    def __init__(self, trace: Any, edit: Callable[[JaxprEqn], JaxprEqn], context: Context) -> None:
        self._inner, self._edit, self._context = trace, edit, context

    def process_primitive(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> PyTree:
        eqn = self._edit(new_jaxpr_eqn([], [], primitive, params, frozenset()))
        return self._inner.process_primitive(primitive, operands, eqn.params)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        if not name.startswith("process_"):
            return member
        return lambda *args, **params: member(*map(self._in_context, args), **params)

    def _in_context(self, argument: Any) -> Any:
        if isinstance(argument, linear_util.WrappedFun):
            return linear_util.transformation2(_call_in)(argument, self._context)
        return functools.partial(_call_in, argument, self._context) if callable(argument) else argument


def _call_in(function: Function, context: Context, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    with context():
        return function(*args, **kwargs)
