"""Sparing a tile its matmuls when its mask hides all of it.

There `where(mask, q @ k.T, fill)` is just `fill`. What follows is constant along the tile's axes, and needs
only one entry of each: `p @ v` is `p * v.sum(0)`. That is exact for any fill, so a wholly masked row keeps
its uniform softmax. The test runs for each tile, so it serves masks from indices and from data alike.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from remat._types import Array, FlatFunction
from remat.graph.costs import eqn_cost
from remat.graph.ir import Env, Graph, Op, Value, flatten, is_inexact, run
from remat.graph.primitives import Kind
from remat.graph.toolkit import free_values, makers, pruned
from remat.planner.tiling.loop import wide_type
from remat.planner.tiling.ways import has_backward_rule

ORDERINGS = ("lt", "le", "gt", "ge")
_MOST_MASKS = 4


@dataclass(frozen=True)
class Mask:
    """A `select_n` whose case number `fill` is a scalar."""

    op: Op
    fill: int


def masks_in(graph: Graph, ops: Sequence[Op]) -> Iterator[Mask]:
    """Those that hide the result of a matmul, and need none themselves."""
    for op in ops:
        if op.name == "select_n" and op.avals[0].dtype == bool and is_inexact(op.avals[-1]):
            fill = next((case for case in (0, 1) if _is_uniform(graph, op.inputs[1 + case])), None)
            if fill is not None and _has_matmul(ops, op.inputs[2 - fill]) > _has_matmul(ops, op.inputs[0]):
                yield Mask(op, fill)


def skipping(graph: Graph) -> FlatFunction:
    """`graph`, with a short cut for the mask that saves most, if any saves half of its matmuls."""
    meshes = (aval.sharding.mesh for aval in graph.avals if hasattr(aval, "sharding"))
    if any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        return graph
    if any(map(has_backward_rule, graph.ops)):  # A backward rule may make something of zeros.
        return graph
    types = [graph.avals[value] for value in graph.inputs]
    cuts = {
        mask: pruned(flatten(jax.make_jaxpr(functools.partial(_hidden, graph, mask))(*types)))
        for mask in list(masks_in(graph, graph.ops))[-_MOST_MASKS:]
    }
    mask = min(cuts, key=lambda each: _matmul_flops(cuts[each].ops), default=None)
    if mask is None or 2 * _matmul_flops(cuts[mask].ops) > _matmul_flops(graph.ops):
        return graph

    def function(*operands: Array) -> list[Array]:
        env = graph.environment(operands)
        compact = _compactly(makers(graph.ops, mask.op.inputs[:1]), env)
        is_hidden = jnp.all(_samples(graph, mask.op.inputs[0], compact) == bool(mask.fill))
        # The backward pass multiplies these by zero, which for a NaN or an infinity is not nothing.
        # Their sum shows either, and is quicker than a test of each entry.
        for value in free_values(makers(graph.ops, [mask.op.inputs[2 - mask.fill]])):
            if is_inexact(graph.avals[value]) and value not in graph.constants:
                is_hidden &= jnp.isfinite(jnp.sum(env[value], dtype=wide_type(graph.avals[value].dtype)))
        return list(lax.cond(is_hidden, lambda *xs: cuts[mask](*xs), lambda *xs: graph(*xs), *operands))

    return function


def _samples(graph: Graph, value: Value, env: Env) -> Array:
    """A few of a mask's entries, among which is each of its values. `env` has its makers' compact forms.

    An order between rows' and columns' integers, such as `row >= column`, needs only the four corners.
    """
    if (op := graph.producers.get(value)) is None or not jnp.size(env[value]):
        return env[value]
    varying = [each for each in op.inputs if jnp.size(env[each]) > 1]
    if op.name in ORDERINGS and jnp.issubdtype(op.avals[0].dtype, jnp.integer):
        rows, columns = (jnp.asarray(env[each]) for each in op.inputs)
        if rows.size * columns.size == jnp.size(env[value]):  # Each row meets each column.
            return op.bind(*jnp.meshgrid(*(jnp.stack([x.min(), x.max()]) for x in (rows, columns))))[0]
    elif op.name == "broadcast_in_dim":
        return _samples(graph, op.inputs[0], env)
    elif op.name in ("select_n", "not", "and", "or") and len(varying) == 1:  # as in `tril(ones(...))`
        some = _samples(graph, varying[0], env)
        parts = (some if each in varying else jnp.reshape(env[each], ()) for each in op.inputs)
        return op.bind(*jnp.broadcast_arrays(*parts))[0]
    return env[value]


def _hidden(graph: Graph, mask: Mask, *operands: Array) -> list[Array]:
    env = _compactly(graph.ops, graph.environment(operands), mask)
    return [jnp.broadcast_to(env[value], graph.avals[value].shape) for value in graph.outputs]


def _compactly(ops: Sequence[Op], env: Env, mask: Mask | None = None) -> Env:
    """The values of `ops`, each with length 1 along the axes where it is known to be constant."""

    def apply(op: Op, operands: list[Array]) -> Sequence[Array]:
        if mask and op is mask.op:
            return [operands[1 + mask.fill]]
        shapes = [jnp.shape(x) for x in operands]
        if op.name == "broadcast_in_dim" and len(operands) == 1:
            lengths = dict(zip(op.params["broadcast_dimensions"], shapes[0], strict=True))
            return op.bind(*operands, shape=tuple(lengths.get(a, 1) for a in range(len(op.shapes[-1]))))
        if op.name == "iota" and not operands:
            along = op.params["dimension"]
            return op.bind(shape=tuple(n if axis == along else 1 for axis, n in enumerate(op.shapes[-1])))
        if shapes == op.shapes[: len(shapes)] or op.name in (
            "transpose",
            "squeeze",
            "stop_gradient",
            "reduce_max",
            "reduce_min",
        ):
            return op.bind(*operands)
        if op.is_a(Kind.ELEMENTWISE) and op.is_a(Kind.FUSIBLE) and not op.is_a(Kind.REARRANGING):
            joint = jnp.broadcast_shapes(*shapes)
            return op.bind(*(jnp.broadcast_to(x, joint) if jnp.ndim(x) else x for x in operands))
        if op.name == "reduce_sum" and is_inexact(op.avals[0]):
            copies = math.prod(op.shapes[0][axis] // max(shapes[0][axis], 1) for axis in op.params["axes"])
            return [copies * op.bind(*operands)[0]]
        if op.name == "dot_general" and all(map(is_inexact, op.avals)):
            return [_product(op, operands)]
        return op.bind(*map(jnp.broadcast_to, operands, op.shapes))

    run(ops, env := dict(env), apply)
    return env


def _product(op: Op, operands: Sequence[Array]) -> Array:
    (summed, batch), dtype = op.params["dimension_numbers"], op.avals[-1].dtype
    pair = [x.astype(wide_type(dtype)) for x in operands]

    def stretched(side: int, axis: int, length: int) -> Array:
        return jnp.broadcast_to(pair[side], (*pair[side].shape[:axis], length, *pair[side].shape[axis + 1 :]))

    for axes in zip(*summed, strict=True):
        full, lengths = op.shapes[0][axes[0]], [x.shape[axis] for x, axis in zip(pair, axes, strict=True)]
        if min(lengths) < full:
            pair = [x.sum(axis, keepdims=True) for x, axis in zip(pair, axes, strict=True)]
            pair[0] *= full // max(lengths)
    for axes in zip(*batch, strict=True):
        length = max(x.shape[axis] for x, axis in zip(pair, axes, strict=True))
        pair = [stretched(side, axis, length) for side, axis in enumerate(axes)]
    return lax.dot_general(pair[0], pair[1], (summed, batch), lax.Precision.HIGHEST).astype(dtype)


def _is_uniform(graph: Graph, value: Value) -> bool:
    while (op := graph.producers.get(value)) and op.name in ("broadcast_in_dim", "convert_element_type"):
        value = op.inputs[0]
    return bool(graph.avals[value].size == 1)


def _has_matmul(ops: Sequence[Op], value: Value) -> bool:
    return _matmul_flops(makers(ops, [value])) > 0


def _matmul_flops(ops: Sequence[Op]) -> int:
    return sum(eqn_cost(op.eqn).matmul_flops for op in ops)
