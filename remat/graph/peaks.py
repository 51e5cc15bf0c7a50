"""An estimate of a jaxpr's temporary memory, for programs that are too large to compile.

It walks the ops in order and adds up the buffers that are live. An elementwise result has no buffer if it is
no smaller than what it is made from and no matmul or loop reads it: the compiler makes it again in each
reader. In `exp(a[:, None] - b).sum()`, say, only `a` and `b` count.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from remat.compat.jaxprs import op_name
from remat.graph import kinds
from remat.graph.ir import Graph, Op, Value, flatten, inner_jaxprs, is_call_or_checkpoint, needed_ops
from remat.graph.shards import Partition, shard_count, splits

_FUSED = kinds.FUSIBLE | kinds.RANDOM | {"gather"}
_SPREADING = frozenset({"iota", "broadcast_in_dim"})
_VIEWS = kinds.VIEWS - {"optimization_barrier"}


def estimated_temp_bytes(jaxpr: Any, given: Sequence[Partition]) -> int:
    """The most that one device holds beside the arguments, which are split as `given`, and the results.

    >>> import jax.numpy as jnp
    >>> x = jax.ShapeDtypeStruct((256, 256), "float32")
    >>> estimated_temp_bytes(jax.make_jaxpr(lambda x: jnp.exp(x @ x).sum())(x), [((), ())])
    262144
    """
    graph = flatten(jaxpr, lambda eqn: is_call_or_checkpoint(eqn) or op_name(eqn) in kinds.CUSTOM_RULES)
    ops = needed_ops(graph.ops, graph.outputs)
    found = splits(graph, dict(zip(graph.inputs, given, strict=False)))

    def size(value: Value) -> int:
        on_host = getattr(graph.avals[value], "memory_space", None) == jax.memory.Space.Host
        return 0 if on_host else graph.size_bytes(value) // shard_count(found[value])

    stored, results = _stored(ops, graph.outputs), _with_viewed(ops, set(graph.outputs))
    buffers: dict[Value, frozenset[Value]] = {}  # what reading each value reads
    made: Counter[int] = Counter()
    last_read: dict[Value, int] = {}
    for index, op in enumerate(ops):
        read = frozenset[Value]().union(*(buffers.get(value, ()) for value in op.inputs))
        last_read |= dict.fromkeys(read, index)
        for value in set(op.outputs) - results:
            fuses = op.name in _FUSED and value not in stored and sum(map(size, read)) <= size(value)
            if fuses or op.name in _VIEWS:
                buffers[value] = read
            else:
                buffers[value], last_read[value] = frozenset({value}), index
                made[index] += size(value)
    freed: Counter[int] = Counter()
    for value, index in last_read.items():
        freed[index] += size(value)

    live = peak = 0
    for index, op in enumerate(ops):
        # But for a matmul, an op can write over an operand that it is the last to read.
        reused = 0 if op.name in kinds.MATMULS else min(made[index], freed[index])
        peak = max(peak, live + made[index] - reused + _inside(graph, op, found))
        live += made[index] - freed[index]
    return peak


def _stored(ops: Sequence[Op], outputs: Sequence[Value]) -> set[Value]:
    """The values that some reader needs in memory."""
    stored, spread = set(outputs), set[Value]()
    for op in ops:
        # A one-hot or a mask is made from much less, and a GPU makes it inside the matmul that reads it.
        if op.name in _FUSED and (op.name in _SPREADING or spread.issuperset(op.inputs)):
            spread.update(op.outputs)
        if op.name in kinds.MATMULS:
            stored.update(set(op.inputs) - spread)
        elif op.name == "gather" or op.name.startswith("scatter"):
            stored.add(op.inputs[0])  # the indices and the updates are fused
        elif op.name not in _FUSED and op.name not in kinds.REDUCTIONS:
            stored.update(op.inputs)
    return _with_viewed(ops, stored)


def _with_viewed(ops: Sequence[Op], values: set[Value]) -> set[Value]:
    for op in reversed(ops):
        if op.name in _VIEWS and not values.isdisjoint(op.outputs):
            values.update(op.inputs)
    return values


def _inside(graph: Graph, op: Op, found: Sequence[Partition]) -> int:
    """The peak of one trip or one branch. A kernel's body works in on-chip memory."""

    def given(body: Any) -> list[Partition]:
        # A body's inputs are the op's last ones, less a scan's leading dimension, or else shards of them.
        inner = [getattr(var.aval, "shape", ()) for var in getattr(body, "jaxpr", body).invars]
        outer = [None] * len(inner) + [*op.inputs]
        return [split_for(v, shape) for v, shape in zip(outer[len(op.inputs) :], inner, strict=True)]

    def split_for(value: Value | None, shape: tuple[int, ...]) -> Partition:
        if value is None or not shape or getattr(graph.avals[value], "shape", ())[-len(shape) :] != shape:
            return ((),) * len(shape)
        return found[value][-len(shape) :]

    bodies = () if op.name == "pallas_call" else inner_jaxprs(op.eqn)
    return max((estimated_temp_bytes(body, given(body)) for body in bodies), default=0)
