"""A loss, cut into stages for one set of shapes, and those stages in the form that the executor runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.extend.core import Jaxpr

from remat._types import Array, PyTree
from remat.graph.ir import Graph, Value
from remat.graph.limits import check_op_count
from remat.graph.sources import Source
from remat.graph.toolkit import free_values, pruned
from remat.pipeline.auto.cuts.chain import StageGraph
from remat.pipeline.auto.cuts.partitioning import LossGraph, chain_of
from remat.pipeline.auto.parameters.abstract import AbstractTree, ArrayOrType
from remat.pipeline.auto.parameters.ownership import Ownership
from remat.pipeline.batches import with_rows
from remat.pipeline.compile.microbatches.editing import opened
from remat.pipeline.compile.microbatches.microbatching import Microbatched, Roles, Traced, microbatched
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.stages import Microbatch
from remat.pipeline.compile.state import StateWatcher, as_report, from_report, own_keys, streams_in
from remat.pipeline.compile.steps import Division, PipelineSpec, StepSignature
from remat.pipeline.runtime.executor import StageArguments, StepResult
from remat.trees.marks import Frozen, thaw
from remat.trees.partition import Static, partition, wants_gradient


@dataclass(frozen=True)
class LossSignature:
    """What decides a split. `key` holds the key's type or nothing, and `sizes` each microbatch's rows."""

    params: AbstractTree
    batch: AbstractTree
    key: tuple[ShapeDtypeStruct, ...]
    sizes: tuple[int, ...]


class StageExtras(NamedTuple):
    """What a stage's microbatches share, beside the parameters that it trains. The dicts are by position."""

    split: CutLoss
    fixed: dict[int, ArrayOrType]
    whole_batch: dict[int, ArrayOrType] | None
    key: ArrayOrType | None


@dataclass(frozen=True, eq=False)
class CutLoss:
    """`stages[rows]` are the stages for microbatches of that many rows."""

    shapes: LossSignature
    layout: Ownership
    loss: Microbatched
    stages: Mapping[int, Sequence[StageGraph]]

    @functools.cached_property
    def trained(self) -> list[list[int]]:
        """For each stage, the pieces that it differentiates: its own, and the tied ones that it reads."""
        form, pieces = self.shapes.params, self.layout.pieces
        wanted = wants_gradient(form.avals, form.static)
        return [[position for position in held if wanted[pieces[position].leaf]] for held in self.held]

    @functools.cached_property
    def carried(self) -> list[tuple[int, ...]]:
        """For each stage, the pieces of state that it hands from each microbatch to the next."""
        (carried,) = {tuple((*stage.carried,) for stage in stages) for stages in self.stages.values()}
        return list(carried)

    @functools.cached_property
    def given(self) -> list[list[int]]:
        """For each stage, the pieces that are its params to the executor. The others are extras."""
        return [
            sorted({*trained, *carried}) for trained, carried in zip(self.trained, self.carried, strict=True)
        ]

    @functools.cached_property
    def held(self) -> list[list[int]]:
        """For each stage, the pieces that are on its devices during a step."""
        pairs = zip(self.layout.owned, self._inputs, strict=True)
        return [sorted(read.intersection(range(len(self.layout.pieces))).union(own)) for own, read in pairs]

    @functools.cached_property
    def _inputs(self) -> list[set[int]]:
        """For each stage, the inputs that it reads at any size of microbatch."""
        return [{i for s in sizes for i in s.inputs} for sizes in zip(*self.stages.values(), strict=True)]

    def arguments(
        self, pieces: Sequence[ArrayOrType], batch: Sequence[ArrayOrType], key: ArrayOrType | None
    ) -> StageArguments:
        """What each stage is sent. A stage that needs a total of the batch computes it, once per step."""
        params, batches, extras = [], [], []
        numbers = np.arange(sum(self.shapes.sizes), dtype=np.int32)
        # After the pieces, a graph takes the batch's leaves, then the key, and then the totals.
        first = len(self.layout.pieces)
        key_at = first + len(batch)
        for index, inputs in enumerate(self._inputs):
            leaves = [leaf for leaf in range(len(batch)) if first + leaf in inputs]
            has_key = bool(self.shapes.key) and key_at in inputs
            has_totals = max(inputs, default=-1) >= key_at + len(self.shapes.key)
            carried = self.carried[index]
            params.append({i: Frozen(pieces[i]) if i in carried else pieces[i] for i in self.given[index]})
            row = numbers if has_key or not index else None
            batches.append({"batch": {leaf: batch[leaf] for leaf in leaves}, "row": row})
            fixed = {i: pieces[i] for i in self.held[index] if i not in params[-1]}
            whole = {leaf: batch[leaf] for leaf in self._totalled} if has_totals else None
            extras.append(StageExtras(self, fixed, whole, key if has_key else None))
        return StageArguments(params, batches, extras)

    def abstract_arguments(self) -> StageArguments:
        pieces = [piece.of(self.shapes.params.avals[piece.leaf]) for piece in self.layout.pieces]
        return self.arguments(pieces, self.shapes.batch.avals, next(iter(self.shapes.key), None))

    def new_pieces(self, result: StepResult) -> dict[int, PyTree]:
        """The state that a step changed, by position. Stages that carry one piece agree on it."""
        pairs = zip(self.given, result.carried, strict=True)
        new = {given[at]: array for given, changes in reversed([*pairs]) for at, array in changes.items()}
        whole = {leaf: from_report(x, self.shapes.params.avals[leaf]) for leaf, x in result.reported.items()}
        return new | {at: p.of(whole[p.leaf]) for at, p in enumerate(self.layout.pieces) if p.leaf in whole}

    @functools.cached_property
    def _totalled(self) -> list[int]:
        """The batch's leaves that the totals are made of."""
        totals = self.loss.totals
        read = {*free_values(totals.ops), *totals.outputs}
        return [leaf for leaf, value in enumerate(totals.inputs) if value in read]


