"""Arranging a graph in passes, and then each tile and each body in the same way."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
from jax.extend import source_info_util

from remat._types import Array, FlatFunction
from remat.compat.bodies import Body
from remat.graph.axes import separable_form, with_known_operands
from remat.graph.ir import Graph, Op, Value, flatten
from remat.graph.partitions import Partition, shard_count
from remat.graph.replays import edited_graph, loops_keeping_jvp_rules
from remat.graph.sources import origin
from remat.graph.toolkit import (
    REBUILDABLE,
    SOLVERS,
    Builder,
    Replacement,
    bodies_of,
    links,
    pruned,
    with_bodies,
)
from remat.planner.tiling.nests import respelling
from remat.planner.tiling.nests.choosing.passes import Pass, arranged
from remat.planner.tiling.nests.choosing.sizes import square_bytes, tile_size
from remat.planner.tiling.nests.choosing.survey import Surroundings, Survey
from remat.planner.tiling.nests.loops import Traversal
from remat.planner.tiling.nests.notes import Notes
from remat.planner.tiling.nests.tiles.skipping import skipping
from remat.planner.trace.normalise import inner_musts, opened

_DEEPEST = 5  # loops, each of which replays what it holds


def nested(
    graph: Graph,
    limit_bytes: int,
    splits: Mapping[Value, Partition] | None = None,
    varied: Collection[Value] = (),
) -> Graph:
    """An equal graph, which makes the values over the limit only in tiles wherever that is provable.

    `splits` says how inputs are sharded, and `varied` which are likely to be differentiated.

    >>> import jax.numpy as jnp
    >>> x = jnp.ones((256, 4))
    >>> graph = nested(flatten(jax.make_jaxpr(lambda x: jnp.sin(x @ x.T).sum())(x)), limit_bytes=2**14)
    >>> [op.params["length"] for op in graph.ops if op.name == "scan"]
    [16]
    """
    rewritten = Nesting(limit_bytes).of(graph, Surroundings(varied, splits or {}))
    return edited_graph(rewritten, loops_keeping_jvp_rules)


@dataclass(frozen=True)
class Nesting:
    """Rewrites graphs for one limit, and notes the loops that it makes."""

    limit_bytes: int
    notes: Notes = field(default_factory=Notes)
    in_strip: bool = False

    def of(self, graph: Graph, around: Surroundings) -> Graph:
        """Values that are still made keep their numbers."""
        noted = len(self.notes.lines)
        try:
            return self._rewritten(graph, around)
        except Exception:
            # Under Explicit axes JAX types only some reshapes and maps, and its error has no public class.
            if not any(aval.sharding.mesh.explicit_axes for aval in graph.avals if hasattr(aval, "sharding")):
                raise
            del self.notes.lines[noted:]
            return graph

    def _rewritten(self, graph: Graph, around: Surroundings) -> Graph:
        survey = Survey(pruned(separable_form(graph, self.limit_bytes)), self.limit_bytes, around)
        if len(self.notes.loops) > _DEEPEST or not any(map(survey.is_large, survey.graph.ops)):
            return graph
        for respell in (respelling.opened, respelling.sunk, respelling.aligned):
            if (new := respell(survey)).ops != survey.graph.ops:
                survey = Survey(new, self.limit_bytes, around)
        builder = Builder.extending(replace(survey.graph, ops=()))
        order = arranged(survey)
        passes = [work for work in order if isinstance(work, Pass)]
        for work in order:
            if isinstance(work, Pass):
                with _at(work.steps[-1].op):
                    builder.put(self._pass(survey, work, passes), list(work.results))
            elif (
                _can_enter(survey, work) and survey.hidden(work) > self.limit_bytes and not inner_musts(work)
            ):
                with _at(work):
                    builder.put(self._within(survey, work), work.outputs)
            else:
                builder.ops.append(work)
        return builder.finish(graph.inputs, graph.outputs)

    def _pass(self, survey: Survey, loop: Pass, passes: Sequence[Pass]) -> Replacement:
        constants = survey.graph.constants
        known = {value: x for value, x in constants.items() if not isinstance(x, jax.core.Tracer)}
        inputs = list(dict.fromkeys(value for value, _ in loop.reads() if value not in known))
        length, size = len(loop.rows), tile_size(survey, loop)
        if size == length:
            run, inner = Traversal.at_once, self
        elif loop.mesh_axes:
            run, inner, size = Traversal.side_by_side, self, length // shard_count((loop.mesh_axes,))
        else:
            notes = self.notes.in_loop(survey, loop, -(-length // size), passes)
            square = square_bytes(survey, loop, size)
            limit = min(self.limit_bytes, square or self.limit_bytes)
            run, inner = Traversal.in_turn, Nesting(limit, notes, in_strip=square is not None)
        refine = inner._called if size < length else lambda function, operands, *_: function(*operands)

        def function(*operands: Array) -> list[Array]:
            results = run(
                Traversal(survey, loop, size, refine), known | dict(zip(inputs, operands, strict=True))
            )
            return [results[value] for value in loop.results]

        return Replacement(function, inputs)

    def _called(
        self,
        function: FlatFunction,
        operands: Sequence[Array],
        varied: Sequence[bool],
        splits: Sequence[Partition],
    ) -> list[Array]:
        graph = flatten(jax.make_jaxpr(function)(*operands))
        moving = [value for value, is_varied in zip(graph.inputs, varied, strict=True) if is_varied]
        placed = dict(zip(graph.inputs, splits, strict=True))
        graph = self.of(graph, Surroundings(moving, placed, is_strip=self.in_strip))
        return skipping(graph)(*operands)

    def _within(self, survey: Survey, op: Op) -> Replacement:
        inner = replace(self, notes=self.notes.in_body(op))

        def rewritten(body: Body, *operands: Array) -> list[Array]:
            graph = with_known_operands(survey.graph, op, opened(body.jaxpr)[0])
            inputs = links(body, graph)[: len(graph.inputs)]
            moving = {body.carries.get(port, port) for port, v in enumerate(op.ports) if v in survey.varied}
            # Inside a shard_map, types are per device already.
            splits = {v: survey.splits[op.inputs[p]][p in body.stacked :] for p, v in inputs}
            around = Surroundings(
                [v for p, v in inputs if p in moving], {} if op.name == "shard_map" else splits
            )
            return inner.of(graph, around)(*operands)

        bodies: list[FlatFunction] = [functools.partial(rewritten, body) for body in bodies_of(op)]
        if op.name == "scan" and not op.has_side_effects:
            # Otherwise its derivative stacks what the loops within make, or hoists it out whole.
            bodies = [jax.checkpoint(bodies[0], prevent_cse=False)]
        return Replacement(lambda *operands: with_bodies(op, bodies, operands), op.inputs)


def _can_enter(survey: Survey, op: Op) -> bool:
    """No plan reaches into a solver's derivative, which would stack what the loops within it make."""
    return op.name in REBUILDABLE or (op.name in SOLVERS and survey.varied.isdisjoint(op.inputs))


@contextlib.contextmanager
def _at(op: Op) -> Iterator[None]:
    """The op's source line and settings, but not its name scope, which each op within brings along."""
    traceback = origin((*op.callers, op.eqn)).source_info.traceback
    mesh = jax.sharding.get_abstract_mesh() if op.mesh.empty else op.mesh
    with source_info_util.user_context(traceback), op.eqn.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
        yield
