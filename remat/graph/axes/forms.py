"""Other spellings of some ops, in which more of a graph separates.

x.at[ids].add(u)         x + zeros.at[ids].add(u), since each tile would add x again
device_put((a, b))       a copy of each, if it names no device, since its axes have nothing to do together
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from remat._types import Array
from remat.compat.traces import zeros_like
from remat.graph.axes.folding import is_zero
from remat.graph.axes.tables import without_tables
from remat.graph.ir import Graph, Op, is_inexact
from remat.graph.toolkit import Replacement, rewritten

TALLIES = ("scatter-add", "scatter-sub")


def separable_form(graph: Graph, min_bytes: int) -> Graph:
    """An equal graph, respelled for the prover wherever that may shrink a value of at least `min_bytes`."""
    return _with_bare_tallies(without_idle_transfers(without_tables(graph, min_bytes)), min_bytes)


def without_idle_transfers(graph: Graph) -> Graph:
    """JAX's iterative solvers use `device_put` only to make arrays of their arguments."""

    def copies(op: Op) -> Replacement | None:
        is_idle = op.name == "device_put" and all(device is None for device in op.params["devices"])
        return Replacement(lambda *xs: [*map(jnp.copy, xs)], op.inputs) if is_idle else None

    return rewritten(graph, copies)


def _with_bare_tallies(graph: Graph, min_bytes: int) -> Graph:
    def apart(op: Op) -> Replacement | None:
        if op.name not in TALLIES or is_zero(graph, op.inputs[0]) or not is_inexact(op.avals[0]):
            return None
        # The zeros are one more array like the operand.
        is_worth = graph.size_bytes(op.inputs[2]) >= max(min_bytes, 2 * graph.size_bytes(op.inputs[0]))
        return Replacement(functools.partial(_added_to_zeros, op), op.inputs) if is_worth else None

    return rewritten(graph, apart)


def _added_to_zeros(scatter: Op, operand: Array, indices: Array, updates: Array) -> Array:
    return operand + scatter.bind(zeros_like(jax.typeof(operand)), indices, updates)[0]
