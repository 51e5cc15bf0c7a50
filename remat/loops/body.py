"""A loop's body, traced once, as a pure function of flat lists of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from remat.graph.cpu import Workarounds
from remat.graph.ir import Graph, Value, flatten, run
from remat.graph.primitives import Effect, effects_of
from remat.graph.replays import edited_graph, keeping_jvp_rules, printing_once, silent
from remat.regions.dissolving import is_dissolved

Arrays: TypeAlias = list[Any]

# Repeating one of these would write twice, or read what a later step has since overwritten.
_UNREPEATABLE = Effect.CALLBACK | Effect.ACCESS


@dataclass(frozen=True, eq=False)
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
        # A planner chooses its own workarounds, and its files know a loss by the plain ops.
        run(self.graph.ops, env, None if is_dissolved() else Workarounds.for_loop().apply)
        return [env[value] for value in self.next_carry], [env[value] for value in self.y]

    def for_checkpoints(self) -> Body:
        """The body to put in a checkpoint in a scan. A planner opens those, and sees to this itself."""
        if is_dissolved():
            return self
        return replace(self, graph=edited_graph(edited_graph(self.graph, printing_once), keeping_jvp_rules))

    def silenced(self) -> Body:
        """The body to call for a step that has already run, and printed."""
        return replace(self, graph=edited_graph(self.graph, silent))

    @property
    def is_repeatable(self) -> bool:
        return not any(effects_of(op.eqn) & _UNREPEATABLE for op in self.graph.ops)

    @functools.cached_property
    def _key(self) -> Hashable:
        graph = self.graph
        ops = [
            (op.eqn.primitive, op.inputs, op.outputs, op.eqn.ctx, *op.eqn.params.items()) for op in graph.ops
        ]
        literals = [(value, np.asarray(literal).tobytes()) for value, literal in graph.constants.items()]
        return *ops, *literals, *graph.avals, self.consts, self.carry, self.x, self.next_carry, self.y

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._key == other._key

    def __hash__(self) -> int:
        return hash(tuple(op.eqn.primitive for op in self.graph.ops))


def compiled(loop: Callable[..., Any], **static: Hashable) -> Callable[..., Any]:
    """`loop` with its static arguments, as one program that later eager calls with an equal `Body` reuse."""
    if isinstance(jax.device_put(False), jax.core.Tracer):  # an outer jit does the compiling
        return functools.partial(loop, **static)
    return _jitted(loop, **static)


@functools.lru_cache(maxsize=32)
def _jitted(loop: Callable[..., Any], **static: Hashable) -> Callable[..., Any]:
    return jax.jit(functools.partial(loop, **static))


def trace(
    fun: Callable[..., Sequence[Any]],
    avals: Sequence[Any],
    opens: Callable[[JaxprEqn], bool] = lambda _: False,
) -> tuple[Graph, dict[Value, Any]]:
    """The graph of a flat function, and apart from it the arrays that the function closes over."""
    graph = flatten(jax.make_jaxpr(fun)(*avals), opens)
    closed = {value: const for value, const in graph.constants.items() if _is_operand(const)}
    literals = {value: const for value, const in graph.constants.items() if value not in closed}
    return replace(graph, constants=literals), closed


def _is_operand(const: Any) -> bool:
    return isinstance(const, jax.Array | jax.Ref) or bool(getattr(const, "shape", ()))
