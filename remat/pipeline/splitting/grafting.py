"""One microbatch's exact contribution to the loss of the whole batch.

Most losses are `g(S, T)`. The sums `S` add something up over the examples. The totals `T`, such as the count
of a mask, need only the data, so they are computed from the whole batch first. If `g` is linear in `S`,
a microbatch with share `r` of the examples and sums `s` contributes exactly `r * g(s / r, T)`.

`s` comes from a trace at the microbatch's size, and `g` and `T` from a trace of the whole batch.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from remat.graph.axes.cuts import port_shapes
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Graph, Op, Value, free_values, inner_eqns
from remat.pipeline.splitting.editing import Builder, makers
from remat.pipeline.splitting.metrics import exact_metrics
from remat.pipeline.splitting.proof import Proof, Roles, first_nonlinear, is_scalar, position_reader


@dataclass(frozen=True)
class Arity:
    """How many of a trace's inputs are parameters and batch (a key may follow), and outputs are loss."""

    params: int
    batch: int
    terms: int

    def roles(self, graph: Graph) -> Roles:
        params, rest = graph.inputs[: self.params], graph.inputs[self.params :]
        examples = [value for value in rest[: self.batch] if graph.avals[value].shape]
        return Roles.of(graph, params, examples, rest[self.batch :])


def contribution(share: float) -> Callable[..., list[Any]]:
    return lambda *terms: [term.astype(jnp.promote_types(term.dtype, jnp.float32)) * share for term in terms]


def describe(op: Op) -> str:
    return f"`{op.name}` at {op.source}"


class Unlike(Exception):
    """An op of the whole batch's trace has no counterpart that can stand in for it."""

    def __init__(self, op: Op) -> None:
        self.op = op


