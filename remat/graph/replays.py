"""Edits that let an op be replayed, or put in a loop, with no change to what the user can observe.

printing_once        a print in a checkpoint fires in the forward pass, and not in the replay
silent               a replay that we write out ourselves has no prints
keeping_jvp_rules    a `custom_jvp` in a scan keeps its rule for second derivatives
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
from jax.extend.core import Effect as JaxEffect
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from remat._types import Array, FlatFunction
from remat.compat.hijax import UnreplayedPrimitive
from remat.compat.jaxprs import bind, with_params
from remat.compat.primitives import BatchAxis, BatchDims
from remat.compat.rules import behind_checkpoint
from remat.compat.versions import LOOPS_DROP_JVP_RULES
from remat.graph.editing import Edit, with_edited_bodies, with_edited_rules
from remat.graph.ir import Graph, Op
from remat.graph.primitives import Effect, traits_of


def edited_op(op: Op, edit: Edit) -> Op:
    eqn = edit(with_edited_bodies(op.eqn, edit))
    assert eqn is not None
    return op if eqn is op.eqn else replace(op, eqn=eqn)


def edited_graph(graph: Graph, edit: Edit) -> Graph:
    pairs = ((op, edit(with_edited_bodies(op.eqn, edit))) for op in graph.ops)
    return replace(graph, ops=tuple(replace(op, eqn=eqn) for op, eqn in pairs if eqn is not None))


def printing_once(eqn: JaxprEqn) -> JaxprEqn:
    """Keep prints and debug callbacks out of the replay of any checkpoint round them.

    JAX replays a print on purpose, but no other op with an effect, so each becomes an op of our own. A call
    would not hide it: JAX opens those, or drops one that has no results when it linearises a scan.
    """
    if traits_of(eqn).effect is not Effect.PRINT or eqn.primitive is _print_p:
        return with_edited_rules(eqn, printing_once)
    params = {"call": functools.partial(bind, eqn), "kinds": frozenset(eqn.effects)}
    hidden: JaxprEqn = eqn.replace(primitive=_print_p, params=params)
    return hidden


def silent(eqn: JaxprEqn) -> JaxprEqn | None:
    """Drop prints and debug callbacks, for a replay that is written out. Backward rules keep theirs."""
    if traits_of(eqn).effect is Effect.PRINT:
        return None
    return with_edited_rules(eqn, silent)


def keeping_jvp_rules(eqn: JaxprEqn) -> JaxprEqn:
    """Make a `custom_jvp` in a loop's body keep its rule for the derivatives after the first.

    To hoist what is the same on every trip, JAX 0.10 replaces each such call with its function. So here the
    function is the same call again, behind a checkpoint, which hoisting leaves whole.
    """
    if not LOOPS_DROP_JVP_RULES or eqn.primitive.name != "custom_jvp_call":
        return eqn
    eqn = with_edited_rules(eqn, keeping_jvp_rules)
    return with_params(eqn, call_jaxpr=behind_checkpoint(eqn))


def loops_keeping_jvp_rules(eqn: JaxprEqn) -> JaxprEqn:
    return with_edited_bodies(eqn, keeping_jvp_rules) if eqn.primitive.name == "scan" else eqn


def _print(*operands: Array, call: FlatFunction, kinds: frozenset[JaxEffect]) -> list[Array]:
    return call(*operands)


def _batched_print(
    _: BatchAxis, xs: Sequence[Array], axes: BatchDims, *, call: FlatFunction, kinds: frozenset[JaxEffect]
) -> tuple[list[Array], list[int]]:
    if any(axis is not None for axis in axes):
        call = jax.vmap(call, tuple(axes))
    return _print_p.bind(*xs, call=call, kinds=kinds), []


_print_p: Primitive = UnreplayedPrimitive("remat_print")
_print_p.def_impl(_print)
_print_p.def_effectful_abstract_eval(lambda *_, call, kinds: ([], kinds))
mlir.register_lowering(_print_p, mlir.lower_fun(_print), cacheable=False)
ad.primitive_jvps[_print_p] = lambda primals, _, **params: (_print_p.bind(*primals, **params), [])
ad.primitive_transposes[_print_p] = lambda _, *operands, **params: [None] * len(operands)
batching.fancy_primitive_batchers[_print_p] = _batched_print
