"""A policy's verdict on each value of a region, inner control flow included.

For `sin(name(tanh(x @ w), "h"))`:

                              x @ w        tanh         sin
    save_dots                 saved        recomputed   recomputed
    save_names("h")           recomputed   saved        recomputed
    recompute_names("h")      recomputed   recomputed   as usual

The last drops the product too, since keeping it would only put it in the place of "h".
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from jax.extend.core import Jaxpr

from remat.compat.hijax import usual_primitive
from remat.compat.jaxprs import inner_eqns
from remat.graph.cpu import unfenced
from remat.graph.ir import Graph, Op, Value, flatten
from remat.graph.linearity import is_linear_op, is_multilinear_op
from remat.graph.primitives import Kind, is_a
from remat.graph.toolkit import REBUILDABLE, bodies_of, needed_ops
from remat.regions.policy import Fate, OpView, Policy, Site, Verdict
from remat.regions.saving import is_differentiable

_LabelsByValue: TypeAlias = dict[Value, frozenset[str]]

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
            view = _view(op)
            for value in (value for value in op.outputs if value not in original):
                site = Site(view, graph.avals[value], labels[value], copy_labels[value])
                decisions.sites[value], decisions.verdicts[value] = site, policy.verdict(site)
    _drop_stand_ins(decisions)
    return decisions


def replayed(decisions: Decisions, outputs_needed: bool = False) -> list[OpView]:
    """The ops that the backward pass runs again, for their results or for their derivatives."""
    graph = decisions.graph
    needed = set(graph.outputs if outputs_needed else ())
    found: list[OpView] = []
    for op in reversed(graph.ops):
        dropped = [value for value in op.outputs if decisions.fate(value) is Fate.RECOMPUTE]
        runs = not needed.isdisjoint(dropped)
        for body in reversed(decisions.inner.get(op, ())):
            found += reversed(replayed(body, runs or op.name == "scan"))
        reads_operands = is_differentiable(op) and not is_linear_op(op)
        if runs or reads_operands:
            needed.update(op.inputs)
        if runs or (dropped and reads_operands and not is_multilinear_op(op)):
            found += [decisions.sites[value].op for value in dropped[:1] if value in decisions.sites]
    return found[::-1]


def _bodies(op: Op) -> list[Jaxpr]:
    """The jaxprs of `op` that a policy reaches into. Any other op is judged as a whole."""
    if (body := unfenced(op.eqn)) is not None:
        return [body]
    opens = op.name in REBUILDABLE and not op.params.get("differentiated")
    return [body.jaxpr for body in bodies_of(op)] if opens else []


def _view(op: Op) -> OpView:
    avals, count = tuple(op.avals), len(op.inputs)
    return OpView(usual_primitive(op.eqn), op.params, avals[:count], avals[count:], lambda: op.source)


def _labels(graph: Graph) -> tuple[dict[Value, Value], _LabelsByValue, _LabelsByValue]:
    """`Decisions.original`, the labels on each value, and those on it or a rearranged copy."""
    made = {value for op in graph.ops if not _bodies(op) for value in op.outputs}
    original: dict[Value, Value] = {}
    labels: _LabelsByValue = defaultdict(frozenset)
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
        cheap = replays and op not in decisions.inner and not _holds_matmul(op)
        size = max((_elements(graph, value) for value in op.outputs), default=0)
        wanted.update(v for v in op.inputs if not cheap or _elements(graph, v) < size)
    for op in graph.ops:  # A view costs nothing to make again.
        is_view = op.is_a(Kind.REARRANGING) or op.name == "broadcast_in_dim"
        if is_view and op.outputs[0] in verdicts and verdicts[op.outputs[0]].fate is Fate.USUAL:
            verdicts[op.outputs[0]] = _DROPPED


def _holds_matmul(op: Op) -> bool:
    return any(is_a(eqn, Kind.MATMUL) for eqn in (op.eqn, *inner_eqns(op.eqn)))


def _elements(graph: Graph, value: Value) -> int:
    return math.prod(size for size in getattr(graph.avals[value], "shape", ()) if isinstance(size, int))
