"""A loss, cut into stages for one set of shapes, and those stages in the form that the executor runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from remat.graph.ir import all_eqns, free_values
from remat.pipeline.executor import Arguments
from remat.pipeline.splitting.chain import Stage
from remat.pipeline.splitting.forms import Form
from remat.pipeline.splitting.grafting import Arity
from remat.pipeline.splitting.layout import Layout, choose_layout
from remat.pipeline.splitting.microbatching import Microbatched, microbatched
from remat.pipeline.splitting.tracing import Loss
from remat.pipeline.stages import Microbatch
from remat.trees.marks import is_inexact
from remat.trees.partition import Static


@dataclass(frozen=True)
class Shapes:
    """What decides a split. `key` holds the key's type or nothing, and `sizes` each microbatch's rows."""

    params: Form
    batch: Form
    key: tuple[Any, ...]
    sizes: tuple[int, ...]


class Extras(NamedTuple):
    """What a stage's microbatches share, beside the parameters that it trains. The dicts are by position."""

    split: Split
    fixed: dict[int, Any]
    whole_batch: dict[int, Any] | None
    key: Any


@dataclass(frozen=True, eq=False)
class Split:
    """`stages[rows]` are the stages for microbatches of that many rows."""

    shapes: Shapes
    layout: Layout
    loss: Microbatched
    terms: int
    aux: Static
    stages: Mapping[int, Sequence[Stage]]
    doubts: tuple[str, ...]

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

    def arguments(self, pieces: Sequence[Any], batch: Sequence[Any], key: Any) -> Arguments:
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
        return Arguments(params, batches, extras)

    def metrics(self, packed: Sequence[Any]) -> Any:
        return self.aux.fill(self._merge(packed) if self.aux.count else ())

    @functools.cached_property
    def _merge(self) -> Any:
        return jax.jit(functools.partial(self.loss.metrics.merge, sizes=self.shapes.sizes))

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


def run_stage(index: int, params: Mapping[int, Any], x: Any, microbatch: Microbatch) -> Any:
    """Stage `index` of the split that `Split.arguments` put among the extras."""
    split, fixed, whole, key = microbatch.extras
    leaves = range(len(split.shapes.batch.avals))
    data = [microbatch.batch["batch"].get(leaf) for leaf in leaves]
    # Stages may repeat a draw, as of noise that the model adds and the loss predicts, so they share one key.
    data += [None if key is None else jax.random.fold_in(key, microbatch.batch["row"][0])] * len(
        split.shapes.key
    )
    data += [] if whole is None else split.loss.totals(*map(whole.get, leaves))
    stages = split.stages[microbatch.rows]
    outputs = stages[index]({**params, **fixed}, x or (), dict(enumerate(data, len(split.layout.pieces))))
    if index < len(stages) - 1:
        return outputs
    terms = outputs[0] if split.terms == 1 else outputs[: split.terms]
    return terms, split.loss.metrics.pack(outputs[split.terms :], microbatch.rows)


def make_split(loss: Loss, shapes: Shapes, layout: Layout | None, placement: Sequence[int]) -> Split:
    """Trace the loss for the whole batch and for each size of microbatch, and cut it. A `layout` is kept."""
    rows = sum(shapes.sizes)
    whole = loss.trace(shapes.params, shapes.batch, shapes.key, rows)
    jaxprs = {
        size: whole.jaxpr if size == rows else _trace_part(loss, shapes, size)
        for size in dict.fromkeys(shapes.sizes)
    }
    arity = Arity(len(shapes.params.avals), len(shapes.batch.avals), loss.terms)
    parts = microbatched(whole.jaxpr, jaxprs, rows, arity, whole.aux_paths, is_mean=loss.reduction == "mean")
    layout = layout or choose_layout(parts.graphs[shapes.sizes[0]], shapes.params, loss.terms, placement)
    chains = {size: layout.chain(graph, shapes.params, loss.terms) for size, graph in parts.graphs.items()}
    stages = {size: chain.stages(chain.edges(layout.marks), layout.owners) for size, chain in chains.items()}
    doubts = [*parts.doubts, *layout.doubts]
    if not shapes.key and _repeats_draws(whole.jaxpr, jaxprs[shapes.sizes[0]], shapes.batch):
        doubts.append(
            "Microbatching changes the loss: every microbatch draws the same random numbers. Give the loss "
            "a `key` keyword and pass key= to each step, so that each microbatch gets a key of its own."
        )
    return Split(shapes, layout, parts, loss.terms, whole.aux, stages, tuple(doubts))


def _trace_part(loss: Loss, shapes: Shapes, size: int) -> Any:
    try:
        return loss.trace(shapes.params, shapes.batch, shapes.key, size).jaxpr
    except Exception as error:
        error.add_note(
            f"The loss works on the whole batch of {sum(shapes.sizes)} examples, but not on a microbatch of "
            f"{size}. Take the batch size from the arrays' shapes, and put every array with a row per "
            "example in the batch."
        )
        raise


def _repeats_draws(whole: Any, part: Any, batch: Form) -> bool:
    """Whether the loss draws numbers for each example, from keys that are not per example."""

    def draws(jaxpr: Any) -> list[Any]:
        return [eqn.outvars[0].aval for eqn in all_eqns(jaxpr) if eqn.primitive.name == "random_bits"]

    def holds_keys(aval: Any) -> bool:
        is_raw = aval.dtype == jnp.uint32 and aval.shape[1:] in ((), (2,))
        return bool(aval.shape) and (is_raw or jnp.issubdtype(aval.dtype, jax.dtypes.prng_key))

    return draws(whole) != draws(part) and not any(map(holds_keys, batch.avals))
