"""A loop's body, traced once, as a pure function of flat lists of arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax

from remat.graph.ir import Graph, Value, flatten, run

Arrays: TypeAlias = list[Any]

# Repeating one of these would write twice, or read what a later step has since overwritten.
_UNREPEATABLE = frozenset({"IOEffect", "OrderedIOEffect", "ReadEffect", "WriteEffect", "AccumEffect"})


@dataclass(frozen=True)
class Body:
    """`(consts, carry, x) -> (carry, y)`, with no array closed over. The fields name the graph's values."""

    graph: Graph
    consts: tuple[Value, ...]
    carry: tuple[Value, ...]
    x: tuple[Value, ...]
    next_carry: tuple[Value, ...]
    y: tuple[Value, ...]

    def __call__(self, consts: Arrays, carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        env = dict(self.graph.constants)
        env.update(zip((*self.consts, *self.carry, *self.x), (*consts, *carry, *x), strict=True))
        run(self.graph.ops, env)
        return [env[value] for value in self.next_carry], [env[value] for value in self.y]

    @property
    def is_repeatable(self) -> bool:
        return not any(type(e).__name__ in _UNREPEATABLE for op in self.graph.ops for e in op.eqn.effects)


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Graph, dict[Value, Any]]:
    """The graph of a flat function, and apart from it the arrays that the function closes over."""
    graph = flatten(jax.make_jaxpr(fun)(*avals), opens=lambda _: False)
    closed = {value: const for value, const in graph.constants.items() if _is_operand(const)}
    literals = {value: const for value, const in graph.constants.items() if value not in closed}
    return replace(graph, constants=literals), closed


def _is_operand(const: Any) -> bool:
    return isinstance(const, jax.Array) or bool(getattr(const, "shape", ()))
