"""What `jax.jit` would dispatch a call on, gathered cheaply enough to do on every call.

For `f(x, mode="train")` with `mode` static, that is the settings in force, `("mode", str, "train")`, the
structure of the other arguments, and the type and placement of `x`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax

from remat._types import Function, PyTree
from remat.compat.dispatch import declined_to_trace, dispatch_facts, trace_context
from remat.trees.calls import parameters_of

Arguments: TypeAlias = tuple[Sequence[PyTree], dict[str, PyTree]]
# The position or the name of each static argument, its type and its value.
Statics: TypeAlias = tuple[tuple[int | str, type, Hashable], ...]

# Calls in a row with one signature, after which the next is expected to have it too. A wrong guess is slow.
_STREAK = 8


@dataclass(frozen=True)
class StaticArguments:
    """The positions and names of a function's static arguments."""

    positions: frozenset[int]
    names: frozenset[str]

    @classmethod
    def of(
        cls, fun: Function, argnums: int | Iterable[int] | None, argnames: str | Iterable[str] | None
    ) -> StaticArguments:
        """As in `jax.jit`, when only one of the two is given, the other follows from the signature."""
        positions = {argnums} if isinstance(argnums, int) else set(argnums or ())
        names = {argnames} if isinstance(argnames, str) else set(argnames or ())
        if (argnums is None) != (argnames is None):
            for position, p in enumerate(parameters_of(fun)):
                if p.kind is p.POSITIONAL_OR_KEYWORD and (position in positions or p.name in names):
                    positions.add(position)
                    names.add(p.name)
        return cls(frozenset(positions), frozenset(names))

    def split(self, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> tuple[Statics, Arguments]:
        """The static arguments as a key, in which 1 and 1.0 differ, and the other arguments."""
        if not (self.positions or self.names):
            return (), (args, kwargs)
        static: dict[int | str, Hashable] = {
            i: arg for i, arg in enumerate(args) if i in self.positions or i - len(args) in self.positions
        }
        static.update((name, kwargs[name]) for name in self.names if name in kwargs)
        return tuple((where, type(value), value) for where, value in static.items()), (
            tuple(arg for i, arg in enumerate(args) if i not in static),
            {name: arg for name, arg in kwargs.items() if name not in static},
        )

    @staticmethod
    def joined(static: Statics, dynamic: Arguments) -> Arguments:
        """The inverse of `split`."""
        args, kwargs = list(dynamic[0]), dict(dynamic[1])
        for where, _, value in static:
            if isinstance(where, str):
                kwargs[where] = value
            else:
                args.insert(where, value)
        return tuple(args), kwargs


class Streak:
    """Serves a run of calls with one signature at the speed of the `jax.jit` that knows it.

    Looking a signature up in Python costs time per leaf. Told not to trace, `jax.jit` serves the one that it
    knows, and declines any other before running anything.
    """

    def __init__(self) -> None:
        self._last: tuple[Function | None, int] = None, 0

    def note(self, jitted: Function | None) -> None:
        """A call was just served by `jitted`, or in another way."""
        last, count = self._last
        self._last = jitted, count + 1 if jitted is last else 1

    def attempt(self, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> tuple[PyTree, ...]:
        """The call's result alone, or nothing if it was not run."""
        jitted, count = self._last
        if count >= _STREAK and jitted is not None:
            try:
                with jax.no_tracing(True):
                    return (jitted(*args, **kwargs),)
            except RuntimeError as error:
                if not declined_to_trace(error):
                    raise
                self._last = None, 0
        return ()


class Leaves:
    """The types and placements of a call's leaves.

    Only the ends are hashed. Hashing a sharding is slow, and comparing one with itself is not.
    """

    __slots__ = ("_facts", "_hash")

    def __init__(self, leaves: list[PyTree]) -> None:
        self._facts = avals, shardings, _ = dispatch_facts(leaves)
        self._hash = hash((*avals[:1], *avals[-1:], *shardings[:1], *shardings[-1:]))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Leaves) and self._facts == other._facts


def context() -> Hashable:
    """The settings that a call is made under: precision, x64, user contexts, the mesh, the default device."""
    return trace_context(), jax.sharding.get_mesh(), jax.default_device.value
