"""Reversing a loop with Griewank's binomial schedule, worked out on the device as the loop runs.

The forward pass keeps only its inputs. The backward pass keeps a stack of carries: it advances from the
top of the stack, pushing as it goes, until it holds the input of the last step that it has not reversed.
This is Griewank and Walther's "Algorithm 799: revolve" (2000). For 4 steps and 2 checkpoints, where [ ] marks
a push and ' a backward step:

    [0] 0 1 [2] 2 3' 2' 0 1' 0'
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from remat._types import Array, Function, PyTree
from remat.compat.bodies import body_of
from remat.compat.transforms import cotangent_type
from remat.graph.derivatives import perturbed_results
from remat.graph.ir import Graph, Op, flatten
from remat.graph.microbatches import equal_to
from remat.graph.toolkit import Replacement, rewritten
from remat.loops.arithmetic import reach_table
from remat.loops.body import Arrays
from remat.loops.grafts import at, put
from remat.loops.modes import GATE, forward_mode_only, reverse_mode_only
from remat.loops.shardings import zeros_of
from remat.regions.dissolving import is_dissolved
from remat.trees.marks import is_inexact

Results = TypeVar("Results")
# Some of a list of arrays, by position.
_Some: TypeAlias = dict[int, Array]
# The operands, the number of steps taken, and the positions of the consts, carries and xs that vary. Those
# are keys, which JAX does not trace.
_Kept: TypeAlias = tuple[Arrays, Arrays, Arrays, Array, list[dict[int, None]]]
# The stack, and the cotangents of the consts, the carry and the xs.
_Reversal: TypeAlias = tuple["_CarryStack", list[_Some]]


@dataclass(frozen=True)
class Binomial:
    """A loop to reverse. `forward(consts, init, xs)` returns the carry, the ys and how many steps it took."""

    forward: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays, Array]]
    step: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
    max_steps: int
    checkpoints: int
    checkpoints_for_all_modes: int
    reverse: bool = False

    def __call__(self, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        @jax.custom_vjp
        def loop(consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            return self.forward(consts, init, xs)[:2]

        loop.defvjp(self._forward_pass, self._backward_pass, symbolic_zeros=True)
        results = loop(*reverse_mode_only((consts, init, xs), self._advice))
        if not is_dissolved():  # A planner knows a loss by this trace, and then calls `with_settled_loops`.
            results = _settled(loop.fun, (consts, init, xs), results)
        return equal_to(results, lambda *operands: self.forward(*operands)[:2], (consts, init, xs))

    @property
    def _advice(self) -> str:
        return (
            f"does not work on a loop of {self.max_steps} steps with checkpoints={self.checkpoints}, which "
            "allows only reverse mode and forward-over-reverse (jax.hessian). "
            f"Use checkpoints={self.checkpoints_for_all_modes} or more."
        )

    def _forward_pass(self, *operands: list[CustomVJPPrimal]) -> tuple[tuple[Arrays, Arrays], _Kept]:
        consts, init, xs = custom_vjp_primal_tree_values(operands)
        carry, ys, steps = self.forward(consts, init, xs)
        moving = [[operand.perturbed for operand in part] for part in operands]
        moving[1] = _perturbed(self.forward, (consts, init, xs), jax.tree.leaves(moving))[: len(init)]
        wanted = [{i: None for i, flag in enumerate(flags) if flag} for flags in moving]
        return forward_mode_only((carry, ys), self._advice), (consts, init, xs, steps, wanted)

    def _backward_pass(
        self, residuals: _Kept, cotangents: tuple[Arrays, Arrays]
    ) -> tuple[list[Array | None], ...]:
        consts, init, xs, steps, wanted = residuals
        d_carry, d_ys = (
            {i: d for i, d in enumerate(ds) if not isinstance(d, SymbolicZero)} for ds in cotangents
        )

        def advance(number: Array, carry: Arrays) -> Arrays:
            return self.step(consts, carry, [at(x, self._row(number)) for x in xs])[0]

        def reverse_step(done: Array, state: _Reversal) -> _Reversal:
            stack, (d_consts, d_carry, d_xs) = state
            number = steps - 1 - done
            row = self._row(number)
            stack, carry = self._descend(stack, number, advance).pop()
            d_y = {i: at(d, row) for i, d in d_ys.items() if is_inexact(d)}
            operands = consts, carry, [at(x, row) for x in xs]
            d_const, d_carry, d_x = self._pull_back(operands, wanted, d_carry, d_y)
            d_xs = {i: put(d_xs[i], row, d_x[i]) for i in d_xs}
            return stack, [jax.tree.map(jnp.add, d_consts, d_const), d_carry, d_xs]

        start = [
            {i: _zero_cotangent(consts[i]) for i in wanted[0]},
            {i: d_carry[i] if i in d_carry else _zero_cotangent(init[i]) for i in wanted[1]},
            {i: _zero_cotangent(xs[i]) for i in wanted[2]},
        ]
        stack = _CarryStack.of(init, self.checkpoints)
        _, pulled = lax.fori_loop(jnp.int32(0), steps, reverse_step, (stack, start))
        pairs = zip(forward_mode_only(pulled, self._advice), (consts, init, xs), strict=True)
        return tuple([found.get(i) for i in range(len(part))] for found, part in pairs)

    def _pull_back(
        self, operands: Sequence[Arrays], wanted: Sequence[Iterable[int]], d_carry: _Some, d_y: _Some
    ) -> Sequence[_Some]:
        """The cotangents of one step's wanted operands."""

        def step(*chosen: _Some) -> tuple[_Some, _Some]:
            pairs = zip(chosen, operands, strict=True)
            carry, y = self.step(*([new.get(i, x) for i, x in enumerate(old)] for new, old in pairs))
            return {i: carry[i] for i in d_carry}, {i: y[i] for i in d_y}

        chosen = ({i: part[i] for i in its} for its, part in zip(wanted, operands, strict=True))
        found: Sequence[_Some] = jax.vjp(step, *chosen)[1]((d_carry, d_y))
        return found

    def _descend(
        self, stack: _CarryStack, number: Array, advance: Callable[[Array, Arrays], Arrays]
    ) -> _CarryStack:
        """Push checkpoints until the top one is the input of step `number`."""
        table = np.array(reach_table(self.max_steps, self.checkpoints), np.int32)

        def push_next(stack: _CarryStack) -> _CarryStack:
            start = stack.position
            stop = start + _stride(table, number + 1 - start, self.checkpoints - stack.top)
            return stack.push(stop, lax.fori_loop(start, stop, advance, stack.peek()))

        return lax.while_loop(lambda stack: stack.position < number, push_next, stack)

    def _row(self, number: Array) -> Array:
        return self.max_steps - 1 - number if self.reverse else number


