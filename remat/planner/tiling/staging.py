"""Taking an extreme of a large value in two stages, so that `logits.max()` leaves the rows apart."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from remat._types import Array
from remat.graph.ir import Graph, Op
from remat.graph.toolkit import Replacement, rewritten
from remat.planner.tiling.loop import wide_type


def with_staged_reductions(graph: Graph, min_bytes: int) -> Graph:
    """An equal graph, in which an extreme over several axes of a large value is taken over the last first."""

    def stages(op: Op) -> Replacement | None:
        is_worth = _is_worth_staging(graph, op, min_bytes)
        return Replacement(functools.partial(_staged, op), op.inputs) if is_worth else None

    return rewritten(graph, stages)


def _is_worth_staging(graph: Graph, op: Op, min_bytes: int) -> bool:
    if op.traits.merge not in ("and", "max", "min", "or") or len(op.params["axes"]) < 2:
        return False
    aval = graph.avals[op.inputs[0]]
    # A flag takes a quarter of the bytes of the value that it tests.
    return bool(aval.size * max(aval.dtype.itemsize, 4) >= min_bytes and aval.dtype.kind != "c")


def _staged(op: Op, x: Array) -> Array:
    reduce: Callable[[Array, Sequence[int]], Array] = getattr(lax, op.name)
    *others, last = sorted(op.params["axes"])
    rows = reduce(x, (last,))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return reduce(rows, others)

    # JAX shares an extreme's derivative equally among all its ties, so a row counts as often as it ties.
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        (rows, ties), extreme = primals, finish(*primals)
        weights = jnp.where(rows == lax.expand_dims(extreme, others), ties, 0).astype(wide_type(rows.dtype))
        dot = (tangents[0].astype(weights.dtype) * weights).sum(others) / weights.sum(others)
        return extreme, dot.astype(rows.dtype)

    finish: jax.custom_jvp[Array] = jax.custom_jvp(lambda rows, ties: reduce(rows, others))
    finish.defjvp(rule)
    return finish(rows, (x == lax.expand_dims(rows, (last,))).sum(last, dtype=jnp.int32))
