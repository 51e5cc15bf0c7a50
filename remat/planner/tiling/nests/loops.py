"""A pass as a `lax.scan` over tiles, or as a `vmap` over the shards of a mesh.

All tiles have one size, so one body is compiled. Where that does not divide the rows, the last tile steps
back over rows that are done, and leaves those out of its sums.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remat._types import Array, FlatFunction, PyTree, Shape
from remat.graph.axes import Cut, Tile
from remat.graph.ir import Env, Value
from remat.graph.partitions import Partition
from remat.planner.tiling.loop import wide_type
from remat.planner.tiling.nests.choosing.passes import Pass
from remat.planner.tiling.nests.choosing.survey import Survey
from remat.planner.tiling.nests.tiles.shards import Shards, placed
from remat.planner.tiling.nests.tiles.steps import Fold, Last

# Calls a function of arrays, given which have derivatives and how each is sharded, with loops of its own.
Refine: TypeAlias = Callable[
    [FlatFunction, Sequence[Array], Sequence[bool], Sequence[Partition]], list[Array]
]
# A scan's carries, by the number of its step.
Carries: TypeAlias = dict[int, list[Array]]


@dataclass(frozen=True, eq=False)
class Traversal:
    """Runs a pass in tiles of `size` rows. Its methods take what it reads, and give its results."""

    survey: Survey
    loop: Pass
    size: int
    refine: Refine

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        rows = self.loop.rows
        return np.minimum(np.arange(rows.start, rows.stop, self.size, dtype=np.int32), rows.stop - self.size)

    @functools.cached_property
    def _reads(self) -> list[tuple[Value, Cut | None]]:
        return self.loop.reads()

    @functools.cached_property
    def _cuts(self) -> dict[Value, Cut]:
        states = {value: dict(step.makes())[value] for value, step in self.loop.results.items()}
        return {value: state for value, state in states.items() if isinstance(state, Cut)}

    @functools.cached_property
    def _folds(self) -> dict[Value, Fold]:
        steps = ((value, step) for value, step in self.loop.results.items() if value not in self._cuts)
        return {value: step.fold if dict(step.makes())[value] else Last() for value, step in steps}

    def at_once(self, env: Env) -> Env:
        tile = Tile(self.loop.rows.start, self.size)
        parts = [self._take(env[value], cut, tile) for value, cut in self._reads]
        results, _ = self._on_tile(tile, parts, self._first_carries(env))
        return {value: results[value] for value in self._cuts} | self._finish(results)

    def in_turn(self, env: Env) -> Env:
        reads, avals = self._reads, self.survey.graph.avals
        # A copy that only lends its derivative is never made, but the cotangents take its form: float32 for
        # what every trip adds to, and stacked for what each has a part of.
        stacks, twins = {}, {}
        for number, (value, cut) in enumerate(reads):
            x, is_varied = env[value], value in self.survey.varied
            if cut and (is_varied or self._is_stacked(value, cut)):
                stacks[number] = self._stacked(x, cut)
            elif is_varied and wide_type(dtype := avals[value].dtype) != dtype:
                twins[number] = jnp.asarray(x).astype(wide_type(dtype))

        def trip(carry: tuple[Env, Carries], xs: PyTree) -> tuple[tuple[Env, Carries], Env]:
            (states, carries), (start, repeated, own) = carry, xs
            tile, lenders, parts = Tile(start, self.size, repeated), twins | own, []
            for number, (value, cut) in enumerate(reads):
                if cut and self._is_stacked(value, cut):
                    parts.append(own[number])
                else:
                    part = self._take(env[value], cut, tile)
                    parts.append(_borrowing(part, lenders[number]) if number in lenders else part)
            results, carries = self._on_tile(tile, parts, carries)
            states = {value: each.add(states[value], results[value]) for value, each in self._folds.items()}
            return (states, carries), {value: results[value] for value in self._cuts}

        rows, starts = self.loop.rows, self._starts
        repeated = np.arange(rows.start, rows.stop, self.size, dtype=np.int32) - starts
        (states, _), parts = lax.scan(
            jax.checkpoint(trip, prevent_cse=False),
            ({v: each.start(avals[v]) for v, each in self._folds.items()}, self._first_carries(env)),
            (starts, repeated if repeated.any() else None, stacks),
            reverse=bool(self.loop.reverse),
        )
        return self._joined(parts) | self._finish(states)

    def side_by_side(self, env: Env) -> Env:
        """Each shard gets its own copy of what all read, so gradients are reduced once, outside any loop."""
        count, varied, avals = len(self._starts), self.survey.varied, self.survey.graph.avals
        is_mapped = [bool(cut) or value in varied for value, cut in self._reads]
        meshes = [avals[value].sharding.mesh for step in self.loop.steps for value in step.op.ports]
        mesh = max(meshes, key=lambda each: len(each.explicit_axes))
        shards = Shards(
            mesh, tuple(name for name, _ in self.loop.mesh_axes if name in mesh.explicit_axes), count
        )

        def spread(value: Value, cut: Cut | None) -> Array:
            if cut:
                return shards.stacked(self._stacked(env[value], cut))
            return shards.copied(env[value]) if value in varied else shards.whole(env[value])

        def shard(start: Array, mapped: dict[int, Array]) -> Env:
            parts = [mapped.get(number, x) for number, x in enumerate(operands)]
            return self._on_tile(Tile(start, self.size), parts, {})[0]

        operands = [spread(value, cut) for value, cut in self._reads]
        starts = shards.stacked(jnp.asarray(self._starts))
        with shards.entered():
            results = jax.vmap(shard)(starts, {n: x for n, x in enumerate(operands) if is_mapped[n]})
        states = {value: each.merge(results[value]) for value, each in self._folds.items()}
        return {
            v: placed(x, avals[v].sharding) for v, x in (self._joined(results) | self._finish(states)).items()
        }

    def _on_tile(self, tile: Tile, parts: Sequence[Array], carries: Carries) -> tuple[Env, Carries]:
        survey, loop = self.survey, self.loop
        # What is known in advance stays so, since the proofs within may rest on it.
        operands = {n: x for n, x in enumerate(parts) if isinstance(x, jax.core.Tracer)}
        place = {key: x for key, x in tile._asdict().items() if isinstance(x, jax.core.Tracer)}
        leaves, tree = jax.tree.flatten((operands, place, carries))
        shape = []

        def flat(*leaves: Array) -> list[Array]:
            operands, place, carries = jax.tree.unflatten(tree, leaves)
            known = {read: operands.get(number, parts[number]) for number, read in enumerate(self._reads)}
            results, structure = jax.tree.flatten(self._steps(tile._replace(**place), known, carries))
            shape.append(structure)
            return results

        def within_shard(value: Value) -> Partition:
            return tuple(tuple(a for a in axes if a not in loop.mesh_axes) for axes in survey.splits[value])

        values = [self._reads[number][0] for number in operands]
        carried = [loop.steps[n].op.outputs[port] for n in sorted(carries) for port in range(len(carries[n]))]
        varied = [*(v in survey.varied for v in values), *[False] * len(place)]
        varied += [value in survey.varied for value in carried]
        splits = [*map(within_shard, values), *[()] * len(place), *map(within_shard, carried)]
        outs = self.refine(flat, leaves, varied, splits)
        found: tuple[Env, Carries] = jax.tree.unflatten(shape.pop(), outs)
        return found

    def _steps(
        self, tile: Tile, known: dict[tuple[Value, PyTree], Array], carries: Carries
    ) -> tuple[Env, Carries]:
        results, carries = {}, dict(carries)
        for number, step in enumerate(self.loop.steps):
            operands = [known[read] for read in step.reads()]
            if step.is_sequential:
                operands[step.carries.start : step.carries.stop] = carries[number]
            outs = step.split.apply(tile, operands)
            if step.is_sequential:
                carries[number] = list(outs[: len(step.carries)])
            for (value, state), out in zip(step.makes(), outs, strict=True):
                if state or not step.is_sequential:
                    known[value, state] = out
                if self.loop.results.get(value) is step:
                    results[value] = out
        return results, carries

    def _first_carries(self, env: Env) -> Carries:
        steps = ((number, step) for number, step in enumerate(self.loop.steps) if step.is_sequential)
        return {n: [jnp.asarray(env[step.op.inputs[port]]) for port in step.carries] for n, step in steps}

    def _finish(self, states: Env) -> Env:
        avals = self.survey.graph.avals
        return {value: each.finish(states[value], avals[value]) for value, each in self._folds.items()}

    def _take(self, whole: Array, cut: Cut | None, tile: Tile) -> Array:
        return cut.take(whole, tile) if cut and len(cut.rows(np.shape(whole))) > tile.size else whole

    def _is_stacked(self, value: Value, cut: Cut) -> bool:
        """Whether its tiles lie one after another already."""
        shape, rows = self.survey.graph.avals[value].shape, self.loop.rows
        leads = cut.outer * math.prod(shape[: cut.axis]) == 1
        return leads and cut.rows(shape) == rows and not len(rows) % self.size

    def _stacked(self, whole: Array, cut: Cut) -> Array:
        """The tiles, along a new first axis."""
        shape, axis, rows = np.shape(whole), cut.axis + 1, self.loop.rows
        x = jnp.reshape(
            whole, (*shape[: cut.axis], cut.outer, len(cut.rows(shape)), cut.inner, *shape[axis:])
        )
        x = lax.slice_in_dim(x, rows.start - cut.offset, rows.stop - cut.offset, axis=axis)
        if spare := len(rows) % self.size:
            last = lax.slice_in_dim(x, -self.size, None, axis=axis)
            x = jnp.concatenate([lax.slice_in_dim(x, 0, -spare, axis=axis), last], axis)
        x = x.reshape(*x.shape[:axis], len(self._starts), self.size, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, 0).reshape(len(self._starts), *cut.tile_shape(shape, Tile(0, self.size)))

    def _joined(self, stacks: Env) -> Env:
        """The inverse of `_stacked`, for each result that has the rows."""

        def joined(x: Array, cut: Cut, shape: Shape) -> Array:
            axis, count = cut.axis + 1, len(x)
            before, after = (*shape[: cut.axis], cut.outer), (cut.inner, *shape[axis:])
            x = jnp.moveaxis(x.reshape(count, *before, self.size, *after), 0, axis)
            x = x.reshape(*before, count * self.size, *after)
            if spare := len(self.loop.rows) % self.size:
                last = lax.slice_in_dim(x, -spare, None, axis=axis)
                x = jnp.concatenate([lax.slice_in_dim(x, 0, -self.size, axis=axis), last], axis)
            return x.reshape(shape)

        return {v: joined(stacks[v], cut, self.survey.graph.avals[v].shape) for v, cut in self._cuts.items()}


@jax.custom_jvp
def _borrowing(x: Array, twin: Array) -> Array:
    """`x`, whose derivative comes by way of an equal `twin`."""
    return x


_borrowing.defjvp(lambda primals, tangents: (primals[0], tangents[1].astype(tangents[0].dtype)))
