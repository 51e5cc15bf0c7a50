"""What `jax.jit` would dispatch a call on, gathered cheaply enough to do on every call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax.extend.core import find_top_trace

Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]


@dataclass(frozen=True)
class StaticArguments:
    """The positions and names of a function's static arguments."""

    positions: frozenset[int]
    names: frozenset[str]

    @classmethod
    def of(
        cls,
        fun: Callable[..., Any],
        argnums: int | Iterable[int] | None,
        argnames: str | Iterable[str] | None,
    ) -> StaticArguments:
        """As in `jax.jit`, when only one of the two is given, the other follows from the signature."""
        positions = {argnums} if isinstance(argnums, int) else set(argnums or ())
        names = {argnames} if isinstance(argnames, str) else set(argnames or ())
        if (argnums is None) != (argnames is None):
            for position, parameter in enumerate(_parameters(fun)):
                either_way = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                if either_way and (position in positions or parameter.name in names):
                    positions.add(position)
                    names.add(parameter.name)
        return cls(frozenset(positions), frozenset(names))

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Arguments]:
        """The static arguments as a key, in which 1 and 1.0 differ, and the other arguments."""
        if not (self.positions or self.names):
            return (), (args, kwargs)
        static: dict[int | str, Any] = {
            i: arg for i, arg in enumerate(args) if i in self.positions or i - len(args) in self.positions
        }
        static.update((name, kwargs[name]) for name in self.names if name in kwargs)
        return tuple((where, type(value), value) for where, value in static.items()), (
            tuple(arg for i, arg in enumerate(args) if i not in static),
            {name: arg for name, arg in kwargs.items() if name not in static},
        )


class Leaves:
    """The types and placements of a call's leaves.

    Only the ends are hashed. Hashing a sharding is slow, and comparing one with itself is not.
    """

    __slots__ = ("_facts", "_hash")

    def __init__(self, leaves: list[Any]) -> None:
        try:
            avals = [leaf.aval for leaf in leaves]
            shardings, committed = [leaf.sharding for leaf in leaves], [leaf.committed for leaf in leaves]
        except AttributeError:  # the same, more slowly, for NumPy arrays and Python numbers
            avals = [getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in leaves]
            shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
            committed = [getattr(leaf, "committed", False) for leaf in leaves]
        self._facts = avals, shardings, committed
        self._hash = hash((*avals[:1], *avals[-1:], *shardings[:1], *shardings[-1:]))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Leaves) and self._facts == other._facts


def runs_executables() -> bool:
    """Whether a jitted call made now would go straight to an executable."""
    config: Any = jax.config
    debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    return not debugging and type(find_top_trace(())).__name__ == "EvalTrace"


def context() -> Hashable:
    """The settings that a call is made under: precision, x64, user contexts, the mesh, the default device."""
    return _trace_context.trace().out_tree, jax.sharding.get_mesh(), jax.default_device.value


def surroundings() -> list[Any]:
    """`context()` for comparing programs. A current mesh replaces JAX's part, which holds its names."""
    mesh = jax.sharding.get_mesh()
    return [_trace_context.trace().out_tree if mesh.empty else mesh, jax.default_device.value]


@jax.tree_util.register_static
class _Token:
    """Equal only to itself."""


@jax.jit
def _trace_context() -> _Token:
    """JAX keeps its trace context private, but traces this again, making a new token, whenever it changes."""
    return _Token()


def _parameters(fun: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    try:
        return inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):  # some built-ins have no signature
        return ()
