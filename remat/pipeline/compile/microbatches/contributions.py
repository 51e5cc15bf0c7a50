"""What one microbatch contributes to the loss and the metrics of the whole batch.

`graph.microbatches` proves that the loss is `g(S, T)`. The sums `S` add something up over the examples. The
totals `T`, such as the count of a mask, need only the data, so they are computed from the whole batch first.

If `g` is linear in `S`, a microbatch with share `r` of the examples and sums `s` contributes exactly
`r * g(s / r, T)`, and its backward pass can start at once. Otherwise it contributes `s` itself, and `g` is
applied at the end:

    loss                        S              T            a microbatch contributes
    sum(e * mask) / sum(mask)   sum(e * mask)  sum(mask)    s / T
    sqrt(mean(e))               sum(e)                      s, and the step ends with sqrt(S / rows)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import jax.numpy as jnp

from remat._types import Array, DType
from remat.compat.jaxprs import inner_eqns, op_name
from remat.graph.ir import Env, Graph, Value
from remat.graph.linearity import is_affine
from remat.graph.microbatches import Partial, Proof
from remat.graph.toolkit import Builder, free_values, makers
from remat.pipeline.compile.microbatches.ranges import bears_scaling, is_narrow
from remat.pipeline.compile.microbatches.reductions import widened
from remat.pipeline.compile.objectives import Columns, Objective
from remat.trees.partition import Static


class Contribution:
    """The first output of the proved trace is the loss, and the others are metrics."""

    def __init__(self, proof: Proof) -> None:
        whole = proof.whole
        self._whole, self._proof = whole, proof
        self._loss, of_loss = _pruned(proof, whole.outputs[:1])
        self._metrics, self._reports = _pruned(proof, whole.outputs[1:])
        sums = [report.value for report in of_loss if report.merge == "add"]
        self._of_loss, self._terms = of_loss, list[Partial]()
        eqns = (eqn for op in self._loss.ops for eqn in (op.eqn, *inner_eqns(op.eqn)))
        self._is_linear = (
            all(r.merge in ("add", "same") for r in of_loss)
            and is_affine(self._loss.ops, sums)
            and bears_scaling(self._loss, sums)
            # Such a rule must see the whole cotangent, and not a microbatch's share.
            and "custom_vjp_call" not in map(op_name, eqns)
        )
        if not self._is_linear:
            self._terms = [report for report in of_loss if report.value in proof.active]
            self._reports += [r for r in of_loss if r not in (*self._terms, *self._reports)]

    def objective(self, aux: Static) -> Objective:
        def metrics(_: Columns, reports: Columns) -> list[Array]:
            return _evaluated(self._metrics, self._merged(reports))

        def loss(totals: Sequence[Array], reports: Columns) -> Array:
            pairs = zip(self._terms, totals, strict=True)
            terms = {r.value: total.astype(self._whole.avals[r.value].dtype) for r, total in pairs}
            return _evaluated(self._loss, self._merged(reports) | terms)[0]

        if self._is_linear:
            return Objective(1, aux, metrics)
        rescales = self._proof.scales() and not is_narrow(self._whole, self._proof.active, 1)
        return Objective(len(self._terms), aux, metrics, loss, rescales)

    def graph(self, part: Graph, rows: int, share: float) -> Graph:
        """`part`, with the totals as further inputs, and the terms and then the reports as its outputs."""
        whole, proof, twins = self._whole, self._proof, self._proof.twins[rows]
        totals = [twins[value] for value in proof.totals]
        builder = Builder.extending(part, without=totals)
        builder.constants |= {twins[value]: whole.constants[value] for value in proof.swaps[rows]}

        def own(report: Partial) -> Value:
            value, shape = twins[report.value], report.shape(whole.avals[report.value], rows)
            if part.avals[value].shape == shape:
                return value
            return builder.call(lambda x: x.reshape(shape), value)[0]

        def scaled(value: Value, factor: float, dtype: DType | None = None) -> Value:
            return builder.call(lambda x: (widened(x) * factor).astype(dtype or widened(x).dtype), value)[0]

        if self._is_linear:
            read = [
                scaled(own(r), 1 / share, whole.avals[r.value].dtype) if r.merge == "add" else own(r)
                for r in self._of_loss
            ]
            builder.copy(self._loss.ops, names := builder.adopt(self._loss, read))
            terms = [scaled(names[self._loss.outputs[0]], share)]
        else:
            terms = [scaled(own(r), 1 if r.merge == "add" else share) for r in self._terms]
        return builder.graph([*part.inputs, *totals], [*terms, *map(own, self._reports)])

    def _merged(self, columns: Columns) -> Env:
        pairs = zip(self._reports, columns, strict=True)
        return {r.value: r.merged(column, self._whole.avals[r.value]) for r, column in pairs}


def _pruned(proof: Proof, outputs: Collection[Value]) -> tuple[Graph, list[Partial]]:
    """The part of the finish that makes `outputs`, and the reports that it reads."""
    ops = makers(proof.finish.ops, outputs)
    read = {*free_values(ops), *outputs}
    reports = [report for report in proof.reports if report.value in read]
    constants = {value: constant for value, constant in proof.finish.constants.items() if value in read}
    inputs = tuple(report.value for report in reports)
    return Graph(proof.finish.avals, constants, inputs, tuple(outputs), ops), reports


def _evaluated(graph: Graph, values: Env) -> list[Array]:
    return [jnp.asarray(result) for result in graph(*(values[value] for value in graph.inputs))]
