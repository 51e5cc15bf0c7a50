"""`while_loop`: a loop with a bound on its steps, which makes it differentiable in reverse.

A scan of conditionals would pay for every step up to the bound. Nested ones skip whole blocks, as in Patrick
Kidger's `bounded_while_loop` for Diffrax: 5 steps of at most 27, at widths (3, 3, 3), go

    ((1 2 3) (4 5 -) -) - -
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from remat._types import Array, Function, PyTree
from remat.loops.arithmetic import default_checkpoints, while_nests
from remat.loops.binomial import Binomial
from remat.loops.body import Arrays, LoopBody, compiled
from remat.loops.carries import as_arrays
from remat.loops.checks import checked_count
from remat.loops.predicates import any_active, fail_if, varying_like, where_active
from remat.loops.state import LiftedLoop
from remat.trees.callables import as_tree


def while_loop(
    cond: Function,
    body: Function,
    init: PyTree,
    *,
    max_steps: int,
    checkpoints: int | None = None,
    throw: bool = True,
) -> PyTree:
    """`lax.while_loop` with reverse-mode derivatives, at the memory and in the modes of `remat.scan`.

    Its time follows the steps taken, not `max_steps`. Reaching `max_steps` with `cond` still true raises
    a `RuntimeError`, under `jit` too; with `throw=False` the loop returns the value that it had reached.

    >>> def power(x):
    ...     return while_loop(lambda product: product < 32, lambda product: product * x, 1.0, max_steps=100)
    >>> [float(f(2.0)) for f in (power, jax.grad(power), jax.grad(jax.grad(power)))]
    [32.0, 80.0, 160.0]
    """
    max_steps = checked_count(max_steps, "max_steps", at_least=0)
    if checkpoints is None:
        checkpoints = default_checkpoints(max_steps)
    checkpoints = checked_count(checkpoints, "checkpoints", at_least=2)
    active = _truth(cond(init := as_arrays(init)))
    step = functools.partial(_step, as_tree(cond), as_tree(body))
    loop = LiftedLoop(step, varying_like(active, init), None, max_steps)
    repeats = max_steps > 0 and loop.body.can_repeat("while_loop")
    run = compiled(_Bounded(loop.body, max_steps, checkpoints if repeats else None))
    active, *carry = run(loop.consts, [active, *loop.init])
    if throw:
        message = (
            f"remat.while_loop took max_steps={max_steps} steps and its condition is still true. "
            "Raise max_steps, or pass throw=False to accept the value reached."
        )
        carry = fail_if(active, carry, message)
    return loop.finish(carry, [active])[0]


def _step(cond: Function, body: Function, carry: PyTree, _: None) -> tuple[PyTree, Array]:
    carry = body(carry)
    return carry, _truth(cond(as_arrays(carry)))


def _truth(answer: Array | bool) -> Array:
    kind = getattr(answer, "shape", None), getattr(answer, "dtype", None)
    if not isinstance(answer, bool) and kind != ((), bool):
        raise TypeError(f"while_loop's cond must return one boolean, but it returned {answer!r:.200}.")
    return jnp.asarray(answer)


@dataclass(frozen=True)
class _Bounded:
    """The ways to run a while loop. Its state is `[steps taken, whether to go on, *carry]`."""

    body: LoopBody
    max_steps: int
    checkpoints: int | None  # With none, no step is repeated.

    def __call__(self, consts: Arrays, going: Arrays) -> Arrays:
        state = [jnp.int32(0), *going]
        if self.checkpoints is None:
            return self.plain(consts, state)[1:]
        return self.checkpointed(self.checkpoints, consts, state)[1:]

    def goes_on(self, state: Arrays) -> Array:
        # One answer for the whole batch keeps a conditional from becoming a select, which skips nothing.
        return any_active(state[1]) & (state[0] < self.max_steps)

    def step(self, consts: Arrays, state: Arrays) -> Arrays:
        def advance(going: Arrays) -> Arrays:
            carry, active = self.body(consts, going[1:], [])
            return [*active, *carry]

        return [state[0] + 1, *where_active(state[1], advance, state[1:])]

    def plain(self, consts: Arrays, state: Arrays) -> Arrays:
        return lax.while_loop(self.goes_on, functools.partial(self.step, consts), state)

    def checkpointed(self, checkpoints: int, consts: Arrays, state: Arrays) -> Arrays:
        nests = while_nests(self.max_steps)
        if fitting := [widths for widths in nests if sum(widths) <= checkpoints]:
            return replace(self, body=self.body.for_checkpoints())._nested(fitting[0], consts, state)

        def forward(consts: Arrays, state: Arrays, _: Arrays) -> tuple[Arrays, Arrays, Array]:
            state = self.plain(consts, state)
            return state, [], state[0]

        again = replace(self, body=self.body.silenced())

        def step(consts: Arrays, state: Arrays, _: Arrays) -> tuple[Arrays, Arrays]:
            return again.step(consts, state), []

        binomial = Binomial(forward, step, self.max_steps, checkpoints, min(map(sum, nests)))
        return binomial(consts, state, [])[0]

    def _nested(self, widths: tuple[int, ...], consts: Arrays, state: Arrays) -> Arrays:
        run: Callable[[Arrays], Arrays] = functools.partial(self.step, consts)
        if len(widths) > 1:
            # Without this checkpoint, each skipped block would fill its stack of residuals with zeros.
            run = jax.checkpoint(functools.partial(self._nested, widths[1:], consts), prevent_cse=False)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def block(state: Arrays, _: None) -> tuple[Arrays, None]:
            return lax.cond(self.goes_on(state), run, list, state), None

        return lax.scan(block, state, length=widths[0])[0]
