"""What depends on what, within a list of ops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from remat.graph.ir import Op, Value


def reached(ops: Iterable[Op], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and every value that depends on them."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def makers(ops: Sequence[Op], wanted: Iterable[Value], given: Collection[Value] = ()) -> list[Op]:
    """The ops that make `wanted` from `given`. Unlike `needed_ops`, this leaves out side effects."""
    live, kept = set(wanted), []
    for op in reversed(ops):
        if any(value in live and value not in given for value in op.outputs):
            kept.append(op)
            live.update(op.inputs)
    return kept[::-1]
