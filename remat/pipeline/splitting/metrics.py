"""The aux outputs of the whole batch, from what each microbatch reports."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax

from remat.graph.axes import Separation
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Graph, Value, free_values
from remat.pipeline.splitting.editing import makers, reached


@dataclass(frozen=True)
class Report:
    """Something that every microbatch returns: its own output at `position`, or else its term of `value`."""

    merge: Literal["add", "average", "join", "first"]
    value: Value | None = None
    position: int = -1
    axis: int = 0

    def packed(self, part: Any, rows: int) -> Any:
        """`part` with a row per example, which is the form that the executor joins and leaves as it is."""
        if self.merge != "join":
            return jnp.broadcast_to(part, (rows, *part.shape))
        return jnp.moveaxis(part, self.axis, 0).reshape(
            rows, -1, *part.shape[: self.axis], *part.shape[self.axis + 1 :]
        )

    def merged(self, packed: Any, sizes: Sequence[int]) -> Any:
        if self.merge == "join":
            return jnp.moveaxis(lax.collapse(packed, 0, 2), 0, self.axis)
        if self.merge == "add":
            return sum(packed[start] for start in itertools.accumulate(sizes[:-1], initial=0))
        if self.merge == "first":
            return packed[0]
        if is_inexact(packed):
            return packed.mean(0)
        parts = replace(self, merge="add").merged(packed, sizes)
        return parts > 0 if packed.dtype == bool else parts


@dataclass(frozen=True)
class Metrics:
    """`finish` takes the merged reports to the aux arrays. Those at the `inexact` positions are averages."""

    reports: tuple[Report, ...]
    finish: Graph
    inexact: tuple[int, ...] = ()

    def pack(self, parts: Sequence[Any], rows: int) -> list[Any]:
        return [report.packed(part, rows) for report, part in zip(self.reports, parts, strict=True)]

    def merge(self, packed: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        return self.finish(
            *(report.merged(part, sizes) for report, part in zip(self.reports, packed, strict=True))
        )


def averaged_metrics(whole: Graph, probe: Graph, terms: int) -> Metrics:
    """With no proof, per-example outputs are joined, integers added and floats averaged."""
    reports = tuple(_guessed(whole, probe, position) for position in range(terms, len(whole.outputs)))
    values = tuple(range(len(reports)))
    return Metrics(reports, Graph(whole.avals, {}, values, values, ()))


def exact_metrics(
    whole: Graph,
    probe: Graph,
    terms: int,
    proved: Collection[int],
    separation: Separation,
    sums: Collection[Value],
) -> Metrics:
    """The sums are added over the microbatches, and the whole batch's own ops take it from there."""
    reports: dict[Value, Report] = {}
    inexact = []
    for position, value in list(enumerate(whole.outputs))[terms:]:
        cut = separation.cuts.get(value)
        if position not in proved or (cut and cut.outer > 1):
            reports[value] = _guessed(whole, probe, position)
            inexact.append(position - terms)
        elif (report := _guessed(whole, probe, position)).merge == "join":
            reports[value] = report
    on_sums = reached(separation.after, sums)
    ends = [value for value in whole.outputs[terms:] if value not in reports]
    ops = makers([op for op in separation.after if op.outputs[0] in on_sums], ends)
    made = {value for op in ops for value in op.outputs}
    for value in (*free_values(ops), *ends):
        if value not in made and value not in whole.constants:
            reports[value] = Report("add" if value in sums else "first", value)
    finish = replace(whole, inputs=tuple(reports), outputs=whole.outputs[terms:], ops=tuple(ops))
    return Metrics(tuple(reports.values()), finish, tuple(inexact))


def _guessed(whole: Graph, probe: Graph, position: int) -> Report:
    shape, small = (graph.avals[graph.outputs[position]].shape for graph in (whole, probe))
    axes = [axis for axis, (a, b) in enumerate(zip(shape, small, strict=False)) if a != b]
    return Report("join", position=position, axis=axes[0]) if axes else Report("average", position=position)
