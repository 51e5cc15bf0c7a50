"""A loss, cut into stages for one set of shapes, and those stages in the form that the executor runs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from remat.graph.sources import Source
from remat.graph.toolkit import free_values, needed_ops
from remat.pipeline.auto.chain import StageGraph
from remat.pipeline.auto.forms import Form
from remat.pipeline.auto.layout import Ownership, choose_layout
from remat.pipeline.auto.tracing import trace
from remat.pipeline.compile import steps
from remat.pipeline.compile.microbatches.editing import opened
from remat.pipeline.compile.microbatches.microbatching import (
    Microbatched,
    Roles,
    Traced,
    microbatched,
    with_own_keys,
)
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.objectives import Objective
from remat.pipeline.compile.stages import Microbatch, StageFunction
from remat.pipeline.runtime.executor import StageArguments
from remat.trees.marks import is_inexact


@dataclass(frozen=True)
class Shapes:
    """What decides a split. `key` holds the key's type or nothing, and `sizes` each microbatch's rows."""

    params: Form
    batch: Form
    key: tuple[Any, ...]
    sizes: tuple[int, ...]


class Extras(NamedTuple):
    """What a stage's microbatches share, beside the parameters that it trains. The dicts are by position."""

    split: CutLoss
    fixed: dict[int, Any]
    whole_batch: dict[int, Any] | None
    key: Any


@dataclass(frozen=True, eq=False)
class CutLoss:
    """`stages[rows]` are the stages for microbatches of that many rows."""

    shapes: Shapes
    layout: Ownership
    loss: Microbatched
    stages: Mapping[int, Sequence[StageGraph]]

    @functools.cached_property
    def trained(self) -> list[list[int]]:
        """For each stage, the pieces that it differentiates: its own, and the tied ones that it reads."""
        form = self.shapes.params
        wanted = [
            is_inexact(aval) and not mark for aval, mark in zip(form.avals, form.static.frozen, strict=True)
        ]
        return [
            [position for position in held if wanted[self.layout.pieces[position].leaf]] for held in self.held
        ]

    @functools.cached_property
    def held(self) -> list[list[int]]:
        """For each stage, the pieces that are on its devices during a step."""
        return [
            sorted(
                {*owned, *(position for stages in self.stages.values() for position in stages[index].params)}
            )
            for index, owned in enumerate(self.layout.owned)
        ]

    def arguments(self, pieces: Sequence[Any], batch: Sequence[Any], key: Any) -> StageArguments:
        """What each stage is sent. A stage that needs a total of the batch computes it, once per step."""
        params, batches, extras = [], [], []
        numbers = np.arange(sum(self.shapes.sizes), dtype=np.int32)
        for index, (held, trained, reads) in enumerate(
            zip(self.held, self.trained, self._reads, strict=True)
        ):
            leaves, has_key, has_totals = reads
            params.append({position: pieces[position] for position in trained})
            needs_numbers = has_key or not index
            batches.append(
                {"batch": {leaf: batch[leaf] for leaf in leaves}, "row": numbers if needs_numbers else None}
            )
            fixed = {position: pieces[position] for position in held if position not in params[-1]}
            whole = {leaf: batch[leaf] for leaf in self._totalled} if has_totals else None
            extras.append(Extras(self, fixed, whole, key if has_key else None))
        return StageArguments(params, batches, extras)

    @functools.cached_property
    def _reads(self) -> list[tuple[list[int], bool, bool]]:
        """For each stage: the batch's leaves that it reads, and whether it reads the key and the totals."""
        first, leaves, keys = len(self.layout.pieces), len(self.shapes.batch.avals), len(self.shapes.key)
        found = []
        for variants in zip(*self.stages.values(), strict=True):
            data = sorted({position - first for stage in variants for position in stage.data})
            has_totals = max(data, default=0) >= leaves + keys
            found.append(([leaf for leaf in data if leaf < leaves], keys > 0 and leaves in data, has_totals))
        return found

    @functools.cached_property
    def _totalled(self) -> list[int]:
        """The batch's leaves that the totals are made of."""
        totals = self.loss.totals
        read = {*free_values(totals.ops), *totals.outputs}
        return [leaf for leaf, value in enumerate(totals.inputs) if value in read]


def divide(
    layout: steps.PipelineSpec, signature: steps.StepSignature
) -> tuple[list[StageFunction], Objective]:
    """The stages and the objective of the split that `Split.arguments` put among the extras."""
    extras = signature.inputs[0].extras
    split = extras.static.fill(extras.shapes)[0].split
    return [functools.partial(_run_stage, index) for index in range(len(layout.stages))], split.loss.objective


def _run_stage(index: int, params: Mapping[int, Any], x: Any, microbatch: Microbatch) -> Any:
    split, fixed, whole, key = microbatch.extras
    leaves = range(len(split.shapes.batch.avals))
    data = [microbatch.batch["batch"].get(leaf) for leaf in leaves]
    data = with_own_keys(data, microbatch.number) if split.loss.folds else data
    # Stages may repeat a draw, as of noise that the model adds and the loss predicts, so they share one key.
    data += [None if key is None else jax.random.fold_in(key, microbatch.batch["row"][0])] * len(
        split.shapes.key
    )
    data += [] if whole is None else split.loss.totals(*map(whole.get, leaves))
    stages = split.stages[microbatch.rows]
    outputs = stages[index]({**params, **fixed}, x or (), dict(enumerate(data, len(split.layout.pieces))))
    if index < len(stages) - 1:
        return outputs
    return outputs[: split.loss.objective.terms], outputs[split.loss.objective.terms :]


def make_split(
    loss: Reduction, shapes: Shapes, layout: Ownership | None, placement: Sequence[int]
) -> CutLoss:
    """Trace the loss for the whole batch and for each size of microbatch, and cut it. A `layout` is kept."""
    params, rows = shapes.params, sum(shapes.sizes)

    @functools.cache
    def jaxpr_of(size: int) -> tuple[Any, Any]:
        try:
            return trace(loss, params, shapes.batch, shapes.key, size)
        except Exception as error:
            if size != rows and loss.exact:
                jaxpr_of(rows)  # A fault that the whole batch has too needs no note.
                error.add_note(
                    f"The loss works on the whole batch of {rows} examples, but not on a microbatch of "
                    f"{size}. Take the batch size from the arrays' shapes, and put every array with a row "
                    "per example in the batch."
                )
            raise

    def traced(size: int, unrolled: Collection[Source]) -> Traced:
        jaxpr, aux = jaxpr_of(size)
        return Traced(opened(jaxpr, unrolled), aux)

    trained = [position for position, mark in enumerate(params.static.frozen) if not mark]
    batch = range(len(params.avals), len(params.avals) + len(shapes.batch.avals))
    roles = Roles(trained, batch, batch, range(batch.stop, batch.stop + len(shapes.key)))
    parts = microbatched(traced, shapes.sizes, roles, loss)
    graphs = {size: replace(g, ops=needed_ops(g.ops, g.outputs)) for size, g in parts.graphs.items()}
    terms = parts.objective.terms
    layout = layout or choose_layout(graphs[shapes.sizes[0]], params, terms, placement)
    chains = {size: layout.chain(graph, params, terms) for size, graph in graphs.items()}
    stages = {size: chain.stages(chain.edges(layout.marks), layout.owners) for size, chain in chains.items()}
    return CutLoss(shapes, layout, parts, stages)
