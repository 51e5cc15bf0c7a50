"""Keeping auxiliary outputs out of the backward pass where `jax.checkpoint` would not.

Under `JAX_REMAT3=1` a checkpoint pulls zeros back from the results that nobody reads, and a metric with an
infinite derivative, such as the norm of a zero vector, then makes the whole gradient NaN. So there the plan
computes such results without derivatives, and gets those from a copy that is dead unless someone reads them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from remat._types import Array, PyTree
from remat.compat.bodies import Body
from remat.compat.versions import names_in_rules_are_saved
from remat.graph.ir import Env, Graph, Op, Value, is_inexact, run
from remat.graph.replays import edited_graph, silent
from remat.graph.toolkit import links, needed_ops


def loss_ancestors(graph: Graph, loss: Value | None) -> frozenset[Value] | None:
    """The values whose derivatives the loss needs, or None if nothing has to be detached."""
    has_metrics = any(is_inexact(graph.avals[value]) for value in graph.outputs[1:])
    if names_in_rules_are_saved() or loss is None or not has_metrics:
        return None
    repeats_effect = any(op.has_side_effects for op in _copy(graph, graph.outputs[1:]))
    return None if repeats_effect else _ancestors(graph, [loss])


def body_ancestors(op: Op, body: Body, graph: Graph, outer: Collection[Value]) -> frozenset[Value]:
    """The same within a body, whose graph this is. A carry counts if the loss needs it on any trip."""
    inner, wanted = dict(links(body, graph)), {port for port in body.outputs if op.ports[port] in outer}
    while True:
        found = _ancestors(graph, [inner[port] for port in wanted])
        if not (more := {last for last, first in body.carries.items() if inner[first] in found} - wanted):
            return found
        wanted |= more


def detached(env: Env, values: Sequence[Value], needed: Collection[Value] | None) -> list[Array]:
    return [env[v] if needed is None or v in needed else lax.stop_gradient(env[v]) for v in values]


def reattached(graph: Graph, env: Env, results: list[Array]) -> list[Array]:
    """`results`, with the derivatives of all but the first taken from `graph` as it is."""
    leaves = {value: env[value] for value in (*graph.inputs, *graph.constants)}
    ports = [port for port, value in enumerate(graph.outputs) if port and is_inexact(graph.avals[value])]
    wanted = [graph.outputs[port] for port in ports]

    def metrics(arrays: Env) -> list[Array]:
        run(_copy(graph, wanted), known := leaves | arrays)
        return [known[value] for value in wanted]

    def rule(primals: PyTree, tangents: PyTree) -> tuple[list[Array], list[Array]]:
        dots = {value: dot for value, dot in tangents[0].items() if type(dot) is not SymbolicZero}
        moving = {value: primals[0][value] for value in dots}
        return attach(*primals), jax.jvp(lambda moving: metrics(primals[0] | moving), (moving,), (dots,))[1]

    attach: jax.custom_jvp[list[Array]] = jax.custom_jvp(lambda arrays, values: values)
    attach.defjvp(rule, symbolic_zeros=True)
    arrays = {value: x for value, x in leaves.items() if isinstance(x, jax.Array)}
    attached = dict(zip(ports, attach(arrays, [results[port] for port in ports]), strict=True))
    return [attached.get(port, result) for port, result in enumerate(results)]


def _copy(graph: Graph, wanted: Collection[Value]) -> tuple[Op, ...]:
    """The ops that make `wanted`, without their prints and checks, which the plan itself has run."""
    ops = [op for op in edited_graph(graph, silent).ops if op.outputs]
    return needed_ops(ops, wanted)


def _ancestors(graph: Graph, wanted: Collection[Value]) -> frozenset[Value]:
    return frozenset(wanted).union(*(op.inputs for op in needed_ops(graph.ops, wanted)))
