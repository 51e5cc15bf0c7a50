"""The graphs inside an op: its bodies, and its derivative rule."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from remat.compat.jaxprs import scan_arity
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Graph, Op, body_of, flatten
from remat.graph.kinds import CUSTOM_RULES
from remat.graph.microbatches.equals import plainly
from remat.graph.microbatches.reach import makers

CALLS = CUSTOM_RULES | {"checkpoint", "cond", "jit", "shard_map"}
LOOPS = frozenset({"scan", "while"})


@dataclass(frozen=True, eq=False)
class Inside:
    """A graph, and the op's port that each of its inputs and outputs stands for.

    Ports number an op's inputs, and then its outputs. A `backward` graph takes the op's `operands` and its
    results' cotangents, and gives its operands' cotangents.
    """

    graph: Graph
    inputs: Sequence[int]
    outputs: Sequence[int]
    backward: bool = False
    operands: int = 0


def bodies_of(op: Op) -> list[Inside]:
    inputs, outputs = range(len(op.inputs)), range(len(op.inputs), len(op.inputs) + len(op.outputs))
    if op.name == "cond":
        return [Inside(_graph(op, branch), inputs[1:], outputs) for branch in op.params["branches"]]
    if op.name == "while":
        tested = op.params["cond_nconsts"]
        return [
            Inside(_graph(op, op.params["cond_jaxpr"]), [*inputs[:tested], *carried_ports(op)], ()),
            Inside(_graph(op, op.params["body_jaxpr"]), inputs[tested:], outputs),
        ]
    if op.name == "custom_linear_solve":  # Its operator, its solver and their transposes.
        starts = [0, *itertools.accumulate(op.params["const_lengths"])]
        return [
            Inside(_graph(op, jaxpr), [*inputs[start:stop], *inputs[starts[-1] :]], outputs)
            for jaxpr, (start, stop) in zip(op.params["jaxprs"], itertools.pairwise(starts), strict=True)
            if jaxpr is not None
        ]
    return [Inside(_graph(op, body_of(op.eqn)), inputs, outputs)] if op.name in CALLS | LOOPS else []


def carried_ports(op: Op) -> range:
    """The operands that a loop carries."""
    if op.name == "scan":
        consts, carries = scan_arity(op.eqn)
        return range(consts, consts + carries)
    return range(len(op.inputs) - len(op.outputs), len(op.inputs)) if op.name == "while" else range(0)


def rule_of(op: Op, moving: Sequence[int]) -> Inside:
    """The rule of a custom_jvp or a custom_vjp, when the `moving` operands vary. It may raise anything."""
    avals = [var.aval for var in (*op.eqn.invars, *op.eqn.outvars)]
    inputs, outputs = range(len(op.inputs)), range(len(op.inputs), len(avals))
    moved = [port for port in outputs if is_inexact(avals[port])]
    backward = op.name == "custom_vjp_call"

    def rule(primals: list[Any], derivatives: list[Any]) -> list[Any]:
        def apply(*varied: Any) -> list[Any]:
            return op.bind(*(dict(enumerate(primals)) | dict(zip(moving, varied, strict=True))).values())

        varied = [primals[port] for port in moving]
        if not backward:
            results, dots = jax.jvp(apply, varied, derivatives)
            return [*results, *(dots[port - len(inputs)] for port in moved)]
        results, pull = jax.vjp(apply, *varied)
        given = iter(derivatives)
        return [
            *pull([next(given) if is_inexact(y) else np.zeros(y.shape, jax.dtypes.float0) for y in results])
        ]

    takes, gives = (moved, moving) if backward else (moving, [*outputs, *moved])

    def trace() -> Any:
        with op.eqn.ctx.manager:
            return jax.make_jaxpr(rule)(avals[: len(inputs)], [avals[port] for port in takes])

    jaxpr = _in_shard_maps([eqn for eqn in op.callers if eqn.primitive.name == "shard_map"], trace)
    return Inside(_graph(op, jaxpr), [*inputs, *takes], gives, backward, len(inputs))


def _in_shard_maps(eqns: Sequence[JaxprEqn], trace: Callable[[], Any]) -> Any:
    """`trace()`, inside empty shard_maps like these. Only there do types say over which axes they vary."""
    if not eqns:
        return trace()
    params, found = eqns[0].params, []
    axes = params["newly_manual_axes"]
    # A shard_map that was rebuilt is among the callers twice.
    inner = [eqn for eqn in eqns[1:] if eqn.params["newly_manual_axes"] != axes]

    def body() -> None:
        found.append(_in_shard_maps(inner, trace))

    with eqns[0].ctx.manager:
        options = {"mesh": params["mesh"], "axis_names": axes, "check_vma": params["check_vma"]}
        jax.make_jaxpr(jax.shard_map(body, in_specs=(), out_specs=None, **options))()
    return found[0]


def to_prove(graph: Graph) -> Graph:
    """What decides a graph's results. Prints and checks fire for each part, and change none."""
    graph = plainly(graph)
    return replace(graph, ops=tuple(makers(graph.ops, graph.outputs)))


def within(op: Op, body: Graph) -> Graph:
    """`body` to prove, with `op` among its ops' callers. Calls of equal shapes share one body."""
    body = to_prove(body)
    return replace(body, ops=tuple(replace(o, callers=(*op.callers, op.eqn, *o.callers)) for o in body.ops))


def _graph(op: Op, jaxpr: Any) -> Graph:
    return within(op, flatten(jaxpr))
