"""How `jax.jit` chooses between tracing a function and running an executable that it has.

All of it holds on jax 0.10 to 0.12. Each part goes when JAX has a public way to ask.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import jax
from jax.extend.core import find_top_trace

from remat._types import PyTree


def is_top_level() -> bool:
    """Whether no transformation is under way."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def runs_executables() -> bool:
    """Whether a jitted call made now would go straight to an executable."""
    debugging = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
    return is_top_level() and not any(getattr(jax.config, name) for name in debugging)


def declined_to_trace(error: RuntimeError) -> bool:
    """Whether this is how a jitted function refuses a new signature under `jax.no_tracing`."""
    return "no_tracing" in str(error)


def trace_context() -> Hashable:
    """Stands for the settings that key JAX's traces: precision, x64, user contexts, the abstract mesh.

    JAX keeps them private, but traces a function again, which makes a new token, whenever they change.
    """
    token: Hashable = _new_token.trace().out_tree
    return token


@jax.tree_util.register_static
class _Token:
    """Equal only to itself."""


@jax.jit
def _new_token() -> _Token:
    return _Token()


def dispatch_facts(leaves: Sequence[PyTree]) -> tuple[list[Hashable], list[Hashable], list[bool]]:
    """The type, sharding and commitment of each leaf. Reading `aval` is faster than `jax.typeof`."""
    try:
        return [x.aval for x in leaves], [x.sharding for x in leaves], [x.committed for x in leaves]
    except AttributeError:  # NumPy arrays and Python numbers
        return (
            [getattr(x, "aval", None) or jax.typeof(x) for x in leaves],
            [getattr(x, "sharding", None) for x in leaves],
            [getattr(x, "committed", False) for x in leaves],
        )
