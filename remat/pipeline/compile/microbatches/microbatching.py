"""A loss, made ready to run in microbatches: exactly, or on request with each of them standing alone.

A caller gives a way to trace its loss for any number of rows. It gets back a graph for each size of
microbatch, whose outputs add up to the whole batch's, and the `Objective` that does the adding.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from remat._types import Array, Aval
from remat.graph.ir import Graph
from remat.graph.microbatches import Claim, Partial, Proof, Refusal, prove
from remat.graph.microbatches.draws import keys_to_fold
from remat.graph.microbatches.guesses import guess_partials
from remat.graph.sources import Source
from remat.graph.toolkit import Builder, makers
from remat.pipeline.compile.microbatches.contributions import Contribution
from remat.pipeline.compile.microbatches.editing import is_worth_opening
from remat.pipeline.compile.microbatches.ranges import is_narrow
from remat.pipeline.compile.microbatches.reductions import Reduction, weighted_mean, widened
from remat.pipeline.compile.objectives import Columns, Objective
from remat.trees.marks import is_key
from remat.trees.partition import Static


class Roles(NamedTuple):
    """Positions among a trace's inputs.

    Attributes:
        batch: The arrays of the batch, scalars included.
        known: Those of them that the stage with the loss can read whole.
        keys: The keys that each microbatch has its own of.
        streams: The keys among the frozen parameters, of which each microbatch can be given its own.
    """

    trained: Sequence[int]
    batch: Sequence[int]
    known: Sequence[int]
    keys: Sequence[int]
    streams: Sequence[int]


# A graph whose outputs are the loss's terms and then the metrics' arrays, and the metrics' structure.
Traced: TypeAlias = tuple[Graph, Static]
# From the number of rows, and the lines whose ops `opened` is to open.
Tracer: TypeAlias = Callable[[int, Collection[Source]], Traced]


@dataclass(frozen=True)
class Microbatched:
    """A loss, ready to run in microbatches.

    Attributes:
        graphs: For each size, its trace with more ops after it. It takes the totals as further inputs, and
            gives what `objective` reads.
        totals: From the whole batch's `known` arrays to the totals.
        folded: Which of the batch's arrays are keys that must differ from one microbatch to the next.
        streams: The same for the roles' `streams`, by their positions among the inputs.
        unrolled: The lines whose scans, shard_maps and conds the traces have opened.
    """

    graphs: Mapping[int, Graph]
    totals: Graph
    objective: Objective
    folded: Collection[int]
    streams: Collection[int] = ()
    unrolled: frozenset[Source] = frozenset()

    def with_own_keys(
        self, arrays: Iterable[Array | None], number: Array, start: int = 0
    ) -> list[Array | None]:
        """Microbatch `number`'s form of the batch's arrays from `start` on. None stands for an unread one."""
        return [
            jax.random.fold_in(array, number) if position in self.folded and array is not None else array
            for position, array in enumerate(arrays, start)
        ]


def microbatched(trace: Tracer, sizes: Sequence[int], roles: Roles, reduction: Reduction) -> Microbatched:
    """Raises if the microbatches would change the result, unless `reduction` allows that."""
    if len(sizes) == 1 or not reduction.exact:
        return _standing_alone(trace, sizes, roles, reduction)
    rows, unrolled = sum(sizes), frozenset[Source]()
    while True:
        parts = {size: trace(size, unrolled)[0] for size in dict.fromkeys(sizes)}
        whole, aux = _trace_whole(trace, sizes, unrolled)
        if isinstance(proof := prove(whole, parts, _claim(whole, rows, roles, reduction)), Proof):
            break
        if not is_worth_opening(proof) or proof.op.source in unrolled:
            raise _error(proof)
        unrolled |= {proof.op.source}
    _check_kind(proof, reduction.kind)
    batch = [whole.inputs[position] for position in roles.batch]
    streams = {whole.inputs[position]: position for position in roles.streams}
    if isinstance(keys := keys_to_fold(proof, parts[sizes[0]], [*batch, *streams]), Refusal):
        raise _error(keys)
    contribution = Contribution(proof)
    known = tuple(whole.inputs[position] for position in roles.known)
    return Microbatched(
        graphs={size: contribution.graph(part, size, size / rows) for size, part in parts.items()},
        totals=replace(whole, inputs=known, outputs=proof.totals, ops=makers(proof.whole.ops, proof.totals)),
        objective=contribution.objective(aux),
        folded={position for position, value in enumerate(batch) if value in keys},
        streams={position for value, position in streams.items() if value in keys},
        unrolled=unrolled,
    )


def _error(refusal: Refusal) -> ValueError:
    return refusal.error(part="microbatch", parts="microbatches", row="example")


def _is_lone_key(aval: Aval) -> bool:
    return not aval.shape and is_key(aval)


def _trace_whole(trace: Tracer, sizes: Sequence[int], unrolled: Collection[Source]) -> Traced:
    try:
        return trace(sum(sizes), unrolled)
    except Exception as error:
        error.add_note(
            f"The model works on a microbatch of {sizes[0]} examples, but not on the whole batch of "
            f"{sum(sizes)}, whose result a pipeline gives. Take the batch size from the arrays' shapes, or "
            "pass exact=False to compute each microbatch as if it stood alone."
        )
        raise


def _claim(whole: Graph, rows: int, roles: Roles, reduction: Reduction) -> Claim:
    trained, batch, known, keys, streams = ([whole.inputs[position] for position in role] for role in roles)
    return Claim(
        rows=rows,
        axes={value: 0 for value in batch if whole.avals[value].shape},
        trained=trained,
        keys=[*keys, *streams, *(value for value in batch if _is_lone_key(whole.avals[value]))],
        known=known,
        losses=1,
        assumes=reduction.assume_independent,
    )


def _check_kind(proof: Proof, kind: str | None) -> None:
    whole = proof.whole
    if kind not in ("mean", "sum"):
        return
    sums = {report.value for report in proof.reports if report.merge == "add"}
    ops = makers(whole.ops, whole.outputs[:1])
    last = next((op for op in reversed(ops) if not sums.isdisjoint(op.outputs)), None)
    if last and (is_sum := proof.grows_with_rows(whole.outputs[0])) != (kind == "sum"):
        raise ValueError(
            f'reduction="{kind}" contradicts the loss, which is {"a" if is_sum else "not a"} plain sum over '
            f"the examples (see {last.source}). Leave reduction out: the pipeline gives what the loss gives "
            "on the whole batch."
        )


def _standing_alone(trace: Tracer, sizes: Sequence[int], roles: Roles, reduction: Reduction) -> Microbatched:
    """Each microbatch is differentiated as it would be alone, and the results are averaged or added."""
    traces = {size: trace(size, ()) for size in dict.fromkeys(sizes)}
    (first, aux), count = traces[sizes[0]], reduction.terms
    is_mean = reduction.kind in (None, "mean") and len(sizes) > 1
    reports = [Partial(value, "same") for value in first.outputs[count:]]
    if reports and len(sizes) > 1:
        try:
            whole = trace(sum(sizes), ())[0]
        except Exception:  # The model takes only one size, so that size is all there is to go by.
            whole = None
        reports = guess_partials(whole, first, sizes[0], roles.batch, count)

    def weighted(part: Graph, rows: int) -> Graph:
        builder = Builder.extending(part)
        terms = builder.call(lambda *xs: [x * (rows / sizes[0]) for x in xs], *part.outputs[:count])
        return builder.graph(part.inputs, [*terms, *part.outputs[count:]])

    def metrics(terms: Columns, columns: Columns) -> list[Array]:
        weights = jnp.stack(terms[1]) if count == 2 else jnp.array(sizes, float)
        return [
            _averaged(column, weights)
            if report.merge == "average"
            else report.merged(column, jax.typeof(column[0]))
            for report, column in zip(reports, columns, strict=True)
        ]

    def loss(totals: Sequence[Array], _: Columns) -> Array:
        return totals[0] * (sizes[0] / sum(sizes)) if is_mean else weighted_mean(*totals)

    rescales = count == 1 or not any(
        is_narrow(part, [part.inputs[k] for k in roles.trained], count) for part, _ in traces.values()
    )
    batch = [first.avals[first.inputs[position]] for position in roles.batch]
    known = tuple(first.inputs[position] for position in roles.known)
    return Microbatched(
        graphs={size: weighted(part, size) if is_mean else part for size, (part, _) in traces.items()},
        totals=replace(first, inputs=known, outputs=(), ops=()),
        objective=Objective(count, aux, metrics, loss if is_mean or count == 2 else None, rescales),
        folded={k for k, aval in enumerate(batch) if len(sizes) > 1 and _is_lone_key(aval)},
    )


def _averaged(column: Sequence[Array], weights: Array) -> Array:
    stacked = jnp.stack(column)
    shares = jnp.expand_dims(weighted_mean(weights, weights.sum()), range(1, stacked.ndim))
    # A microbatch with no weight may have divided by zero.
    return jnp.where(shares == 0, 0, shares * widened(stacked)).sum(0).astype(stacked.dtype)
