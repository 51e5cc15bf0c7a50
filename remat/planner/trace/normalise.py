"""A traced function in the form that the planner works on.

The planner places its own checkpoints, so the user's are opened along with all plain calls. What their
policies insisted on is noted as a `Must` for the value. Then cheap ops on the arguments sink to their first
use. Models often make them all at the top, where they would seem to be live across every layer:

    a, b = cast(v), cast(w)           a = cast(v);  h = x @ a
    h = x @ a;  y = h @ b       ->    b = cast(w);  y = h @ b
"""

from __future__ import annotations

import dataclasses

from jax.extend.core import Jaxpr

from remat.compat.jaxprs import inner_eqns, op_name, op_params
from remat.graph.ir import Graph, Op, Value, flatten, is_call_or_checkpoint
from remat.graph.primitives import Kind, names_of
from remat.graph.toolkit import pruned, substituted
from remat.loops.binomial import with_settled_loops
from remat.planner.trace.musts import Must
from remat.regions.dissolving import MUST_OFFLOAD_LABEL, MUST_RECOMPUTE_LABEL, MUST_SAVE_LABEL

_MUSTS = {MUST_SAVE_LABEL: Must.SAVE, MUST_RECOMPUTE_LABEL: Must.RECOMPUTE, MUST_OFFLOAD_LABEL: Must.OFFLOAD}
_SINKABLE = names_of(Kind.FUSIBLE | Kind.RANDOM_BITS) | {"all_gather", "all_gather_invariant"}


def normalised(jaxpr: Jaxpr) -> tuple[Graph, dict[Value, Must]]:
    """`opened(jaxpr)`, with its ops in the order that suits a plan."""
    graph, musts = opened(jaxpr)
    return _sunk(with_settled_loops(graph)), musts


def opened(jaxpr: Jaxpr) -> tuple[Graph, dict[Value, Must]]:
    """The graph with calls and checkpoints opened and dead ops dropped, and the user's MUST_ choices.

    Saved plans know their program by this form, so it must not change.
    """
    graph = flatten(jaxpr, is_call_or_checkpoint)
    marked: dict[Value, Value] = {}
    musts: dict[Value, Must] = {}
    ops = []
    for op in (substituted(op, marked) for op in graph.ops):
        if op.name == "name" and op.params["name"] in _MUSTS:
            marked[op.outputs[0]] = op.inputs[0]
            musts.setdefault(op.inputs[0], _MUSTS[op.params["name"]])
        else:
            ops.append(op)
    outputs = tuple(marked.get(value, value) for value in graph.outputs)
    return pruned(dataclasses.replace(graph, ops=tuple(ops), outputs=outputs)), musts


def inner_musts(op: Op) -> set[Must]:
    """The MUST_ choices made anywhere inside an op."""
    labels = {op_params(eqn)["name"] for eqn in inner_eqns(op.eqn) if op_name(eqn) == "name"}
    return {must for label, must in _MUSTS.items() if label in labels}


def _sunk(graph: Graph) -> Graph:
    ops, early = graph.ops, {*graph.inputs, *graph.constants}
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
    return dataclasses.replace(graph, ops=tuple(order))
