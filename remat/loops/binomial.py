"""Reversing a loop with Griewank's binomial schedule, worked out on the device as the loop runs.

The forward pass keeps only its inputs. The backward pass keeps a stack of carries: it advances from the
top of the stack, pushing as it goes, until it holds the input of the last step that it has not reversed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from remat.compat.bodies import body_of
from remat.graph.derivatives import perturbed_results
from remat.graph.ir import Graph, Op, flatten
from remat.graph.microbatches import equal_to
from remat.graph.toolkit import Replacement, rewritten
from remat.loops.arithmetic import reach_table
from remat.loops.body import Arrays
from remat.loops.modes import GATE, forward_mode_only, reverse_mode_only
from remat.loops.shardings import zeros_of
from remat.loops.slices import at, put
from remat.regions.dissolving import is_dissolved
from remat.trees.marks import is_inexact

Results = TypeVar("Results")


@dataclass(frozen=True)
class Binomial:
    """A loop to reverse. `forward(consts, init, xs)` returns the carry, the ys and how many steps it took."""

    forward: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays, Any]]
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

    def _forward_pass(self, *operands: Arrays) -> tuple[tuple[Arrays, Arrays], Any]:
        consts, init, xs = custom_vjp_primal_tree_values(operands)
        carry, ys, steps = self.forward(consts, init, xs)
        moving = [operand.perturbed for part in operands for operand in part]
        wanted = _Wanted(
            _where([const.perturbed for const in operands[0]]),
            _where(_perturbed(self.forward, (consts, init, xs), moving)[: len(init)]),
            _where([x.perturbed for x in operands[2]]),
        )
        return forward_mode_only((carry, ys), self._advice), (consts, init, xs, steps, wanted)

    def _backward_pass(self, residuals: Any, cotangents: tuple[Arrays, Arrays]) -> tuple[Arrays, ...]:
        consts, init, xs, steps, wanted = residuals
        d_carry = cotangents[0]
        d_ys = {
            i: d for i, d in enumerate(cotangents[1]) if not isinstance(d, SymbolicZero) and is_inexact(d)
        }

        def advance(number: Any, carry: Arrays) -> Arrays:
            return self.step(consts, carry, [at(x, self._row(number)) for x in xs])[0]

        def reverse_step(done: Any, state: Any) -> Any:
            stack, (d_consts, d_carry, d_xs) = state
            number = steps - 1 - done
            row = self._row(number)
            stack, carry = self._descend(stack, number, advance).pop()
            d_y = {i: at(d, row) for i, d in d_ys.items()}
            d_const, d_carry, d_x = self._pull_back(
                (consts, carry, [at(x, row) for x in xs]), wanted, d_carry, d_y
            )
            d_xs = {i: put(d_xs[i], row, d_x[i]) for i in d_xs}
            return stack, (jax.tree.map(jnp.add, d_consts, d_const), d_carry, d_xs)

        start = (
            {i: _zero_cotangent(consts[i]) for i in wanted.consts},
            {
                i: _zero_cotangent(init[i]) if isinstance(d_carry[i], SymbolicZero) else d_carry[i]
                for i in wanted.carry
            },
            {i: _zero_cotangent(xs[i]) for i in wanted.xs},
        )
        _, found = lax.fori_loop(
            jnp.int32(0), steps, reverse_step, (_Stack.of(init, self.checkpoints), start)
        )
        found = forward_mode_only(found, self._advice)
        return tuple(
            [d.get(i) for i in range(len(part))] for d, part in zip(found, (consts, init, xs), strict=True)
        )

    def _pull_back(self, operands: Sequence[Arrays], wanted: _Wanted, d_carry: Any, d_y: Any) -> Any:
        """The cotangents of one step's wanted operands, as dicts by position."""

        def step(*chosen: dict[int, Any]) -> Any:
            merged = (
                [new.get(i, old) for i, old in enumerate(part)]
                for new, part in zip(chosen, operands, strict=True)
            )
            carry, y = self.step(*merged)
            return {i: carry[i] for i in d_carry}, {i: y[i] for i in d_y}

        positions = wanted.consts, wanted.carry, wanted.xs
        chosen = ({i: part[i] for i in its} for its, part in zip(positions, operands, strict=True))
        return jax.vjp(step, *chosen)[1]((d_carry, d_y))

    def _descend(self, stack: _Stack, number: Any, advance: Callable[[Any, Arrays], Arrays]) -> _Stack:
        """Push checkpoints until the top one is the input of step `number`."""
        table = np.array(reach_table(self.max_steps, self.checkpoints), np.int32)

        def push_next(stack: _Stack) -> _Stack:
            start = stack.position
            stop = start + _stride(table, number + 1 - start, self.checkpoints - stack.top)
            return stack.push(stop, lax.fori_loop(start, stop, advance, stack.peek()))

        return lax.while_loop(lambda stack: stack.position < number, push_next, stack)

    def _row(self, number: Any) -> Any:
        return self.max_steps - 1 - number if self.reverse else number


