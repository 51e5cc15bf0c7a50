"""Which arguments a step gives back, and which of those are the optimizer's.

Nothing here knows an optimizer. An argument is *state* if a result of its type takes its place. The
differentiated work reads a parameter, while a moment first meets a finished gradient:

    g = grad(loss)(w, x);  m = 0.9 * m + g;  return w - m, m        w is a parameter, and m is not
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from jax.extend.core import JaxprEqn

from remat.compat.jaxprs import inner_eqns
from remat.graph.digests import type_text
from remat.graph.ir import Graph, Op, flatten
from remat.graph.primitives import Kind
from remat.graph.toolkit import bodies_of, free_values, makers, reached


def successors(graph: Graph, arguments: Sequence[str], results: Sequence[str]) -> dict[int, int]:
    """For each argument that is state, the result that replaces it. Both come with their paths.

    That is one of the same type: the one whose path ends most alike, or else the next in order.
    """
    types = [[type_text(graph.avals[value]) for value in side] for side in (graph.inputs, graph.outputs)]
    keys = [[re.split(r"(?=[.\[])", path)[1:] for path in side] for side in (arguments, results)]
    pairs: dict[int, int] = {}
    for length in range(max(map(len, keys[0]), default=0), -1, -1):
        free, taken = defaultdict[Hashable, list[int]](list), set(pairs.values())
        for index, path in enumerate(keys[1]):
            if index not in taken and len(path) >= length:
                free[types[1][index], *path[len(path) - length :]].append(index)
        for index, path in enumerate(keys[0]):
            alike = free[types[0][index], *path[len(path) - length :]]
            if alike and index not in pairs and len(path) >= length:
                pairs[index] = alike.pop(0)
    return dict(sorted(pairs.items()))


def is_differentiated_work(op: Op) -> bool:
    """Whether it is a part of a forward or a backward pass, or holds one."""
    return _is_in_a_pass(*op.callers, op.eqn, *inner_eqns(op.eqn))


def _is_in_a_pass(*eqns: JaxprEqn) -> bool:
    return any("jvp(" in str(eqn.source_info.name_stack) for eqn in eqns)


def largest_value_bytes(graph: Graph, *, differentiated: bool) -> int:
    """Of all the values that it makes, with or without those of differentiated work."""

    def largest(op: Op) -> int:
        # A mask that JAX hoists out of a differentiated loop has lost its name scope. It is cheap, though.
        if not differentiated and (op.is_a(Kind.FUSIBLE) or _is_in_a_pass(op.eqn, *op.callers)):
            return 0
        inner = (largest_value_bytes(flatten(b.jaxpr), differentiated=differentiated) for b in bodies_of(op))
        return max((*map(graph.size_bytes, op.outputs), *inner), default=0)

    return max(map(largest, graph.ops), default=0)


def read_early(graph: Graph) -> set[int]:
    """The arguments that differentiated work reads, other than by way of an earlier gradient."""
    work = set(filter(is_differentiated_work, graph.ops))
    later = reached(graph.ops, (value for op in work for value in op.outputs))
    before = [op for op in graph.ops if op in work or later.isdisjoint(op.inputs)]
    read = set(free_values(makers(before, (), also=work.__contains__)))
    return {index for index, value in enumerate(graph.inputs) if value in read}