class Graft:
    """The end of the whole batch's graph, to be joined to the body of a microbatch's."""

    def __init__(self, whole: Graph, arity: Arity, proof: Proof, proved: Sequence[int], probe: Graph) -> None:
        self.whole, self.arity, self.proof, self.roles = whole, arity, proof, arity.roles(whole)
        early = {value for value in self.roles.on_examples if self.roles.is_known_early(value)}
        self.sums = [value for value in proof.separation.sums if value not in early]
        scalars = {value for value in early if is_scalar(whole, value)}
        ends = [whole.outputs[position] for position in proved]
        self.body = makers(whole.ops, ends, scalars)
        wanted = {*free_values(self.body), *ends}
        self.totals = sorted(scalars & wanted | early.intersection(proof.separation.sums))
        self.terms = whole.outputs[: arity.terms]
        self.metrics = exact_metrics(whole, probe, arity.terms, proved, proof.separation, self.sums)

    def doubts(self, aux_paths: Sequence[str]) -> tuple[str, ...]:
        found = []
        if op := first_nonlinear(makers(self.whole.ops, self.terms, self.sums), self.sums):
            found.append(
                f"The loss mixes the examples of a batch ({describe(op)} is not linear in a sum over them), "
                "so microbatching changes it: the pipeline averages each microbatch's estimate of it."
            )
        if self.proof.assumed:
            found.append(
                f"remat cannot prove that {describe(self.proof.assumed[0])} keeps a batch's examples apart. "
                "If it mixes them, microbatching changes the loss."
            )
        if names := [f"aux{aux_paths[position]}" for position in self.metrics.inexact]:
            found.append(
                f"Microbatching changes {', '.join(names)}, which is not a function of sums over examples: "
                "the pipeline averages the microbatches' values, or adds them if they are integers."
            )
        return tuple(found)

    def onto(self, small: Graph, share: float) -> Graph:
        builder = Builder()
        inputs = [builder.fresh(small.avals[value]) for value in small.inputs]
        totals = [builder.fresh(self.whole.avals[value]) for value in self.totals]
        names = builder.adopt(small, inputs)
        ours = builder.adopt(self.whole, inputs) | dict(zip(self.totals, totals, strict=True))
        twins = _twins(self.whole, small)
        if op := position_reader(self.body, self._positions(twins), self.proof.separation):
            raise Unlike(op)

        def bring(values: Sequence[Value]) -> list[Value]:
            ops = makers(self.whole.ops, values, ours)
            for op in ops:
                if op in twins and not self.roles.on_key.isdisjoint(op.inputs) and _differ(op, twins[op]):
                    raise Unlike(op)  # it would draw the whole batch's random numbers afresh
            builder.copy(ops, ours)
            return [ours[value] for value in values]

        replaced = self._whole_batch_scalars(twins)
        replaced = dict(zip(replaced, bring([*replaced.values()]), strict=True))
        for op in small.ops:
            operands = (replaced.get((op, port), names[value]) for port, value in enumerate(op.inputs))
            names.update(zip(op.outputs, builder.append(op, operands), strict=True))
        partial = {value: names[twin] for value, twin in self._partial_sums(twins).items()}
        ours.update(zip(partial, builder.call(_extrapolation(share), *partial.values()), strict=True))
        terms = builder.call(contribution(share), *bring(self.terms))
        reports = [
            names[small.outputs[report.position]] if report.value is None
            else partial[report.value] if report.value in partial
            else bring([report.value])[0]
            for report in self.metrics.reports
        ]  # fmt: skip
        return builder.finish([*inputs, *totals], [*terms, *reports])

    def _positions(self, twins: Mapping[Op, Op]) -> set[Value]:
        """The values that vary with an example's position in the batch, as `arange(len(x))` does."""
        found: set[Value] = set()
        for op, twin in twins.items():
            ours, theirs = port_shapes(op), port_shapes(twin)
            if op.name == "iota" and ours[0][(axis := op.params["dimension"])] != theirs[0][axis]:
                found.update(op.outputs)
            for value, shape, other in zip(op.inputs, ours, theirs, strict=False):
                if (
                    shape != other
                    and value in self.whole.constants
                    and np.unique(self.whole.constants[value]).size > 1
                ):
                    found.add(value)
        return found

    def _whole_batch_scalars(self, twins: Mapping[Op, Op]) -> dict[tuple[Op, int], Value]:
        """The operands that must keep their whole-batch values, as in `x / mask.sum()` or `x / len(x)`."""
        found = {}
        for op in self.body:
            if op in twins and _inner_numbers(op) != _inner_numbers(twins[op]):
                raise Unlike(op)
            for port, value in enumerate(op.inputs):
                is_total = value in self.totals and is_scalar(self.whole, value)
                is_number = is_scalar(self.whole, value) and is_inexact(self.whole.avals[value])
                if not is_total and not (is_number and self.roles.is_known_early(value)):
                    continue
                if op not in twins:
                    if op in self.proof.separation.splits:
                        raise Unlike(op)
                elif is_total or self.roles.on_key.isdisjoint(op.inputs) or _differ(op, twins[op]):
                    found[twins[op], port] = value
        return found

    def _partial_sums(self, twins: Mapping[Op, Op]) -> dict[Value, Value]:
        found = {}
        for op in self.body:
            if op.outputs[0] in self.sums:
                if op not in twins or port_shapes(op)[-1] != port_shapes(twins[op])[-1]:
                    raise Unlike(op)
                if not _differ(op, twins[op]):
                    raise ValueError(
                        f"{describe(op)} adds up the whole batch's examples even in a microbatch. If the "
                        "loss closes over an array with a row per example, put that array in the batch."
                    )
                found[op.outputs[0]] = twins[op].outputs[0]
        return found


def _extrapolation(share: float) -> Callable[..., list[Any]]:
    def scale(part: Any) -> Any:
        return part / share if is_inexact(part) else jnp.round(part / share).astype(part.dtype)

    return lambda *parts: jax.tree.map(scale, list(parts))


def _twins(whole: Graph, small: Graph) -> dict[Op, Op]:
    """The ops that the same code made in both traces. A batch of one may add or lose some broadcasts."""

    def grouped(graph: Graph) -> dict[Hashable, list[Op]]:
        groups: dict[Hashable, list[Op]] = defaultdict(list)
        for op in graph.ops:
            groups[op.name, op.source, tuple(map(len, port_shapes(op)))].append(op)
        return groups

    theirs = grouped(small)
    pairs = (
        zip(ops, theirs[key], strict=True)
        for key, ops in grouped(whole).items()
        if len(ops) == len(theirs[key])
    )
    return {op: twin for group in pairs for op, twin in group}


def _inner_numbers(op: Op) -> set[str]:
    """The floats written in an op's bodies, where they cannot be replaced."""
    atoms = (atom for eqn in inner_eqns(op.eqn) for atom in eqn.invars)
    return {str(atom.val) for atom in atoms if isinstance(atom, Literal) and is_inexact(atom.aval)}


def _differ(op: Op, twin: Op) -> bool:
    return list(map(math.prod, port_shapes(op))) != list(map(math.prod, port_shapes(twin)))