def with_settled_loops(graph: Graph) -> Graph:
    """`graph`, with `_settled` after each binomial loop that was traced without it."""
    gated = {value for op in graph.ops if op.name == GATE for value in op.outputs}

    def replacement(op: Op) -> Replacement | None:
        if op.name != "custom_vjp_call" or gated.isdisjoint(op.inputs):
            return None
        return Replacement(lambda *xs: _settled(flatten(body_of(op.eqn)), xs, op.bind(*xs)), op.inputs)

    return rewritten(graph, replacement) if gated else graph


def _settled(plain: Callable[..., Any], operands: Sequence[Any], results: Results) -> Results:
    """`results`, with tangents only where `plain(*operands)` has them. A `custom_vjp` gives one to all."""

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        moving = [type(dot) is not SymbolicZero for dot in jax.tree.leaves(tangents[0])]
        dots, tree = jax.tree.flatten(tangents[1])
        pairs = zip(dots, _perturbed(plain, primals[0], moving), strict=True)
        return primals[1], jax.tree.unflatten(tree, [dot if flag else _zero(dot) for dot, flag in pairs])

    settled: jax.custom_jvp[Results] = jax.custom_jvp(lambda operands, results: results)
    settled.defjvp(rule, symbolic_zeros=True)
    return settled(operands, results)


def _perturbed(fun: Callable[..., Any], operands: Sequence[Any], moving: Sequence[bool]) -> list[bool]:
    """Which leaves of `fun(*operands)` have tangents if the `moving` leaves of `operands` do."""
    leaves, tree = jax.tree.flatten(operands)
    return perturbed_results(lambda *xs: jax.tree.leaves(fun(*jax.tree.unflatten(tree, xs))), leaves, moving)


def _stride(table: Any, steps: Any, slots: Any) -> Any:
    """How far on the next checkpoint goes, to reverse `steps` with `slots`, the start's included."""
    reach, reach_of_rest = at(table, slots), at(table, slots - 1)
    last_short = jnp.sum(reach < steps, dtype=jnp.int32) - 1
    stride = jnp.minimum(at(reach, last_short), steps - at(reach_of_rest, last_short))
    return jnp.where(slots == 1, steps - 1, stride)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Stack:
    """Carries, each with the number of the step that it goes into."""

    carries: Arrays
    positions: Any
    top: Any

    @classmethod
    def of(cls, init: Arrays, checkpoints: int) -> _Stack:
        slots = checkpoints + 1  # the step being reversed passes through the last one
        return cls([lax.broadcast(x, (slots,)) for x in init], jnp.zeros(slots, jnp.int32), jnp.int32(0))

    @property
    def position(self) -> Any:
        return at(self.positions, self.top)

    def peek(self) -> Arrays:
        return [at(rows, self.top) for rows in self.carries]

    def push(self, position: Any, carry: Arrays) -> _Stack:
        top = self.top + 1
        carries = [put(rows, top, row) for rows, row in zip(self.carries, carry, strict=True)]
        return _Stack(carries, put(self.positions, top, position), top)

    def pop(self) -> tuple[_Stack, Arrays]:
        return _Stack(self.carries, self.positions, self.top - 1), self.peek()


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    """The positions of the operands that need a cotangent."""

    consts: tuple[int, ...]
    carry: tuple[int, ...]
    xs: tuple[int, ...]


def _zero(tangent: Any) -> SymbolicZero:
    return tangent if type(tangent) is SymbolicZero else SymbolicZero(jax.typeof(tangent))


def _zero_cotangent(x: Any) -> Any:
    return zeros_of(jax.typeof(x).to_ct_aval())


def _where(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple(position for position, flag in enumerate(flags) if flag)
