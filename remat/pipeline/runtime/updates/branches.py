"""A conditional over the arrays of several meshes, as a conditional on each.

One op over all leaves could not be divided. So its branches are written out, each op under a *guard* that
says whether its branch is taken. Once the ops have meshes, those under one guard become a conditional again:

    traced     a, b = cond(p, (svd(a), svd(b)), (a, b))
    opened     s = svd(a) if p;  t = svd(b) if p;  a = select(p, s, a);  b = select(p, t, b)
    divided    s = cond(p, svd(a), 0);  a = select(p, s, a)    |    t = cond(p, svd(b), 0);  b = ...
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax

from remat._types import Array, PyTree
from remat.compat.bodies import Body
from remat.graph.ir import Graph, Op, Value, flatten, run
from remat.graph.primitives import Kind
from remat.graph.toolkit import bodies_of, free_values

# A name scope says which guard an op is under, because it survives any rewriting of the graph.
_SCOPE = "remat_guard_"


def without_conditionals(graph: Graph, types: Sequence[ShapeDtypeStruct]) -> Graph:
    """`graph` with all branches run and their results selected, and with the guards as further outputs.

    No derivative is taken of it, so what only steers derivatives goes too.
    """
    guards: list[Array] = []

    def evaluated(graph: Graph, args: Sequence[Array], outer: Array | bool) -> list[Array]:
        def apply(op: Op, operands: list[Array]) -> list[Array]:
            if op.name == "stop_gradient":
                return operands
            bodies = [(flatten(body.jaxpr), [operands[port] for port in body.inputs]) for body in _opened(op)]
            if op.name != "cond" or not bodies:
                return evaluated(*bodies[0], outer) if bodies else op.bind(*operands)
            ran = []
            for index, body in enumerate(bodies):
                guards.append(guard := (operands[0] == index) & outer)
                with jax.named_scope(f"{_SCOPE}{len(guards) - 1}"):
                    ran.append(evaluated(*body, guard))
            return [lax.select_n(operands[0], *cases) for cases in zip(*ran, strict=True)]

        return graph(*args, apply=apply)

    return flatten(jax.make_jaxpr(lambda *args: [*evaluated(graph, args, True), *guards])(*types))


def _opened(op: Op) -> list[Body]:
    is_choice = op.name == "cond" and not op.has_side_effects and not op.params.get("branches_platforms")
    return bodies_of(op)[: None if is_choice else int(op.is_a(Kind.CUSTOM_RULE))]


def with_guards(graph: Graph, results: int) -> Graph:
    """The guards that follow the `results` among the outputs, as the last operand of each op under them."""

    def guarded(op: Op) -> Op:
        if not (scopes := re.findall(rf"{_SCOPE}(\d+)", op.scope)):
            return op
        guard = graph.outputs[results + max(map(int, scopes))]
        return _Guarded(op.eqn, (*op.inputs, guard), op.outputs, op.callers, ops=(op,))

    return replace(graph, ops=tuple(map(guarded, graph.ops)), outputs=graph.outputs[:results])


def with_conditionals(graph: Graph) -> Graph:
    """`graph` with each run of ops under one guard as a conditional.

    Elementwise work alone stays as it is: fused with the selection, it costs less than to store its results.
    """
    last_read = {value: index for index, op in enumerate(graph.ops) for value in op.inputs}
    last_read |= dict.fromkeys(graph.outputs, len(graph.ops))
    ops: list[Op] = []
    done = 0
    for guard, group in itertools.groupby(graph.ops, _guard_of):
        part = tuple(op.ops[0] if isinstance(op, _Guarded) else op for op in group)
        done += len(part)
        if guard is None or all(op.is_a(Kind.FUSIBLE | Kind.REDUCTION) for op in part):
            ops += part
        else:
            outputs = tuple(value for op in part for value in op.outputs if last_read.get(value, -1) >= done)
            ops.append(_Guarded(part[0].eqn, (*free_values(part), guard), outputs, ops=part))
    return replace(graph, ops=tuple(ops))


def _guard_of(op: Op) -> Value | None:
    return op.inputs[-1] if isinstance(op, _Guarded) else None


@dataclass(frozen=True, eq=False, kw_only=True)
class _Guarded(Op):
    """Runs `ops` if its last operand is true, and else gives zeros."""

    ops: tuple[Op, ...]

    def bind(self, *operands: PyTree, **changed_params: object) -> list[Array]:
        def taken() -> list[Array]:
            run(self.ops, env := dict(zip(self.inputs, operands, strict=True)))
            return [env[value] for value in self.outputs]

        return list(lax.cond(operands[-1], taken, lambda: [*map(jnp.zeros_like, jax.eval_shape(taken))]))
