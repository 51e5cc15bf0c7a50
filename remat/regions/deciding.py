"""A policy's verdict on each value of a region, inner control flow included."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import primitives

from remat.compat.bodies import body_of
from remat.compat.jaxprs import inner_eqns
from remat.graph.cpu import unfenced
from remat.graph.ir import Graph, Op, Value, flatten
from remat.graph.linearity import is_linear_op, is_multilinear_op
from remat.graph.primitives import Kind, is_a
from remat.graph.sources import source_of
from remat.graph.toolkit import (
    needed_ops,
)
from remat.regions.policy import Fate, Policy, Site, Step, Verdict
from remat.regions.saving import is_differentiable

_DROPPED = Verdict(Fate.RECOMPUTE)


@dataclass(frozen=True)
class Decisions:
    """Verdicts on one graph. A name counts as a label on the value that it names, not as an op."""

    graph: Graph
    inner: dict[Op, list[Decisions]]
    original: dict[Value, Value]  # For the result of each name that became a label, the value named.
    sites: dict[Value, Site] = field(default_factory=dict)
    verdicts: dict[Value, Verdict] = field(default_factory=dict)

    def walk(self) -> Iterator[Decisions]:
        yield self
        for bodies in self.inner.values():
            for body in bodies:
                yield from body.walk()

    def fate(self, value: Value) -> Fate:
        return self.verdicts.get(self.original.get(value, value), _DROPPED).fate


def decide(graph: Graph, policy: Policy) -> Decisions:
    original, labels, copy_labels = _labels(graph)
    decisions = Decisions(graph, {}, original)
    for op in needed_ops(graph.ops, graph.outputs):
        if bodies := _bodies(op):
            decisions.inner[op] = [decide(flatten(body), policy) for body in bodies]
        elif op.name != "platform_index":
            step = _step(op)
            for value in (value for value in op.outputs if value not in original):
                site = Site(step, graph.avals[value], labels[value], copy_labels[value])
                decisions.sites[value], decisions.verdicts[value] = site, policy.verdict(site)
    _drop_stand_ins(decisions)
    return decisions


def replayed(decisions: Decisions, outputs_needed: bool = False) -> list[Step]:
    """The steps that the backward pass runs again, for their results or for their derivatives."""
    graph = decisions.graph
    needed = set(graph.outputs if outputs_needed else ())
    found: list[Step] = []
    for op in reversed(graph.ops):
        dropped = [value for value in op.outputs if decisions.fate(value) is Fate.RECOMPUTE]
        runs = not needed.isdisjoint(dropped)
        for body in reversed(decisions.inner.get(op, ())):
            found += reversed(replayed(body, runs or op.name == "scan"))
        reads_operands = is_differentiable(op) and not is_linear_op(op)
        if runs or reads_operands:
            needed.update(op.inputs)
        if runs or (dropped and reads_operands and not is_multilinear_op(op)):
            found += [decisions.sites[value].step for value in dropped[:1] if value in decisions.sites]
    return found[::-1]


def _bodies(op: Op) -> list[Any]:
    """The jaxprs of `op` that a policy reaches into. Any other op is judged as a whole."""
    if (body := unfenced(op.eqn)) is not None:
        return [body]
    if op.name == "cond":
        return list(op.params["branches"])
    if op.name in ("scan", "jit", "shard_map", "checkpoint") and not op.params.get("differentiated"):
        return [body_of(op.eqn)]
    return []


def _step(op: Op) -> Step:
    # Under JAX_REMAT3=1, names and custom rules share one primitive; policies see the usual ones.
    shared = op.name != op.eqn.primitive.name
    return Step(
        getattr(primitives, f"{op.name}_p", op.eqn.primitive) if shared else op.eqn.primitive,
        op.params,
        tuple(atom.aval for atom in op.eqn.invars),
        tuple(var.aval for var in op.eqn.outvars),
        functools.partial(source_of, (*op.callers, op.eqn)),
    )


def _labels(
    graph: Graph,
) -> tuple[dict[Value, Value], dict[Value, frozenset[str]], dict[Value, frozenset[str]]]:
    """`Decisions.original`, the labels on each value, and those on it or a rearranged copy."""
    made = {value for op in graph.ops if not _bodies(op) for value in op.outputs}
    original: dict[Value, Value] = {}
    labels: dict[Value, frozenset[str]] = defaultdict(frozenset)
    for op in graph.ops:
        if op.name == "name":
            (operand,), (result,) = op.inputs, op.outputs
            if operand in made:
                original[result] = original.get(operand, operand)
            labels[original.get(result, result)] |= {op.params["name"]}
    copy_labels = defaultdict(frozenset, labels)
    for op in reversed(graph.ops):
        if op.is_a(Kind.REARRANGING):
            copy_labels[op.inputs[0]] |= copy_labels[op.outputs[0]]
    return original, labels, copy_labels


def _drop_stand_ins(decisions: Decisions) -> None:
    """Recompute what would be kept only in the place of a dropped value, back to the nearest matmul.

    Dropping `tanh(x @ w)` saves nothing if `x @ w` is kept to replay it from.
    """
    graph, verdicts = decisions.graph, decisions.verdicts
    wanted = set(graph.outputs)  # Read by something other than a cheap replay of as much data.
    for op in reversed(graph.ops):
        for value in op.outputs:
            if value in verdicts and verdicts[value].fate is Fate.USUAL and value not in wanted:
                verdicts[value] = _DROPPED
        is_alias = op.name == "name" and op.outputs[0] in decisions.original
        if is_alias and op.outputs[0] not in wanted:
            continue
        replays = all(decisions.fate(value) is Fate.RECOMPUTE for value in op.outputs)
        cheap = replays and op not in decisions.inner and not _holds_matmul(op.eqn)
        size = max((_elements(graph, value) for value in op.outputs), default=0)
        wanted.update(v for v in op.inputs if not cheap or _elements(graph, v) < size)
    for op in graph.ops:  # A view costs nothing to make again.
        is_view = op.is_a(Kind.REARRANGING) or op.name == "broadcast_in_dim"
        if is_view and op.outputs[0] in verdicts and verdicts[op.outputs[0]].fate is Fate.USUAL:
            verdicts[op.outputs[0]] = _DROPPED


def _holds_matmul(eqn: Any) -> bool:
    return any(is_a(each, Kind.MATMUL) for each in (eqn, *inner_eqns(eqn)))


def _elements(graph: Graph, value: Value) -> int:
    return math.prod(
        size if isinstance(size, int) else 1 for size in getattr(graph.avals[value], "shape", ())
    )
