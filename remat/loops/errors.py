"""Keeping the `checkify` checks in a function that runs on slices.

JAX drops a check from any scan that it differentiates, and cannot compile one outside `checkify`.
"""

from __future__ import annotations

from dataclasses import replace

from jax import lax
from jax.experimental import checkify

from remat.compat.jaxprs import inner_eqns
from remat.graph.ir import Op
from remat.graph.toolkit import makers
from remat.loops.body import Arrays, compiled
from remat.loops.spans import Span, run_span


def run_checked(consts: Arrays, arrays: Arrays, span: Span) -> Arrays:
    """`run_span`, compiled if no `jit` is round it."""
    graph = span.body.graph
    checks = {op: kinds for op in graph.ops if (kinds := _debug_flags(op))}
    if any(False in kinds for kinds in checks.values()):  # The error leaves the loop as a value.
        error, outputs = compiled(_functionalised, span=span)(consts, arrays)
        checkify.check_error(error)
        return list(outputs)
    if checks:  # A `debug_check` must stay one, so it gets a loop of its own that is never differentiated.
        needed = {*checks, *makers(graph.ops, (value for op in checks for value in op.inputs))}
        only = replace(graph, ops=tuple(op for op in graph.ops if op in needed), outputs=())
        alone = replace(span, body=replace(span.body, graph=only, y=()), checkpointed=False)
        compiled(run_span, span=alone)(*lax.stop_gradient((consts, arrays)))
    return list(compiled(run_span, span=span)(consts, arrays))


def _functionalised(consts: Arrays, arrays: Arrays, *, span: Span) -> tuple[checkify.Error, Arrays]:
    return checkify.checkify(lambda: run_span(consts, arrays, span=span))()


def _debug_flags(op: Op) -> set[bool]:
    """For each check in an op, whether it is a `debug_check`."""
    eqns = (op.eqn, *inner_eqns(op.eqn)) if op.has_side_effects else ()
    return {eqn.params["debug"] for eqn in eqns if eqn.primitive.name == "check"}