def split_of(signature: StepSignature) -> CutLoss:
    """The one that `CutLoss.arguments` put among the extras."""
    split: CutLoss = signature.inputs[0].extras.types[0].split
    return split


def divide(layout: PipelineSpec, signature: StepSignature) -> Division:
    split = split_of(signature)
    functions = [functools.partial(_run_stage, index) for index in range(len(layout.stages))]
    carried = [list(map(given.index, own)) for given, own in zip(split.given, split.carried, strict=True)]
    return Division(functions, carried, split.loss.objective)


def _run_stage(
    index: int, params: Mapping[int, Array], x: PyTree, microbatch: Microbatch
) -> tuple[PyTree, list[Array]]:
    split, fixed, whole, key = microbatch.extras
    pieces = {
        at: own_keys(array, microbatch.number)
        if split.layout.pieces[at].leaf in split.loss.streams
        else array
        for at, array in (thaw(params) | fixed).items()
    }
    leaves = range(len(split.shapes.batch.avals))
    data = [microbatch.batch["batch"].get(leaf) for leaf in leaves]
    data = split.loss.with_own_keys(data, microbatch.number)
    # Stages may repeat a draw, as of noise that the model adds and the loss predicts, so they share one key.
    if split.shapes.key:
        data.append(None if key is None else jax.random.fold_in(key, microbatch.batch["row"][0]))
    data += [] if whole is None else split.loss.totals(*map(whole.get, leaves))
    stage, terms = split.stages[microbatch.rows][index], split.loss.objective.terms
    outputs = stage(pieces | dict(enumerate(data, len(split.layout.pieces))), x or ())
    result, state = outputs[: len(stage.outgoing)], outputs[len(stage.outgoing) :]
    return (result if index < len(split.carried) - 1 else (result[:terms], result[terms:])), state


def make_split(
    loss: Reduction, shapes: LossSignature, cuts: Ownership | Callable[[LossGraph], Ownership]
) -> CutLoss:
    """Trace the loss for the whole batch and for each size of microbatch, and cut it as `cuts` says."""
    params, rows = shapes.params, sum(shapes.sizes)

    @functools.cache
    def jaxpr_of(size: int) -> tuple[Jaxpr, Static, tuple[int, ...]]:
        try:
            return _trace(loss, shapes, size)
        except Exception as error:
            if size != rows and loss.exact:
                jaxpr_of(rows)  # A fault that the whole batch has too needs no note.
                error.add_note(
                    f"The loss works on the whole batch of {rows} examples, but not on a microbatch of "
                    f"{size}. Take the batch size from the arrays' shapes, and put every array with a row "
                    "per example in the batch."
                )
            raise

    updates: dict[
        int, tuple[Value, ...]
    ] = {}  # By size, the carried state's new values, which are no metrics.

    def traced(size: int, unrolled: Collection[Source]) -> Traced:
        jaxpr, aux, carried = jaxpr_of(size)
        check_op_count(jaxpr)
        graph = opened(jaxpr, unrolled)
        count = len(graph.outputs) - len(carried)
        updates[size] = graph.outputs[count:]
        return replace(graph, outputs=graph.outputs[:count]), aux

    def with_updates(size: int, graph: Graph) -> LossGraph:
        graph = pruned(replace(graph, outputs=(*graph.outputs, *updates[size])))
        return LossGraph(graph, params, parts.objective.terms, jaxpr_of(size)[2])

    trained = [position for position, mark in enumerate(params.static.frozen) if not mark]
    batch = range(len(params.avals), len(params.avals) + len(shapes.batch.avals))
    keys = range(batch.stop, batch.stop + len(shapes.key))
    roles = Roles(trained, batch, batch, keys, streams_in(params.avals, params.static))
    parts = microbatched(traced, shapes.sizes, roles, loss)
    graphs = {size: with_updates(size, graph) for size, graph in parts.graphs.items()}
    layout = cuts if isinstance(cuts, Ownership) else cuts(graphs[shapes.sizes[0]])
    chains = {size: chain_of(graph, layout.slicings) for size, graph in graphs.items()}
    stages = {size: chain.stages(chain.edges(layout.marks), layout.owners) for size, chain in chains.items()}
    return CutLoss(shapes, layout, parts, stages)


def _trace(loss: Reduction, shapes: LossSignature, rows: int) -> tuple[Jaxpr, Static, tuple[int, ...]]:
    """A jaxpr from the parameters, the batch and the key to the terms, aux's arrays and the carried state.

    With it come the rest of aux, and the positions of that state among the parameters.
    """
    params, batch = shapes.params, shapes.batch

    def flat(weights: list[Array], data: list[Array], keys: list[Array]) -> PyTree:
        options, watcher = {"key": keys[0]} if keys else {}, StateWatcher(weights)
        terms, aux = loss.unpack(
            watcher.apply(loss.loss_fn, params.fill(weights), batch.fill(data), **options)
        )
        reported, carried = (as_report(watcher.changes), {}) if loss.exact else ({}, watcher.changes)
        return terms, *partition((aux, reported)), carried

    args = params.avals, with_rows(batch.avals, rows), shapes.key
    jaxpr, (_, _, aux, carried) = jax.make_jaxpr(flat, return_shape=True)(*args)
    return jaxpr, aux, (*carried,)
