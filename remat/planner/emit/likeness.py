"""Telling which regions of a plan are one function, so that JAX traces and differentiates it once.

Unlike a digest this must never err, so whatever has no plain value, such as a rule, is compared by identity.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable

import jax
import numpy as np

from remat.compat.bodies import body_of
from remat.compat.jaxprs import open_jaxpr
from remat.compat.rules import rule_source
from remat.graph.ir import Op, Value
from remat.planner.options.tiled import TiledBlock
from remat.planner.solver.steps import Nest, Span, spans_of

_NN_FILE = inspect.getfile(inspect.unwrap(jax.nn.softmax))


def likeness(block: TiledBlock, step: Span | Nest) -> Hashable:
    """Equal for steps that give equal results from equal operands, at the same lines and in the same way."""
    graph, inputs = block.graph, block.inputs_of(step.start, step.stop)
    ops = graph.ops[step.start : step.stop]
    numbers = {value: n for n, value in enumerate((*inputs, *(v for op in ops for v in op.outputs)))}

    def named(value: Value) -> Hashable:
        if value in numbers:
            return numbers[value]
        x = graph.constants[value]
        is_literal = not isinstance(x, jax.Array) and np.ndim(x) == 0
        return graph.avals[value], np.asarray(x).tobytes() if is_literal else id(x)

    def decisions(span: Span) -> Hashable:
        groups = ((block.groups[span.start + tiles.offset], tiles.way) for tiles in span.choice.tiles)
        ways = tuple((group.stop - group.start, group.ways[way].description) for group, way in groups)
        return span.start - step.start, span.choice, ways

    # The proof behind a loop may rest on what an operand is known to hold.
    has_proofs = any(span.choice.tiles or span.choice.bodies for span in spans_of(step))
    known = [v for v in inputs if has_proofs and v not in block.active and v not in graph.inputs]
    return (
        tuple(map(decisions, spans_of(step))),
        tuple((graph.avals[v], v in block.active, v in known and v) for v in inputs),
        tuple(map(named, block.outputs_of(step.start, step.stop))),
        tuple((_function(op), op.eqn.ctx, op.source, op.scope, *map(named, op.inputs)) for op in ops),
    )


def _function(op: Op) -> Hashable:
    if op.name == "custom_jvp_call":
        body, _, consts = open_jaxpr(body_of(op.eqn))
        # Each call has a rule of its own, but those of `jax.nn` close over nothing. A user's rule may wrap
        # one of its functions, so both must be JAX's.
        places = body.debug_info.func_src_info, rule_source(op.eqn)
        if not consts and all(_NN_FILE in place for place in places):
            return places, str(body)
    return op.eqn.primitive, *((name, _parameter(param)) for name, param in op.eqn.params.items())


def _parameter(param: object) -> Hashable:
    try:
        hash(param)
    except TypeError:  # as for some backward rules on JAX 0.10
        return id(param)
    return type(param), param