def with_settled_loops(graph: Graph) -> Graph:
    """`graph`, with `_settled` after each binomial loop that was traced without it."""
    gated = {value for op in graph.ops if op.name == GATE for value in op.outputs}

    def replacement(op: Op) -> Replacement | None:
        if op.name != "custom_vjp_call" or gated.isdisjoint(op.inputs):
            return None
        return Replacement(lambda *xs: _settled(flatten(body_of(op.eqn)), xs, op.bind(*xs)), op.inputs)

    return rewritten(graph, replacement) if gated else graph


def _settled(plain: Function, operands: Sequence[PyTree], results: Results) -> Results:
    """`results`, with tangents only where `plain(*operands)` has them. A `custom_vjp` gives one to all."""

    def rule(primals: PyTree, tangents: PyTree) -> tuple[Results, Results]:
        moving = [type(dot) is not SymbolicZero for dot in jax.tree.leaves(tangents[0])]
        dots, tree = jax.tree.flatten(tangents[1])
        pairs = zip(dots, _perturbed(plain, primals[0], moving), strict=True)
        return primals[1], jax.tree.unflatten(tree, [dot if flag else _zero(dot) for dot, flag in pairs])

    settled: jax.custom_jvp[Results] = jax.custom_jvp(lambda operands, results: results)
    settled.defjvp(rule, symbolic_zeros=True)
    return settled(operands, results)


def _perturbed(fun: Function, operands: Sequence[PyTree], moving: Sequence[bool]) -> list[bool]:
    """Which leaves of `fun(*operands)` have tangents if the `moving` leaves of `operands` do."""
    leaves, tree = jax.tree.flatten(operands)
    return perturbed_results(lambda *xs: jax.tree.leaves(fun(*jax.tree.unflatten(tree, xs))), leaves, moving)


def _stride(table: PyTree, steps: Array, slots: Array) -> Array:
    """How far on the next checkpoint goes, to reverse `steps` with `slots`, the start's included."""
    reach, reach_of_rest = at(table, slots), at(table, slots - 1)
    last_short = jnp.sum(reach < steps, dtype=jnp.int32) - 1
    stride = jnp.minimum(at(reach, last_short), steps - at(reach_of_rest, last_short))
    return jnp.where(slots == 1, steps - 1, stride)


class _CarryStack(NamedTuple):
    """Carries, each with the number of the step that it goes into."""

    carries: Arrays
    positions: Array
    top: Array

    @classmethod
    def of(cls, init: Arrays, checkpoints: int) -> _CarryStack:
        slots = checkpoints + 1  # the step being reversed passes through the last one
        return cls([lax.broadcast(x, (slots,)) for x in init], jnp.zeros(slots, jnp.int32), jnp.int32(0))

    @property
    def position(self) -> Array:
        return at(self.positions, self.top)

    def peek(self) -> Arrays:
        return [at(rows, self.top) for rows in self.carries]

    def push(self, position: Array, carry: Arrays) -> _CarryStack:
        top = self.top + 1
        carries = [put(rows, top, row) for rows, row in zip(self.carries, carry, strict=True)]
        return _CarryStack(carries, put(self.positions, top, position), top)

    def pop(self) -> tuple[_CarryStack, Arrays]:
        return _CarryStack(self.carries, self.positions, self.top - 1), self.peek()


def _zero_cotangent(x: Array) -> Array:
    return zeros_of(cotangent_type(jax.typeof(x)))


def _zero(tangent: Array | SymbolicZero) -> SymbolicZero:
    return tangent if type(tangent) is SymbolicZero else SymbolicZero(jax.typeof(tangent))
