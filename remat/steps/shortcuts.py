"""Finding what served an earlier call, from one flattening of its arguments.

To see whether a call has modules, and to take those apart, costs ten times what `jax.jit`'s dispatch does.
But the structure and the leaves' classes decide which leaves are traced, so that is worked out once:

    (MLP, x, 0.1)    leaves [w, b, tanh, x, 0.1]    traced [w, b, x, 0.1]    compared [tanh]

NNX objects take the long way, since their variables must be found to be written.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import jax
from jax.extend.backend import register_backend_cache

from remat._types import PyTree
from remat.placement.signature import Arguments, Leaves, StaticArguments, context
from remat.steps.modules import traced_leaves

T = TypeVar("T")

MOST_SIGNATURES = 256


@dataclass(frozen=True)
class Shortcut(Generic[T]):
    """A call's traced leaves, and a list that is shared with all calls of its signature."""

    leaves: list[PyTree]
    slot: list[T]


class Shortcuts(Generic[T]):
    def __init__(self, static: StaticArguments) -> None:
        self._static = static
        self._masks = functools.lru_cache(MOST_SIGNATURES)(lambda *structure: list[bool]())
        self._slots = functools.lru_cache(MOST_SIGNATURES)(lambda *signature: list[T]())
        register_backend_cache(self._slots, "remat.fit")

    def find(self, arguments: Arguments) -> Shortcut[T] | None:
        """None if the call has what cannot be hashed or traced."""
        static, dynamic = self._static.split(*arguments)
        leaves, tree = jax.tree.flatten(dynamic)
        classes = tuple(map(type, leaves))
        try:
            if not (mask := self._masks(tree, classes)):
                mask[:] = traced_leaves(dynamic)
            traced = list(itertools.compress(leaves, mask))
            settings = tuple(_key(x) for x, is_traced in zip(leaves, mask, strict=True) if not is_traced)
            return Shortcut(traced, self._slots(context(), static, tree, classes, settings, Leaves(traced)))
        except TypeError:
            return None


def _key(setting: Hashable) -> Hashable:
    return repr(setting) if isinstance(setting, float | complex) else setting  # 0.0 is not -0.0.
