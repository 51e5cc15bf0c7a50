"""A traced function in the form that the planner works on."""

from __future__ import annotations

import dataclasses
from typing import Any

from remat.graph.ir import Graph, Op, Value, flatten, is_call_or_checkpoint
from remat.graph.primitives import Kind, names_of
from remat.graph.toolkit import (
    needed_ops,
)
from remat.loops.binomial import with_settled_loops
from remat.planner.solver.segment import Must
from remat.regions.dissolving import MUST_OFFLOAD_LABEL, MUST_RECOMPUTE_LABEL, MUST_SAVE_LABEL

MUSTS = {MUST_SAVE_LABEL: Must.SAVE, MUST_RECOMPUTE_LABEL: Must.RECOMPUTE, MUST_OFFLOAD_LABEL: Must.OFFLOAD}
_SINKABLE = names_of(Kind.FUSIBLE | Kind.RANDOM_BITS) | {"all_gather", "all_gather_invariant"}


def normalised(jaxpr: Any) -> tuple[Graph, dict[Value, Must]]:
    """`opened(jaxpr)`, with its ops in the order that suits a plan."""
    graph, musts = opened(jaxpr)
    graph = with_settled_loops(graph)
    return dataclasses.replace(graph, ops=_sunk(graph, graph.ops)), musts


def opened(jaxpr: Any) -> tuple[Graph, dict[Value, Must]]:
    """The graph with calls and checkpoints opened and dead ops dropped, and the user's MUST_ choices.

    Saved plans know their program by this form, so it must not change.
    """
    graph, musts = _without_marks(flatten(jaxpr, is_call_or_checkpoint))
    return dataclasses.replace(graph, ops=needed_ops(graph.ops, graph.outputs)), musts


def _without_marks(graph: Graph) -> tuple[Graph, dict[Value, Must]]:
    originals: dict[Value, Value] = {}
    musts: dict[Value, Must] = {}
    ops = []
    for op in graph.ops:
        inputs = tuple(originals.get(value, value) for value in op.inputs)
        if op.name == "name" and op.params["name"] in MUSTS:
            originals[op.outputs[0]] = inputs[0]
            musts.setdefault(inputs[0], MUSTS[op.params["name"]])
        else:
            ops.append(dataclasses.replace(op, inputs=inputs))
    outputs = tuple(originals.get(value, value) for value in graph.outputs)
    return dataclasses.replace(graph, ops=tuple(ops), outputs=outputs), musts


def _sunk(graph: Graph, ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """Delay casts, slices and masks made from the arguments alone until their first use.

    Models often make them all at the top, where they would seem to be live across every layer.
    """
    early = {*graph.inputs, *graph.constants}
    waiting: dict[Value, int] = {}
    order: list[Op] = []

    def release(values: tuple[Value, ...]) -> None:
        found, pending = set(), list(values)
        while pending:
            if (index := waiting.get(pending.pop())) is not None:
                found.add(index)
                for value in ops[index].outputs:
                    del waiting[value]
                pending += ops[index].inputs
        order.extend(ops[index] for index in sorted(found))

    for index, op in enumerate(ops):
        if op.name in _SINKABLE and not op.has_side_effects and early.issuperset(op.inputs):
            early.update(op.outputs)
            waiting.update(dict.fromkeys(op.outputs, index))
        else:
            release(op.inputs)
            order.append(op)
    release(graph.outputs)
    return tuple(order)
