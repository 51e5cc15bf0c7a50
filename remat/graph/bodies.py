"""A scan, cond, shard_map, checkpoint or call, applied again with new bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from remat.graph.ir import Op, inner_jaxprs

Body: TypeAlias = Callable[..., list[Any]]


def with_bodies(op: Op, bodies: Sequence[Body], operands: Sequence[Any]) -> list[Any]:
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
        olds = inner_jaxprs(op.eqn)
        news = tuple(jax.make_jaxpr(new)(*old.in_avals) for new, old in zip(bodies, olds, strict=True))
    return op.bind(*operands, branches=news) if op.name == "cond" else op.bind(*operands, jaxpr=news[0])


def _shard_map(op: Op, body: Body, operands: Sequence[Any]) -> list[Any]:
    with op.context():
        mapped: Callable[..., Any] = jax.shard_map(
            lambda *shards: tuple(body(*shards)),
            mesh=op.params["mesh"],
            in_specs=(*op.params["in_specs"], *[jax.P()] * (len(operands) - len(op.inputs))),
            out_specs=tuple(op.params["out_specs"]),
            axis_names=op.params["newly_manual_axes"],
            check_vma=op.params["check_vma"],
        )
        return list(mapped(*operands))
