"""A way of tiling, as `lax.scan`s over tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from remat._types import Array, Aval, DType, PyTree
from remat.compat.jaxprs import aval_of, inner_eqns
from remat.compat.traces import zeros_like
from remat.compat.versions import names_in_rules_are_saved
from remat.graph.axes import Tile
from remat.graph.cpu import Workarounds
from remat.graph.ir import Env, Graph, Op, Value, is_inexact
from remat.graph.linearity import WIDE_RANGED
from remat.graph.toolkit import free_values, needed_ops
from remat.planner.tiling.groups import RowSpan, Way

Carry = TypeVar("Carry")
Operand = TypeVar("Operand", bound=Array | int)


@dataclass(frozen=True, eq=False)
class TileLoop:
    """Runs `ops` in about `tiles` trips. Its methods take the values of `inputs`, and return `results`.

    All tiles have one size, so one body is compiled and no input is padded. Where the size does not divide
    the rows, the last tile steps back over rows that are done, and leaves those out of its sums.
    """

    graph: Graph
    ops: Sequence[Op]
    way: Way
    tiles: int
    cpu: Workarounds
    still: Collection[Value] = ()  # results whose derivatives nobody takes from this loop

    @functools.cached_property
    def results(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for span in self.way.spans for value in span.results))

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        return free_values(needed_ops(self.ops, self.results))

    @functools.cached_property
    def _transposed(self) -> list[Value]:
        if not names_in_rules_are_saved():  # A checkpoint round the loop would stack a copy for each trip.
            return []
        whole = [op for op in self.ops if op not in self.way.separation.splits]
        moved = [op.inputs[0] for op in whole if op.name == "transpose"]
        return [value for value in (*free_values(needed_ops(whole, moved)), *moved) if value in self.inputs]

    def widened(self, inputs: Env) -> Env:
        """The unsliced inputs in at least f32, so that the derivative of `values` adds up in f32."""
        arrays = [v for v, x in inputs.items() if isinstance(x, jax.Array) and v not in self.way.sliced]
        return inputs | {v: _cast(inputs[v], wide_type(inputs[v].dtype)) for v in arrays}

    def values(self, inputs: Env) -> Env:
        def step(span: RowSpan, tile: Tile, results: Env) -> Env:
            narrow = {value: _cast(x, self.graph.avals[value].dtype) for value, x in inputs.items()}
            return self._record(results, self._tile(span, tile, narrow), tile)

        zero = _zero_after(inputs.values(), _first_entry)
        return self._finish(self._scan(step, self._blank(self.results, zero)))

    def tangents(self, inputs: Env, dots: Env, moved: Collection[Value]) -> Env:
        """The tangents of the `moved` results. JAX transposes this loop to make the backward pass.

        The input tangents ride in the carry. Transposed, they are the gradients being added up, so this
        sets their precision and when their buffers are made.
        """

        def step(span: RowSpan, tile: Tile, carry: tuple[Env, Env]) -> tuple[Env, Env]:
            def function(floats: Env) -> Env:
                parts = self._tile(span, tile, inputs | floats)
                return {value: parts[value] for value in parts if value in moved}

            totals, wide = carry
            narrow = {value: dot.astype(dots[value].dtype) for value, dot in wide.items()}
            recomputed = jax.checkpoint(function, prevent_cse=False)
            parts = jax.linearize(recomputed, {value: inputs[value] for value in dots})[1](narrow)
            # An unchanged carry would be turned into a constant of the loop.
            return self._record(totals, parts, tile, adding=True), jax.tree.map(jnp.copy, wide)

        wide = {value: dot.astype(wide_type(dot.dtype)) for value, dot in dots.items()}
        totals, wide = self._scan(step, (self._blank(moved), wide), linear=True)
        zero = _zero_after(wide.values(), jnp.sum)
        return self._finish({value: total + _cast(zero, total.dtype) for value, total in totals.items()})

    def with_gradient(self, moving: Collection[Value], inputs: Env, cotangents: Env) -> tuple[Env, Env]:
        """The results, and the pullback of `cotangents` to the `moving` inputs, in one pass."""

        def step(span: RowSpan, tile: Tile, carry: tuple[Env, Env]) -> tuple[Env, Env]:
            def differentiated(floats: Env) -> tuple[Env, Env]:
                parts = self._tile(span, tile, inputs | floats)
                return {value: parts[value] for value in parts if value in cotangents}, parts

            outs, pullback, parts = jax.vjp(differentiated, {v: inputs[v] for v in moving}, has_aux=True)
            (grads,) = pullback({value: self._share(value, cotangents[value], tile) for value in outs})
            totals = {value: total + grads[value].astype(total.dtype) for value, total in carry[1].items()}
            return self._record(carry[0], parts, tile), totals

        zero = _zero_after(inputs.values(), _first_entry)
        totals = {value: _zeros(jax.typeof(inputs[value]), zero, wide=True) for value in moving}
        results, totals = self._scan(step, (self._blank(self.results, zero), totals))
        return self._finish(results), totals

    def _scan(
        self, step: Callable[[RowSpan, Tile, Carry], Carry], carry: Carry, *, linear: bool = False
    ) -> Carry:
        for span, size, starts, repeated in self._trips():

            def body(carry: Carry, xs: PyTree, span: RowSpan = span, size: int = size) -> tuple[Carry, None]:
                return step(span, Tile(xs[0], size, xs[1]), carry), None

            # Under JAX_REMAT3 a checkpoint cannot be transposed, so a linear step brings its own, linearised.
            trip = body if linear else jax.checkpoint(body, prevent_cse=False)
            carry, _ = lax.scan(trip, carry, (starts, repeated))
        return carry

    def _trips(self) -> Iterator[tuple[RowSpan, int, NDArray[np.int32], NDArray[np.int32] | None]]:
        """For each span: the tile size, where each tile starts, and how many rows it repeats, if any does."""
        for span in self.way.spans:
            rows = span.rows
            count = math.ceil(len(rows) / math.ceil(self.way.length / self.tiles))
            size = math.ceil(len(rows) / count)
            due = np.arange(rows.start, rows.stop, size, dtype=np.int32)
            starts = np.minimum(due, rows.stop - size)
            yield span, size, starts, due - starts if len(rows) % size else None

    def _tile(self, span: RowSpan, tile: Tile, inputs: Env) -> Env:
        def evaluate() -> Env:
            # `lax.scan` would hoist `embed.T` out of the loop as a copy, were it not tied to the trip.
            env = inputs | {v: lax.optimization_barrier((inputs[v], tile.start))[0] for v in self._transposed}
            self.way.separation.run(needed_ops(self.ops, span.results), env, tile)
            return {v: lax.stop_gradient(env[v]) if v in self.still else env[v] for v in span.results}

        parts: Env = self.cpu.wrap(evaluate)()
        return parts

    def _blank(self, results: Collection[Value], zero: Array | int = 0) -> Env:
        return {v: _zeros(self.graph.avals[v], zero, wide=v in self.way.summed) for v in results}

    def _record(self, results: Env, parts: Env, tile: Tile, *, adding: bool = False) -> Env:
        def merged(value: Value, so_far: Array, part: Array) -> Array:
            if (cut := self.way.separation.cuts.get(value)) is None:
                return so_far + lax.convert_element_type(part, so_far.dtype)
            if adding:  # Overwriting would transpose to clearing the cotangent, which XLA does on a copy.
                return so_far + cut.put(_zeros(jax.typeof(so_far)), cut.without_repeats(part, tile), tile)
            return cut.put(so_far, part, tile)

        return results | {value: merged(value, results[value], part) for value, part in parts.items()}

    def _share(self, value: Value, cotangent: Array, tile: Tile) -> Array:
        """The tile's part of a result's cotangent."""
        cut = self.way.separation.cuts.get(value)
        return cut.without_repeats(cut.take(cotangent, tile), tile) if cut else cotangent

    def _finish(self, results: Env) -> Env:
        return {value: result.astype(self.graph.avals[value].dtype) for value, result in results.items()}


def wide_type(dtype: DType) -> DType:
    """The type to add in."""
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def scales_safely(ops: Iterable[Op]) -> bool:
    """A gradient made for cotangent 1 and scaled later would underflow in float16, defeating loss scaling."""
    eqns = (eqn for op in ops for eqn in (op.eqn, *inner_eqns(op.eqn)))
    avals = (aval_of(var) for eqn in eqns for var in (*eqn.invars, *eqn.outvars))
    return all(aval.dtype in WIDE_RANGED for aval in avals if is_inexact(aval))


def inner_product(grad: Array, dot: Array) -> Array:
    """JAX's gradient of a real function of a complex input is already conjugated."""
    return jnp.sum(grad * dot.astype(grad.dtype)).real


