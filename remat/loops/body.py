"""A loop's body, traced once, as a pure function of flat lists of arrays.

Bodies compare by their ops, so an eager loop that is called again finds its compiled program. In
`scan(lambda h, x: (h @ w + x, h), ...)`, `w` is a const, and a new value of it compiles nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from remat._types import Array, Aval, FlatFunction, Function
from remat.compat.transforms import is_staging
from remat.graph.cpu import Workarounds
from remat.graph.ir import Env, Graph, Value, flatten
from remat.graph.primitives import Effect, effects_of
from remat.graph.replays import edited_graph, keeping_jvp_rules, printing_once, silent
from remat.graph.sources import warn
from remat.regions.dissolving import is_dissolved

Arrays: TypeAlias = list[Array]

# Repeating one of these would write twice, or read what a later step has since overwritten.
_UNREPEATABLE = Effect.CALLBACK | Effect.ACCESS


@dataclass(frozen=True, eq=False)
class LoopBody:
    """`(consts, carry, x) -> (carry, y)`, with no array closed over. Its graph has those in that order."""

    graph: Graph
    carry_count: int
    x_count: int

    @classmethod
    def of(
        cls, graph: Graph, consts: Iterable[Value], carry: Sequence[Value], x: Sequence[Value]
    ) -> LoopBody:
        return cls(replace(graph, inputs=(*consts, *carry, *x)), len(carry), len(x))

    def __call__(self, consts: Arrays, carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        # A planner chooses its own workarounds, and its files know a loss by the plain ops.
        cpu = Workarounds() if is_dissolved() else Workarounds.for_loop()
        outputs = self.graph(*consts, *carry, *x, apply=cpu.apply)
        return outputs[: self.carry_count], outputs[self.carry_count :]

    @property
    def x_types(self) -> list[Aval]:
        return [self.graph.avals[v] for v in self.graph.inputs[len(self.graph.inputs) - self.x_count :]]

    @property
    def y_types(self) -> list[Aval]:
        return [self.graph.avals[v] for v in self.graph.outputs[self.carry_count :]]

    def for_checkpoints(self) -> LoopBody:
        """The body to put in a checkpoint in a scan. A planner opens those, and sees to this itself."""
        if is_dissolved():
            return self
        return replace(self, graph=edited_graph(edited_graph(self.graph, printing_once), keeping_jvp_rules))

    def silenced(self) -> LoopBody:
        """The body to call for a step that has already run, and printed."""
        return replace(self, graph=edited_graph(self.graph, silent))

    def can_repeat(self, loop: str) -> bool:
        """Whether the backward pass may run it again. Warns if not."""
        if refused := any(effects_of(op.eqn) & _UNREPEATABLE for op in self.graph.ops):
            warn(
                f"The body of {loop} uses io_callback, a jax.Ref or lax.rng_uniform, so its steps cannot be "
                "repeated and the loop saves no memory. Move that out of the body, or use jax.debug.callback."
            )
        return not refused

    @functools.cached_property
    def _key(self) -> Hashable:
        graph = self.graph
        ops = [(op.eqn.primitive, op.ports, op.eqn.ctx, *op.eqn.params.items()) for op in graph.ops]
        literals = [(value, np.asarray(literal).tobytes()) for value, literal in graph.constants.items()]
        return *ops, *literals, *graph.avals, graph.inputs, graph.outputs, self.carry_count, self.x_count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoopBody) and self._key == other._key

    def __hash__(self) -> int:
        return hash(tuple(op.eqn.primitive for op in self.graph.ops))


def compiled(loop: Function) -> Function:
    """A frozen record of a loop, as one program that later eager calls of an equal record reuse."""
    # The body is already traced, so `jax.disable_jit` would show the user nothing, and unroll every step.
    return jax.disable_jit(False)(loop if is_staging() else _jitted(loop))


@functools.lru_cache(maxsize=32)
def _jitted(loop: Function) -> Function:
    return jax.jit(lambda *operands: loop(*operands))


def trace(
    fun: FlatFunction, avals: Sequence[Aval], opens: Callable[[JaxprEqn], bool] = lambda _: False
) -> tuple[Graph, Env]:
    """The graph of a flat function, and apart from it the arrays that the function closes over."""
    graph = flatten(jax.make_jaxpr(fun)(*avals), opens)
    closed = {value: const for value, const in graph.constants.items() if _is_operand(const)}
    literals = {value: const for value, const in graph.constants.items() if value not in closed}
    return replace(graph, constants=literals), closed


def _is_operand(const: Array) -> bool:
    return isinstance(const, jax.Array | jax.Ref) or bool(getattr(const, "shape", ()))
