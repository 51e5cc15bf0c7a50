"""Lookups in a table that is a formula of its positions, as in `jnp.eye(V)[y]`, done without the table.

traced       (iota(V, V, axis=0) == iota(V, V, axis=1))[y]     V * V entries
rewritten    y[:, None] == iota(len(y), V, axis=1)             len(y) * V entries
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from remat._types import Array, Aval
from remat.graph.ir import Graph, Op, Value, is_inexact
from remat.graph.primitives import Kind
from remat.graph.toolkit import Replacement, free_values, makers, rewritten

_MOST_OPS = 32


def without_tables(graph: Graph, min_bytes: int) -> Graph:
    """An equal graph, which evaluates such a table of at least `min_bytes` only at the rows looked up."""

    def lookup(op: Op) -> Replacement | None:
        is_large = _takes_rows(graph, op) and graph.size_bytes(op.inputs[0]) >= min_bytes
        if not is_large or not (formula := _formula(graph, op.inputs[0])):
            return None
        return Replacement(functools.partial(_looked_up, op, formula), (op.inputs[1], *free_values(formula)))

    return rewritten(graph, lookup)


def _takes_rows(graph: Graph, op: Op) -> bool:
    """Whether `op` gathers single positions along one axis, and all of the other axes."""
    if op.name != "gather" or len(axes := _narrowed_axes(op)) != 1:
        return False
    numbers, table = op.params["dimension_numbers"], graph.avals[op.inputs[0]]
    return (
        op.params["slice_sizes"][axes[0]] == 1 < table.ndim
        and not numbers.operand_batching_dims
        and set(numbers.collapsed_slice_dims) <= set(axes)
        and not jnp.issubdtype(table.dtype, jax.dtypes.extended)
        and all(_is_unplaced(graph.avals[value]) for value in (*op.inputs, *op.outputs))
    )


def _narrowed_axes(gather: Op) -> list[int]:
    sizes = zip(gather.params["slice_sizes"], gather.shapes[0], strict=True)
    return [axis for axis, (taken, size) in enumerate(sizes) if taken != size]


def _is_unplaced(aval: Aval) -> bool:
    """Under explicit or manual axes, the new values would each need a type that says where they lie."""
    mesh = aval.sharding.mesh
    return not mesh.explicit_axes and not mesh.manual_axes


def _formula(graph: Graph, table: Value) -> Sequence[Op] | None:
    """The ops that make `table` entry by entry from iotas and scalars, if it is made so."""
    scalars = {value for value, aval in enumerate(graph.avals) if not getattr(aval, "shape", ())}
    ops, shape = makers(graph.ops, [table], scalars), graph.avals[table].shape
    is_formula = len(ops) <= _MOST_OPS and all(_is_entrywise(op) and op.shapes[-1] == shape for op in ops)
    return ops if is_formula and scalars.issuperset(free_values(ops)) else None


def _is_entrywise(op: Op) -> bool:
    """A name or a sharding says something about the table as a whole."""
    if op.name == "broadcast_in_dim":
        return not op.shapes[0]
    return op.name == "iota" or (op.is_a(Kind.ELEMENTWISE) and not op.is_a(Kind.REARRANGING))


def _looked_up(gather: Op, formula: Sequence[Op], indices: Array, *scalars: Array) -> Array:
    numbers, (table, _, shape) = gather.params["dimension_numbers"], gather.shapes
    (indexed,), ones = _narrowed_axes(gather), (1,) * len(table)
    kept = [axis for axis in range(len(table)) if axis not in numbers.collapsed_slice_dims]
    places = dict(zip(kept, numbers.offset_dims, strict=True))

    def of_rows(column: Array, **params: object) -> Array:
        """The same lookup in a table of one column, so that indices out of range are treated as before."""
        column = lax.expand_dims(column, [axis for axis in range(len(table)) if axis != indexed])
        return jnp.broadcast_to(gather.bind(column, indices, slice_sizes=ones, **params)[0], shape)

    def per_row(scalar: Array) -> Array:
        """By default, JAX clamps an index out of range but drops its gradient."""
        return of_rows(lax.broadcast(scalar, (table[indexed],)), fill_value=0)

    pairs = zip(free_values(formula), scalars, strict=True)
    env = {value: per_row(x) if is_inexact(x) else x for value, x in pairs}
    for op in formula:
        if op.name == "broadcast_in_dim":
            result = jnp.broadcast_to(env[op.inputs[0]], shape)
        elif op.name != "iota":
            (result,) = op.bind(*(env[value] for value in op.inputs))
        elif (axis := op.params["dimension"]) == indexed:
            result = of_rows(lax.iota(op.params["dtype"], table[axis]), fill_value=0)
        else:
            result = lax.broadcasted_iota(op.params["dtype"], shape, places[axis])
        env[op.outputs[0]] = result
    if gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    inside = of_rows(jnp.ones(table[indexed], bool), fill_value=False)
    return lax.select(inside, result, lax.full_like(result, gather.params["fill_value"]))
