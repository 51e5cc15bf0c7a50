"""What depends on what, within a list of ops.

>>> import jax
>>> from remat.graph.ir import flatten
>>> graph = flatten(jax.make_jaxpr(lambda x, y: (jax.lax.exp(jax.lax.sin(x)), jax.lax.cos(y)))(1.0, 2.0))
>>> [op.name for op in needed_ops(graph.ops, graph.outputs[:1])]
['sin', 'exp']
>>> graph.outputs[0] in reached(graph.ops, graph.inputs[1:])
False
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from remat.graph.ir import Graph, Op, Value


def makers(
    ops: Sequence[Op],
    wanted: Iterable[Value],
    given: Collection[Value] = (),
    also: Callable[[Op], bool] | None = None,
) -> tuple[Op, ...]:
    """The ops that make `wanted` from `given`, and those that `also` picks with all that they need."""
    live, kept = set(wanted), []
    for op in reversed(ops):
        if any(value in live and value not in given for value in op.outputs) or (also and also(op)):
            kept.append(op)
            live.update(op.inputs)
    return tuple(reversed(kept))


def needed_ops(ops: Sequence[Op], wanted: Iterable[Value]) -> tuple[Op, ...]:
    """The ops that `wanted` or a side effect depends on."""
    return makers(ops, wanted, also=lambda op: op.has_side_effects)


def pruned(graph: Graph) -> Graph:
    """`graph`, without its dead ops."""
    return replace(graph, ops=needed_ops(graph.ops, graph.outputs))


def reached(
    ops: Iterable[Op],
    sources: Iterable[Value],
    through: Callable[[Op], bool] | None = None,
    *,
    alone: bool = False,
) -> set[Value]:
    """`sources`, and what depends on them by way of ops that `through` accepts.

    With `alone`, only what depends on nothing else.
    """
    found = set(sources)
    for op in ops:
        reads = found.issuperset(op.inputs) if alone else not found.isdisjoint(op.inputs)
        if reads and (through is None or through(op)):
            found.update(op.outputs)
    return found


def free_values(ops: Iterable[Op]) -> tuple[Value, ...]:
    """What `ops` read but do not make, in order of first use."""
    made: set[Value] = set()
    free: dict[Value, None] = {}
    for op in ops:
        free.update((value, None) for value in op.inputs if value not in made)
        made.update(op.outputs)
    return tuple(free)
