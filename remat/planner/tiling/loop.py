"""A way of tiling, as `lax.scan`s over tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters.ad import zeros_like_aval

from remat.graph.axes import Tile, is_float
from remat.graph.ir import Env, Graph, Op, Value, free_values, needed_ops
from remat.planner.tiling.groups import Span, Way

Carry = TypeVar("Carry")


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

    @functools.cached_property
    def results(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for span in self.way.spans for value in span.results))

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        return free_values(needed_ops(self.ops, self.results))

    @functools.cached_property
    def _transposed(self) -> list[Value]:
        whole = [op for op in self.ops if op not in self.way.separation.splits]
        moved = [op.inputs[0] for op in whole if op.name == "transpose"]
        return [value for value in (*free_values(needed_ops(whole, moved)), *moved) if value in self.inputs]

    def __call__(self, inputs: Env) -> Env:
        """Differentiating this recomputes each tile, and keeps only the inputs."""
        wide = {value: _widen(x) for value, x in inputs.items() if self._is_narrow(value)}

        def step(span: Span, tile: Tile, results: Env) -> Env:
            shadowed = {
                value: _with_tangent_of(lax.stop_gradient(inputs[value]), wide[value]) for value in wide
            }
            return self._record(results, self._tile(span, tile, inputs | shadowed), tile)

        return self._finish(self._scan(step, self._blank()))

    def with_gradient(self, inputs: Env, moving: Collection[Value], cotangents: Env) -> tuple[Env, Env]:
        """The results, and the pullback of `cotangents` to the `moving` inputs in at least f32, in one pass."""

        def step(span: Span, tile: Tile, carry: tuple[Env, Env]) -> tuple[Env, Env]:
            def differentiated(floats: Env) -> tuple[Env, Env]:
                parts = self._tile(span, tile, inputs | floats)
                return {value: parts[value] for value in parts if value in cotangents}, parts

            outs, pullback, parts = jax.vjp(differentiated, {v: inputs[v] for v in moving}, has_aux=True)
            (grads,) = pullback({value: self._share(value, cotangents[value], tile) for value in outs})
            totals = {value: total + grads[value].astype(total.dtype) for value, total in carry[1].items()}
            return self._record(carry[0], parts, tile), totals

        totals = {value: _accumulator(jax.typeof(inputs[value])) for value in moving}
        results, totals = self._scan(step, (self._blank(), totals))
        return self._finish(results), totals

    def _scan(self, step: Callable[[Span, Tile, Carry], Carry], carry: Carry) -> Carry:
        for span, size, starts, repeated in self._trips():

            def body(carry: Carry, xs: Any, span: Span = span, size: int = size) -> tuple[Carry, None]:
                return step(span, Tile(xs[0], size, xs[1]), carry), None

            carry, _ = lax.scan(jax.checkpoint(body, prevent_cse=False), carry, (starts, repeated))
        return carry

    def _trips(self) -> Iterator[tuple[Span, int, Any, Any]]:
        """For each span: the tile size, where each tile starts, and how many rows it repeats, if any does."""
        for span in self.way.spans:
            rows = span.rows
            count = math.ceil(len(rows) / math.ceil(self.way.length / self.tiles))
            size = math.ceil(len(rows) / count)
            due = np.arange(rows.start, rows.stop, size, dtype=np.int32)
            starts = np.minimum(due, rows.stop - size)
            yield span, size, starts, due - starts if len(rows) % size else None

    def _tile(self, span: Span, tile: Tile, inputs: Env) -> Env:
        # `lax.scan` would hoist `embed.T` out of the loop as a copy, were it not tied to the trip.
        viewed = {value: inputs[value] for value in self._transposed}
        env = inputs | (lax.optimization_barrier((viewed, tile.start))[0] if viewed else {})
        self.way.separation.run(needed_ops(self.ops, span.results), env, tile)
        return {value: env[value] for value in span.results}

    def _blank(self) -> Env:
        avals = {value: self.graph.avals[value].update(weak_type=False) for value in self.results}
        return {v: (_accumulator if v in self.way.summed else zeros_like_aval)(a) for v, a in avals.items()}

    def _record(self, results: Env, parts: Env, tile: Tile) -> Env:
        def merged(value: Value, so_far: Any, part: Any) -> Any:
            cut = self.way.separation.cuts.get(value)
            return cut.put(so_far, part, tile) if cut else so_far + part.astype(so_far.dtype)

        return results | {value: merged(value, results[value], part) for value, part in parts.items()}

    def _share(self, value: Value, cotangent: Any, tile: Tile) -> Any:
        """The tile's part of a result's cotangent."""
        cut = self.way.separation.cuts.get(value)
        return cut.without_repeats(cut.take(cotangent, tile), tile) if cut else cotangent

    def _finish(self, results: Env) -> Env:
        return {value: result.astype(self.graph.avals[value].dtype) for value, result in results.items()}

    def _is_narrow(self, value: Value) -> bool:
        """Whether the input's gradient would be added up over the tiles in less than f32."""
        aval = self.graph.avals[value]
        adds_up = is_float(aval) and value not in self.way.sliced and value not in self.graph.constants
        return adds_up and aval.dtype.itemsize < 4


def _accumulator(aval: Any) -> Any:
    narrow = is_float(aval) and aval.dtype.itemsize < 4
    return zeros_like_aval(aval.update(dtype=np.dtype("float32") if narrow else aval.dtype, weak_type=False))


def _widen(x: Any) -> Any:
    return lax.convert_element_type(x, jnp.float32)


@jax.custom_jvp
def _with_tangent_of(x: Any, wide: Any) -> Any:
    """`x`, whose gradient goes to its f32 copy. Nothing reads the copy's entries, so it is never made."""
    return x


@_with_tangent_of.defjvp
def _(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return _with_tangent_of(*primals), tangents[1].astype(primals[0].dtype)
