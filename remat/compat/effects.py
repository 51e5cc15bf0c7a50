"""JAX's effects, which it does not export, by the names of their classes."""

from __future__ import annotations

import enum

from jax.extend.core import Jaxpr, JaxprEqn


class Effect(enum.Flag):
    NONE = 0
    PRINT = enum.auto()  # `jax.debug.print` and `jax.debug.callback`
    CALLBACK = enum.auto()  # `io_callback`
    ACCESS = enum.auto()  # a read or a write of a `jax.Ref`
    OTHER = enum.auto()
    COLLECTIVE = enum.auto()  # the use of a named axis, which no one can observe
    SIDE_EFFECT = PRINT | CALLBACK | ACCESS | OTHER


_BY_CLASS = {
    **dict.fromkeys(("DebugEffect", "OrderedDebugEffect"), Effect.PRINT),
    **dict.fromkeys(("IOEffect", "OrderedIOEffect"), Effect.CALLBACK),
    **dict.fromkeys(("ReadEffect", "WriteEffect", "AccumEffect"), Effect.ACCESS),
    "NamedAxisEffect": Effect.COLLECTIVE,
    "InternalMutableArrayEffect": Effect.NONE,
}


def declared_effects(code: Jaxpr | JaxprEqn) -> Effect:
    found = Effect.NONE
    for effect in code.effects:
        found |= _BY_CLASS.get(type(effect).__name__, Effect.OTHER)
    return found
