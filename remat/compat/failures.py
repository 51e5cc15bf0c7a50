"""When and how JAX fails round a call of a compiled program. No supported version differs."""

from __future__ import annotations

import jax
from jax.extend.core import JaxprEqn


def may_fail_late(eqn: JaxprEqn) -> bool:
    """Whether it runs Python or foreign code, whose error shows only when a result is awaited.

    Goes when JAX declares that as an effect, which `pure_callback` and `ffi_call` do not.
    """
    return "callback" in eqn.primitive.name or eqn.primitive.name == "ffi_call"


def with_prefix(error: Exception, prefix: str) -> Exception:
    """`error`, with `prefix` before its message or else as a note.

    A `JaxRuntimeError` may not make its text from `args`, so that one is built anew.
    """
    if isinstance(error, jax.errors.JaxRuntimeError):
        renamed: Exception = type(error)(f"{prefix}: {error}")
        return renamed
    args = error.args
    if len(args) <= 1:
        error.args = (f"{prefix}: {args[0]}" if args else prefix,)
    if prefix not in str(error):
        error.args = args
        error.add_note(f"{prefix}.")
    return error
