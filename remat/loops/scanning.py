"""`scan`: `lax.scan` whose backward pass holds few carries."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from remat.loops.arithmetic import default_checkpoints, loop_options, nest
from remat.loops.binomial import Binomial
from remat.loops.body import Arrays, Body, compiled
from remat.loops.carries import as_arrays
from remat.loops.checks import can_repeat, checked_count
from remat.loops.nested import nested_scan
from remat.loops.state import Loop
from remat.trees.marks import is_array


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    checkpoints: int | None = None,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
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
    loop = Loop(f, init, xs, length)
    options: dict[str, Any] = {"body": loop.body, "reverse": bool(reverse), "unroll": unroll}
    if length == 0 or not can_repeat(loop.body, "scan"):
        run = compiled(_plain_scan, length=length, **options)
    elif (chosen := nest(length, checkpoints)) is not None:
        run = compiled(nested_scan, nest=chosen, **options)
    else:
        run = compiled(_binomial_scan, length=length, checkpoints=checkpoints, **options)
    return loop.finish(*run(loop.consts, loop.init, loop.xs))


def _plain_scan(consts: Arrays, init: Arrays, xs: Arrays, *, body: Body, **options: Any) -> Any:
    return lax.scan(functools.partial(body, consts), init, xs, **options)


def _binomial_scan(
    consts: Arrays,
    init: Arrays,
    xs: Arrays,
    *,
    body: Body,
    length: int,
    checkpoints: int,
    reverse: bool,
    unroll: Any,
) -> Any:
    def forward(*operands: Arrays) -> Any:
        return *_plain_scan(*operands, body=body, length=length, reverse=reverse, unroll=unroll), jnp.int32(
            length
        )

    for_all_modes = loop_options(length)[-1].checkpoints
    return Binomial(forward, body.silenced(), length, checkpoints, for_all_modes, reverse)(consts, init, xs)


def _length(xs: Any, length: int | None) -> int:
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
    (first, expected), *others = sizes.items()
    for where, size in others:
        if size != expected:
            raise ValueError(
                f"scan needs one leading axis size, but {where} has {size} and {first} has {expected}."
            )
    return int(expected)