def _cast(x: Operand, dtype: DType) -> Operand | Array:
    return x.astype(dtype) if isinstance(x, jax.Array) and x.dtype != dtype else x


def _zeros(aval: Aval, plus: Array | int = 0, *, wide: bool = False) -> Array:
    """Zeros that are placed like `aval`."""
    dtype = wide_type(aval.dtype) if wide else aval.dtype
    zeros = zeros_like(aval.update(dtype=dtype, weak_type=False))
    return zeros + _cast(plus, dtype) if isinstance(plus, jax.Array) and is_inexact(aval) else zeros


def _zero_after(arrays: Iterable[Array], read: Callable[[Array], Array]) -> Array | int:
    """A scalar 0 that seems to depend on `arrays`.

    XLA's CPU scheduler runs whatever has no inputs first, so every layer's accumulators would otherwise be
    held for the whole step. On a mesh this would cost a collective, so it is not done.
    """
    types = [(x, jax.typeof(x)) for x in arrays if isinstance(x, jax.core.Tracer)]
    floats = [x for x, aval in types if jnp.issubdtype(aval.dtype, jnp.floating) and aval.size]
    if not floats or not all(aval.sharding.mesh.empty for _, aval in types):
        return 0
    never = lax.optimization_barrier(np.False_)
    return jnp.where(never, sum(read(x).astype(jnp.float32) for x in floats), 0)


def _first_entry(x: Array) -> Array:
    return lax.stop_gradient(x)[(0,) * x.ndim]
