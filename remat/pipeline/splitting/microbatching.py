"""A loss as a sum over microbatches: exactly where that can be proved, and with a warning elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from remat.graph.axes import Mixing
from remat.graph.ir import Graph, Op, Value, all_eqns, body_of
from remat.graph.sources import Source
from remat.pipeline.splitting.editing import Builder, makers, opened
from remat.pipeline.splitting.grafting import Arity, Graft, Unlike, contribution, describe
from remat.pipeline.splitting.metrics import Metrics, averaged_metrics
from remat.pipeline.splitting.proof import Proof, prove

_MOST_UNROLLED_OPS = 20_000


@dataclass(frozen=True)
class Microbatched:
    """A loss, ready to run in microbatches.

    Attributes:
        graphs: For each microbatch size, a graph from the trace's inputs and the totals to its
            contributions to the loss's terms, followed by the reports that `metrics` merges.
        totals: From the whole batch's arrays to the totals.
        doubts: The ways in which the result may differ from the whole batch's.
    """

    graphs: Mapping[int, Graph]
    totals: Graph
    metrics: Metrics
    doubts: tuple[str, ...]


def microbatched(
    whole_jaxpr: Any,
    jaxprs: Mapping[int, Any],
    rows: int,
    arity: Arity,
    aux_paths: Sequence[str],
    *,
    is_mean: bool,
) -> Microbatched:
    """`jaxprs` has a trace for each microbatch size. `is_mean` matters only where nothing can be proved."""

    def plain(*doubts: str) -> Microbatched:
        graphs = {size: opened(jaxpr) for size, jaxpr in jaxprs.items()}
        scaled = {
            size: _scaled(graph, arity.terms, size / rows if is_mean else 1) for size, graph in graphs.items()
        }
        whole = opened(whole_jaxpr)
        metrics = averaged_metrics(whole, graphs[min(graphs)], arity.terms)
        how = "mean" if is_mean else "sum"
        outcome = f", so microbatching changes it: the pipeline gives the {how} of the microbatches' losses."
        return Microbatched(
            scaled, _totals_graph(whole, arity, ()), metrics, tuple(d + outcome for d in doubts)
        )

    if set(jaxprs) == {rows}:
        return plain()
    unrolled, whole, proof, proved = _prove_all(whole_jaxpr, arity)
    if isinstance(proof, Mixing):
        mixes = "may mix" if "no axis rule" in proof.reason else "mixes"
        return plain(f"The loss {mixes} the examples of a batch ({describe(proof.op)} {proof.reason})")
    smalls = {size: opened(jaxpr, unrolled) for size, jaxpr in jaxprs.items()}
    graft = Graft(whole, arity, proof, proved, smalls[min(smalls)])
    try:
        graphs = {size: graft.onto(small, size / rows) for size, small in smalls.items()}
    except Unlike as unlike:
        return plain(f"The loss depends on the batch's size or order ({describe(unlike.op)})")
    doubts = graft.doubts(aux_paths)
    return Microbatched(graphs, _totals_graph(whole, arity, graft.totals), graft.metrics, doubts)


def _prove_all(jaxpr: Any, arity: Arity) -> tuple[set[Source], Graph, Proof | Mixing, list[int]]:
    """Prove the loss, and as many aux outputs as possible. Returns those outputs' positions last.

    A scan that hides a sum, such as a per-layer penalty, is unrolled to bring the sum into view.
    """
    unrolled: set[Source] = set()
    while True:
        graph = opened(jaxpr, unrolled)
        roles = arity.roles(graph)
        found = prove(graph, roles, graph.outputs)
        if isinstance(found, Proof):
            return unrolled, graph, found, list(range(len(graph.outputs)))
        if found.op.name != "scan" or found.op.source in unrolled or not _is_short(found.op):
            break
        unrolled.add(found.op.source)
    proved = list(range(arity.terms))
    proof = prove(graph, roles, graph.outputs[: arity.terms])
    for position in range(arity.terms, len(graph.outputs)) if isinstance(proof, Proof) else ():
        found = prove(graph, roles, [graph.outputs[each] for each in (*proved, position)])
        if isinstance(found, Proof):
            proof, proved = found, [*proved, position]
    return unrolled, graph, proof, proved


def _is_short(scan: Op) -> bool:
    return bool(0 < scan.params["length"] * sum(1 for _ in all_eqns(body_of(scan.eqn))) <= _MOST_UNROLLED_OPS)


def _totals_graph(whole: Graph, arity: Arity, totals: Sequence[Value]) -> Graph:
    batch = whole.inputs[arity.params : arity.params + arity.batch]
    return replace(whole, inputs=batch, outputs=tuple(totals), ops=tuple(makers(whole.ops, totals)))


def _scaled(graph: Graph, terms: int, share: float) -> Graph:
    builder = Builder()
    inputs = [builder.fresh(graph.avals[value]) for value in graph.inputs]
    builder.copy(graph.ops, names := builder.adopt(graph, inputs))
    outputs = [names[value] for value in graph.outputs]
    return builder.finish(inputs, [*builder.call(contribution(share), *outputs[:terms]), *outputs[terms:]])
