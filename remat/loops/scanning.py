"""`scan`: `lax.scan` whose backward pass holds few carries."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from remat._types import Array, PyTree
from remat.loops.arithmetic import default_checkpoints, loop_options, nest
from remat.loops.binomial import Binomial
from remat.loops.body import Arrays, LoopBody, compiled
from remat.loops.carries import as_arrays
from remat.loops.checks import checked_count, one_length
from remat.loops.nested import nested_scan
from remat.loops.state import LiftedLoop
from remat.trees.marks import is_array


def scan(
    f: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    checkpoints: int | None = None,
    unroll: int | bool = 1,
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, whose gradient holds about 2√T carries instead of T, for two more forward passes.

    `checkpoints=n` holds at most 2n + 16 and repeats more steps. Every derivative mode works while nested
    scans can meet n (from 24 for 4,096 steps); below that, reverse mode and forward-over-reverse do.
    `f`, `init` and `xs` may hold Flax or Equinox models, and Flax state is updated once per step.

    >>> def final(rate):
    ...     return scan(lambda x, _: (rate * x, None), 1.0, length=10, checkpoints=3)[0]
    >>> float(jax.grad(final)(2.0))
    5120.0
    """
    length = _length(xs, length)
    if checkpoints is None:
        checkpoints = default_checkpoints(length)
    checkpoints = checked_count(checkpoints, "checkpoints", at_least=2)
    loop = LiftedLoop(f, init, xs, length)
    repeats = length > 0 and loop.body.can_repeat("scan")
    run = compiled(_Scan(loop.body, length, bool(reverse), unroll, checkpoints if repeats else None))
    return loop.finish(*run(loop.consts, loop.init, loop.xs))


@dataclass(frozen=True)
class _Scan:
    """The ways to run a scan. With no `checkpoints`, no step is repeated."""

    body: LoopBody
    length: int
    reverse: bool
    unroll: int | bool
    checkpoints: int | None

    def __call__(self, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        if self.checkpoints is None:
            return self._plain(consts, init, xs)
        if chosen := nest(self.length, self.checkpoints):
            return nested_scan(consts, init, xs, self.body, chosen, self.reverse, self.unroll)

        def forward(*operands: Arrays) -> tuple[Arrays, Arrays, Array]:
            return *self._plain(*operands), jnp.int32(self.length)

        for_all_modes = loop_options(self.length)[-1].checkpoints
        binomial = Binomial(
            forward, self.body.silenced(), self.length, self.checkpoints, for_all_modes, self.reverse
        )
        return binomial(consts, init, xs)

    def _plain(self, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        step = functools.partial(self.body, consts)
        return lax.scan(step, init, xs, self.length, self.reverse, self.unroll)


def _length(xs: PyTree, length: int | None) -> int:
    sizes = {} if length is None else {"length": checked_count(length, "length", at_least=0)}
    for path, leaf in jax.tree.leaves_with_path(as_arrays(xs)):
        where = f"xs{jax.tree_util.keystr(path)}"
        if is_array(leaf) and not leaf.shape:
            raise ValueError(
                f"{where} is a scalar, so it has no leading axis to scan over. Close over it instead."
            )
        if is_array(leaf):
            sizes[where] = leaf.shape[0]
    if not sizes:
        raise ValueError("scan has no arrays in `xs` to scan over. Give it `xs`, or `length`.")
    return one_length(sizes, "scan needs one leading axis size")
