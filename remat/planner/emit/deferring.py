"""Putting off a plan that `jax.eval_shape` does not need.

It would be simplest to give `eval_shape` the function as it is. But JAX keeps that trace, and a later `jit`
or `grad` of the same function uses it. So the call becomes one op, which takes its types from the plain
function, and makes the planned one only if it is lowered or differentiated.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat._types import Array, Aval, FlatFunction, PyTree
from remat.compat.effects import Effect, declared_effects
from remat.compat.tracebacks import is_under_eval_shape
from remat.compat.traces import MappedAxis
from remat.graph.toolkit import of_some
from remat.planner.trace.program import DEFERRED, Program


def can_wait(program: Program) -> bool:
    """Refs, checks and collectives would each need more rules, and the op holds on to the call's tracers."""
    is_simple = declared_effects(program.jaxpr) in Effect.PRINT | Effect.CALLBACK
    return is_under_eval_shape() and is_simple and not jax.config.values["jax_check_tracer_leaks"]


def deferred(plain: FlatFunction, planned: FlatFunction, operands: Sequence[Array]) -> list[Array]:
    """`planned(*operands)`, whose results have the types of `plain(*operands)`."""
    return list(_deferred_p.bind(*operands, plain=plain, planned=planned))


def _run(*operands: Array, plain: FlatFunction, planned: FlatFunction) -> Sequence[Array]:
    return planned(*operands)


def _types(*avals: Aval, plain: FlatFunction, planned: FlatFunction) -> PyTree:
    jaxpr = jax.make_jaxpr(plain)(*avals)
    return jaxpr.out_avals, jaxpr.effects


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, plain: FlatFunction, planned: FlatFunction
) -> PyTree:
    moving = [port for port, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)]
    varied, dots = ([each[port] for port in moving] for each in (primals, tangents))
    return jax.jvp(of_some(planned, primals, moving), varied, dots)


def _batched(
    axis: MappedAxis, operands: Sequence[Array], dims: Sequence[int | None], **forms: FlatFunction
) -> tuple[list[Array], list[int]]:
    mapped = {name: jax.vmap(form, tuple(dims), axis_size=axis.size) for name, form in forms.items()}
    results = _deferred_p.bind(*operands, **mapped)
    return results, [0] * len(results)


_deferred_p = Primitive(DEFERRED)
_deferred_p.multiple_results = True
_deferred_p.def_impl(_run)
_deferred_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(_deferred_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_deferred_p] = _jvp
batching.fancy_primitive_batchers[_deferred_p] = _batched
