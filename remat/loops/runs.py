"""A run of equal slices, as one scan whose every trip is a checkpoint.

1,000 rows in slices of 128 make two runs: 7 slices of 128 from row 0, and one of 104 from row 896.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify

from remat._types import Array, Function
from remat.compat.jaxprs import inner_eqns
from remat.graph.cpu import fenced
from remat.graph.ir import Op
from remat.graph.toolkit import makers
from remat.loops.body import Arrays, LoopBody, compiled
from remat.loops.grafts import graft
from remat.loops.shardings import sharded_as, unsharded, zeros_of
from remat.regions.dissolving import is_dissolved
from remat.trees.marks import is_inexact, sum_dtype


@dataclass(frozen=True)
class SliceRun:
    """`count` slices of `size`, from `start` on, along one axis of each array."""

    body: LoopBody
    axes: tuple[int, ...]
    start: int
    count: int
    size: int
    summed: bool
    checkpointed: bool
    returns_error: bool = False

    def __call__(self, consts: Arrays, arrays: Arrays) -> Arrays | tuple[checkify.Error, Arrays]:
        if self.returns_error:
            return checkify.checkify(lambda: _results(self, consts, arrays))()
        return _results(self, consts, arrays)


def run_slices(run: SliceRun, consts: Arrays, arrays: Arrays) -> Arrays:
    """Each result's sum over the slices, or its stack.

    JAX drops a `checkify` check from any scan that it differentiates, and cannot compile one outside
    `checkify`. So an error leaves the loop as a value, and is raised after it.
    """
    graph = run.body.graph
    checks = {op: kinds for op in graph.ops if (kinds := _debug_flags(op))}
    if any(False in kinds for kinds in checks.values()):
        error, outputs = compiled(replace(run, returns_error=True))(consts, arrays)
        checkify.check_error(error)
        return list(outputs)
    if checks:  # A `debug_check` must stay one, so it gets a loop of its own that is never differentiated.
        only = replace(graph, ops=makers(graph.ops, (), also=checks.__contains__), outputs=())
        alone = replace(run, body=replace(run.body, graph=only), checkpointed=False)
        compiled(alone)(*lax.stop_gradient((consts, arrays)))
    return list(compiled(run)(consts, arrays))


def _debug_flags(op: Op) -> set[bool]:
    """For each check in an op, whether it is a `debug_check`."""
    eqns = (op.eqn, *inner_eqns(op.eqn)) if op.has_side_effects else ()
    return {eqn.params["debug"] for eqn in eqns if eqn.primitive.name == "check"}


def _checkpointed(apply: Function, count: int) -> Function:
    if not is_dissolved():
        # The `jit` holds the constants of `checkify`'s index checks, as a checkpoint cannot. A gradient runs
        # its forward pass outside the checkpoint round it, so a second one serves the next gradient.
        apply = jax.checkpoint(jax.jit(apply), prevent_cse=False)
    # One trip is no loop, and the compiler would interleave it with its neighbours.
    return jax.checkpoint(apply, prevent_cse=False) if count > 1 else fenced(jax.checkpoint(apply))


def _results(run: SliceRun, consts: Arrays, arrays: Arrays) -> Arrays:
    arrays = [*map(unsharded, arrays, run.axes)]
    apply = _on_slice(run, consts, arrays)
    if run.checkpointed:
        apply = _checkpointed(apply, run.count)

    def add(totals: Arrays, inputs: tuple[Array, list[Array | None]]) -> tuple[Arrays, None]:
        return [total + y.astype(total.dtype) for total, y in zip(totals, apply(*inputs), strict=True)], None

    offsets = run.start + run.size * jnp.arange(run.count)
    inputs = offsets, [_blocks(array, axis, run) for array, axis in zip(arrays, run.axes, strict=True)]
    if not run.summed:
        return list(lax.map(lambda each: apply(*each), inputs))
    return lax.scan(add, [_widened(zeros_of(aval)) for aval in run.body.y_types], inputs)[0]


def _on_slice(run: SliceRun, consts: Arrays, arrays: Arrays) -> Callable[[Array, list[Array | None]], Arrays]:
    """The body at an offset. Gradients go to the slice's carriers, and to float32 twins of narrow consts."""
    body, steady = run.body.for_checkpoints(), lax.stop_gradient(arrays)
    narrow = {i: const for i, const in enumerate(consts) if is_inexact(const) and const.dtype.itemsize < 4}
    twins = {i: (lax.stop_gradient(const), _widened(const)) for i, const in narrow.items()}

    def read(number: int, offset: Array, carrier: Array | None) -> Array:
        array, axis = steady[number], run.axes[number]
        piece = lax.dynamic_slice_in_dim(array, offset, run.size, axis, allow_negative_indices=False)
        return sharded_as(piece if carrier is None else graft(piece, carrier), body.x_types[number])

    def apply(offset: Array, carriers: list[Array | None]) -> Arrays:
        own = [graft(*twins[i]) if i in twins else const for i, const in enumerate(consts)]
        return body(own, [], [read(number, offset, c) for number, c in enumerate(carriers)])[1]

    return apply


def _blocks(array: Array, axis: int, run: SliceRun) -> Array | None:
    """The slices along a new first axis. Only the gradient passes through them; see `graft`."""
    if not is_inexact(array):
        return None
    part = lax.slice_in_dim(array, run.start, run.start + run.count * run.size, axis=axis)
    shape = (*array.shape[:axis], run.count, run.size, *array.shape[axis + 1 :])
    return jnp.moveaxis(part.reshape(shape), axis, 0)


def _widened(x: Array) -> Array:
    """`x` in the dtype that its sums accumulate in."""
    return x.astype(int if x.dtype == jnp.bool_ else sum_dtype(x))
