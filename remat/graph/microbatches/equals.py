"""A note in a trace that some results, however they were made, equal those of a plainer function.

`chunked` slices with a loop whose length follows the number of rows, and no rule could see through that. It
has proved itself equal to its function, though, so a proof round it may read the function instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat._types import Array, PyTree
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
    noted: T = jax.tree.unflatten(
        tree, _equal_p.bind(*leaves, *(env[value] for value in op.inputs), plain=op)
    )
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


def _transformed(
    operands: Sequence[Array], others: Sequence[T], *, plain: Op
) -> tuple[Sequence[Array], Sequence[T]]:
    """A derivative or a batch has no note, since the function would have to be transformed too."""
    return _results(*operands, plain=plain), _results(*others, plain=plain)


_equal_p = Primitive("remat_equal")
_equal_p.multiple_results = True
_equal_p.def_impl(_results)
_equal_p.def_abstract_eval(_results)
mlir.register_lowering(_equal_p, lambda _, *operands, plain: _results(*operands, plain=plain))
ad.primitive_jvps[_equal_p] = _transformed
batching.fancy_primitive_batchers[_equal_p] = lambda _, *args, plain: _transformed(*args, plain=plain)
