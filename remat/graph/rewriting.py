"""Replacing ops of a graph with functions that compute the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from remat.graph.ir import Graph, Op, Value, flatten


class Replacement(NamedTuple):
    """`function` makes an op's outputs, as new values, from `inputs`."""

    function: Callable[..., Any]
    inputs: Sequence[Value]


def rewritten(graph: Graph, replacement_of: Callable[[Op], Replacement | None]) -> Graph:
    """`graph`, with the ops of each replacement in the place of its op. Values keep their numbers."""
    avals, constants = list(graph.avals), dict(graph.constants)
    ops: list[Op] = []
    for op in graph.ops:
        if (found := replacement_of(op)) is None:
            ops.append(op)
            continue
        with op.context():
            new = flatten(jax.make_jaxpr(found.function)(*(graph.avals[value] for value in found.inputs)))
        renamed = {value: len(avals) + value for value in range(len(new.avals))}
        renamed |= dict(zip((*new.inputs, *new.outputs), (*found.inputs, *op.outputs), strict=True))
        avals += new.avals
        constants |= {renamed[value]: constant for value, constant in new.constants.items()}
        for step in new.ops:
            inputs, outputs = (tuple(renamed[v] for v in values) for values in (step.inputs, step.outputs))
            ops.append(replace(step, inputs=inputs, outputs=outputs))
    return replace(graph, avals=tuple(avals), constants=constants, ops=tuple(ops))
