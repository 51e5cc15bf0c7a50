"""An estimate of a jaxpr's temporary memory, for programs that are too large to compile.

It walks the ops in order and adds up the buffers that are live. An elementwise result has no buffer if it is
no smaller than what it is made from and no matmul or loop reads it: the compiler makes it again in each
reader. In `exp(a[:, None] - b).sum()`, say, only `a` and `b` count.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from remat._types import Aval
from remat.graph.ir import Op, Value, flatten, is_call_or_checkpoint
from remat.graph.partitions import Partition, body_splits, shard_count, splits
from remat.graph.primitives import Kind, is_a
from remat.graph.toolkit import bodies_of, makers, needed_ops

_FUSED = Kind.FUSIBLE | Kind.RANDOM_BITS | Kind.GATHER


@dataclass(frozen=True)
class LiveValue:
    """`eqns` are the op that makes it and those round that op, outermost first. `reader` is the last."""

    size_bytes: int
    aval: Aval
    eqns: tuple[JaxprEqn, ...]
    reader: Op


def estimated_temp_bytes(jaxpr: Jaxpr, given: Sequence[Partition]) -> int:
    """The most that one device holds beside the arguments, which are split as `given`, and the results.

    >>> import jax.numpy as jnp
    >>> x = jax.ShapeDtypeStruct((256, 256), "float32")
    >>> estimated_temp_bytes(jax.make_jaxpr(lambda x: jnp.exp(x @ x).sum())(x), [((), ())])
    262144
    """
    return _total(live_at_peak(jaxpr, given))


def live_at_peak(jaxpr: Jaxpr, given: Sequence[Partition]) -> list[LiveValue]:
    """The values that add up to `estimated_temp_bytes`."""
    graph = flatten(jaxpr, lambda eqn: is_call_or_checkpoint(eqn) or is_a(eqn, Kind.CUSTOM_RULE))
    ops = needed_ops(graph.ops, graph.outputs)
    found = splits(graph, dict(zip(graph.inputs, given, strict=False)))

    def size(value: Value) -> int:
        on_host = getattr(graph.avals[value], "memory_space", None) == jax.memory.Space.Host
        return 0 if on_host else graph.size_bytes(value) // shard_count(found[value])

    stored, results = _stored(ops, graph.outputs), _with_viewed(ops, set(graph.outputs))
    buffers: dict[Value, frozenset[Value]] = {}  # what reading each value reads
    born: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    for index, op in enumerate(ops):
        read = frozenset[Value]().union(*(buffers.get(value, ()) for value in op.inputs))
        last_read |= dict.fromkeys(read, index)
        for value in set(op.outputs) - results:
            fuses = op.is_a(_FUSED) and value not in stored and sum(map(size, read)) <= size(value)
            if fuses or _is_view(op):
                buffers[value] = read
            else:
                buffers[value], born[value], last_read[value] = frozenset({value}), index, index
    made, freed = Counter[int](), Counter[int]()
    for value, index in last_read.items():
        made[born[value]] += size(value)
        freed[index] += size(value)

    live = peak = top = 0
    insides: list[LiveValue] = []
    for index, op in enumerate(ops):
        reused = min(made[index], freed[index]) if _overwrites(op) else 0
        if (now := live + made[index] - reused + _total(inside := _inside(op, found))) > peak:
            peak, top, insides = now, index, inside
        live += made[index] - freed[index]

    held = [value for value in born if born[value] <= top <= last_read[value]]
    if held and _overwrites(ops[top]):
        smaller = born if made[top] <= freed[top] else last_read
        held = [value for value in held if smaller[value] != top]
    nested = {value: (*ops[born[value]].callers, ops[born[value]].eqn) for value in held}
    own = [LiveValue(size(v), graph.avals[v], eqns, ops[last_read[v]]) for v, eqns in nested.items()]
    return own + [replace(each, eqns=(*ops[top].callers, ops[top].eqn, *each.eqns)) for each in insides]


def _overwrites(op: Op) -> bool:
    """But for a matmul, an op can write over an operand that it is the last to read."""
    return not op.is_a(Kind.MATMUL)


def _total(values: Sequence[LiveValue]) -> int:
    return sum(value.size_bytes for value in values)


def _stored(ops: Sequence[Op], outputs: Sequence[Value]) -> set[Value]:
    """The values that some reader needs in memory."""
    stored, spread = set(outputs), set[Value]()
    for op in ops:
        # A one-hot or a mask is made from much less, and a GPU makes it inside the matmul that reads it.
        if op.is_a(_FUSED) and (op.name in ("iota", "broadcast_in_dim") or spread.issuperset(op.inputs)):
            spread.update(op.outputs)
        if op.is_a(Kind.MATMUL):
            stored.update(set(op.inputs) - spread)
        elif op.is_a(Kind.GATHER | Kind.SCATTER):
            stored.add(op.inputs[0])  # the indices and the updates are fused
        elif not op.is_a(_FUSED | Kind.REDUCTION):
            stored.update(op.inputs)
    return _with_viewed(ops, stored)


def _with_viewed(ops: Sequence[Op], values: set[Value]) -> set[Value]:
    return values.union(*(op.inputs for op in makers(list(filter(_is_view, ops)), values)))


def _inside(op: Op, found: Sequence[Partition]) -> list[LiveValue]:
    """The peak of one trip or one branch. A kernel's body works in on-chip memory."""
    peaks = (live_at_peak(body.jaxpr, body_splits(op, body, found)) for body in bodies_of(op))
    return max(peaks, key=_total, default=[])


def _is_view(op: Op) -> bool:
    return op.is_a(Kind.VIEW) and op.name != "optimization_barrier"
