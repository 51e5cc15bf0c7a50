"""The one walk over an op's bodies, and applying the op again with new ones.

>>> from remat.graph.ir import flatten
>>> def total(xs, c=jax.numpy.zeros(())):
...     return jax.lax.scan(lambda c, x: (c + x, -x), c, xs)
>>> (op,) = flatten(jax.make_jaxpr(total)(jax.numpy.ones(3))).ops
>>> (body,) = bodies_of(op)
>>> links(body, flatten(body.jaxpr)), body.carries, body.stacked
([(0, 0), (1, 1), (2, 2), (3, 3)], {2: 0}, {1, 3})
"""

from __future__ import annotations

from collections.abc import Sequence

import jax

from remat._types import Array, FlatFunction, Function
from remat.compat.bodies import Body, named_solve_bodies
from remat.graph.ir import Graph, Op, Value

# The ops whose bodies can be planned. `with_bodies` takes those, and the solvers too.
REBUILDABLE = frozenset({"checkpoint", "cond", "jit", "scan", "shard_map"})
SOLVERS = frozenset({"custom_linear_solve", "while"})


def bodies_of(op: Op) -> list[Body]:
    """The jaxprs that `op` runs. A kernel's, or the function of a `lax.reduce`, is none of them."""
    return op.traits.bodies(op.eqn) if op.traits.bodies else []


def links(body: Body, graph: Graph) -> list[tuple[int, Value]]:
    """Each input and output of a body's graph, after the port that it stands for."""
    return list(zip((*body.inputs, *body.outputs), (*graph.inputs, *graph.outputs), strict=True))


def with_bodies(op: Op, bodies: Sequence[FlatFunction], operands: Sequence[Array]) -> list[Array]:
    """The results of `op` with `bodies`, which have the same types, in place of its own.

    A shard_map may be given further operands, which every device gets whole.
    """
    if op.name == "shard_map":
        return _shard_map(op, bodies[0], operands)
    if op.name == "checkpoint":
        policy, prevent_cse = op.params["policy"], op.params.get("prevent_cse") is not False
        with op.context():
            return list(jax.checkpoint(bodies[0], policy=policy, prevent_cse=prevent_cse)(*operands))
    with op.eqn.ctx.manager:
        olds = [body.jaxpr for body in bodies_of(op)]
        news = tuple(jax.make_jaxpr(new)(*old.in_avals) for new, old in zip(bodies, olds, strict=True))
    if op.name == "while":
        return op.bind(*operands, cond_jaxpr=news[0], body_jaxpr=news[1])
    if op.name == "custom_linear_solve":
        named = dict(zip(named_solve_bodies(op.eqn), news, strict=True))
        return op.bind(*operands, jaxprs=op.params["jaxprs"]._replace(**named))
    return op.bind(*operands, branches=news) if op.name == "cond" else op.bind(*operands, jaxpr=news[0])


def _shard_map(op: Op, body: FlatFunction, operands: Sequence[Array]) -> list[Array]:
    with op.context():
        mapped: Function = jax.shard_map(
            lambda *shards: tuple(body(*shards)),
            mesh=op.params["mesh"],
            in_specs=(*op.params["in_specs"], *[jax.P()] * (len(operands) - len(op.inputs))),
            out_specs=tuple(op.params["out_specs"]),
            axis_names=op.params["newly_manual_axes"],
            check_vma=op.params["check_vma"],
        )
        return list(mapped(*operands))
