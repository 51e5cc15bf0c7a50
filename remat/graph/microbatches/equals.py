"""A note in a trace that some results, however they were made, equal those of a plainer function.

`chunked` slices with a loop whose length follows the number of rows, and no rule could see through that. It
has proved itself equal to its function, though, so a proof round it may read the function instead.

    traced     y = scan(the slices);  z = remat_equal(y, x, plain=f)
    proved     z = f(x)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

import jax

from remat._types import PyTree
from remat.compat.primitives import define
from remat.graph.ir import Graph, Op, flatten

T = TypeVar("T")

_for_proof = jax.make_user_context(False)


def tracing_for_proof() -> AbstractContextManager[None]:
    """A context for traces that will be proved. Only they get notes. JAX's caches tell it apart."""
    context: AbstractContextManager[None] = _for_proof(True)
    return context


def is_for_proof() -> bool:
    return bool(_for_proof.value)


def equal_to(results: T, function: Callable[..., T], args: Sequence[PyTree]) -> T:
    """`results`, noted as equal to `function(*args)`, which is traced but never run. All are pytrees."""
    leaves, tree = jax.tree.flatten(results)
    if not is_for_proof() or not leaves:
        return results
    # The checkpoint only makes one op of the function, with what it closes over among the operands.
    graph = flatten(jax.make_jaxpr(jax.checkpoint(lambda *xs: function(*xs)))(*args), lambda _: False)
    if len(graph.ops) != 1 or graph.ops[0].outputs != graph.outputs:
        return results
    (op,), env = graph.ops, graph.environment(jax.tree.leaves(args))
    operands = [env[value] for value in op.inputs]
    noted: T = jax.tree.unflatten(tree, _equal_p.bind(*leaves, *operands, plain=op))
    return noted


def plainly(graph: Graph) -> Graph:
    """`graph`, with the plain function in the place of each note."""

    def plain(op: Op) -> Op:
        if op.eqn.primitive is not _equal_p:
            return op
        return replace(op, eqn=op.params["plain"].eqn, inputs=op.inputs[len(op.outputs) :])

    return replace(graph, ops=tuple(map(plain, graph.ops)))


def _results(*operands: T, plain: Op) -> Sequence[T]:
    return operands[: len(plain.outputs)]


def _transformed(*args: Sequence[T], plain: Op) -> list[Sequence[T]]:
    """A derivative or a batch has no note, since the function would have to be transformed too.

    Either rule's last arguments are the operands, and their tangents or batch axes.
    """
    return [_results(*each, plain=plain) for each in args[-2:]]


_equal_p = define("remat_equal", _results, jvp=_transformed, batched=_transformed, multiple_results=True)
