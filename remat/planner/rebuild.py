"""A scan, cond, shard_map or call, applied again with new bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from remat._compat import scan_arity
from remat.graph.ir import Op
from remat.loops import scan

Body: TypeAlias = Callable[..., list[Any]]


def with_bodies(op: Op, bodies: Sequence[Body], operands: list[Any], *, checkpoints: int | None) -> list[Any]:
    """The results of `op` with `bodies` in place of its own. `checkpoints` nests a scan."""
    with op.context():
        if op.name == "scan":
            return _scan(op, bodies[0], operands, checkpoints)
        if op.name == "shard_map":
            return _shard_map(op, bodies[0], operands)
    if op.name == "cond":
        return op.bind(*operands, branches=tuple(jax.make_jaxpr(body)(*operands[1:]) for body in bodies))
    return op.bind(*operands, jaxpr=jax.make_jaxpr(bodies[0])(*operands))


def _scan(op: Op, body: Body, operands: list[Any], checkpoints: int | None) -> list[Any]:
    consts, carries = scan_arity(op.eqn)

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*operands[:consts], *carry, *x)
        return results[:carries], results[carries:]

    loop = step, operands[consts : consts + carries], operands[consts + carries :], op.params["length"]
    if checkpoints is None:
        carry, ys = jax.lax.scan(*loop, op.params["reverse"], unroll=op.params["unroll"])
    else:
        carry, ys = scan(*loop, op.params["reverse"], checkpoints=checkpoints)
    return [*carry, *ys]


def _shard_map(op: Op, body: Body, operands: list[Any]) -> list[Any]:
    mapped = jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        mesh=op.params["mesh"],
        in_specs=tuple(op.params["in_specs"]),
        out_specs=tuple(op.params["out_specs"]),
        axis_names=op.params["newly_manual_axes"],
        check_vma=op.params["check_vma"],
    )
    return list(mapped(*operands))
