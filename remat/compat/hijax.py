"""JAX's coming checkpoints and custom rules: `JAX_REMAT3=1`, `JAX_CUSTOM_JVP3=1` and `JAX_CUSTOM_VJP3=1`.

There all such ops share one primitive, whose one parameter `_prim` is an object with parameters of its own.
When those modes are the only ones, this file takes the place of most of `rules.py`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend.core import Effect, Jaxpr, JaxprEqn, Primitive, primitives, set_current_trace

from remat._types import Array, Function, PyTree
from remat.compat.jaxprs import op_name, with_params


def is_high(eqn: JaxprEqn) -> bool:
    return "_prim" in eqn.params


def usual_primitive(eqn: JaxprEqn) -> Primitive:
    """The primitive that the op has outside these modes."""
    return getattr(primitives, f"{op_name(eqn)}_p", eqn.primitive) if is_high(eqn) else eqn.primitive


def expansion(eqn: JaxprEqn) -> Jaxpr:
    """The ops that one of the new kind, such as a `searchsorted` or a `custom_root`, is lowered to."""
    to_lojax: Function = eqn.primitive.to_lojax
    with eqn.ctx.manager:
        return jax.make_jaxpr(lambda *xs: to_lojax(*xs, **eqn.params))(*(atom.aval for atom in eqn.invars))


def skipping_zero_cotangents(eqn: JaxprEqn) -> JaxprEqn:
    """A `custom_vjp` whose backward rule does not run when no result has a cotangent, as the old one's."""
    if not is_high(eqn) or op_name(eqn) != "custom_vjp_call":
        return eqn
    rule = eqn.params["_prim"].bwd

    def bwd(*args: PyTree) -> PyTree:
        return rule(*args) if jax.tree.leaves(args[-1]) else (None, None)  # no cotangents, and no logs

    return with_op_params(eqn, {"bwd": bwd})


def replayed_whole(eqn: JaxprEqn) -> JaxprEqn:
    """A `custom_vjp` that a checkpoint replays as it is, for a rule that asks which inputs are perturbed.

    To find the names in a forward rule, the new checkpoint runs it before any derivative is taken, and says
    that all inputs are perturbed. `optimize_remat` would avoid that too, but has no second derivative.
    """
    high = eqn.params["_prim"]
    if high.params.get("remat_rules") or hasattr(high, "is_whole"):
        return eqn
    high = copy.copy(high)
    high.__class__ = _with_default_replay(high.__class__)
    return with_params(eqn, _prim=high)


@functools.cache
def _with_default_replay(kind: Any) -> type:
    return type(kind.__name__, (kind,), {"remat": kind.__base__.remat, "is_whole": True})


def with_op_params(eqn: JaxprEqn, changed: dict[str, object], lost: Collection[Effect] = ()) -> JaxprEqn:
    """`eqn` with these changes to its `op_params`, and without the `lost` effects."""
    if is_high(eqn):
        high = copy.copy(eqn.params["_prim"])
        vars(high).update(changed, params=high.params | changed, effects=frozenset(high.effects) - {*lost})
        changed = {"_prim": high}
    new: JaxprEqn = with_params(eqn, **changed).replace(effects={*eqn.effects} - {*lost})
    return new


def with_traced_jaxpr(traced: jax.stages.Traced, jaxpr: Jaxpr) -> jax.stages.Traced:
    """The function of a custom rule, with another body. It has no constants."""
    new = copy.copy(traced)
    new._params, new._lojax = {**traced._params, "jaxpr": jaxpr}, None
    return new


def expand_with_new_rules(primitive: Primitive, expand: Function) -> None:
    """Under `JAX_CUSTOM_VJP3=1`, have `expand` take the place of `primitive` when the new ops are expanded.

    That comes before lowering, and is when JAX refuses forward mode through a `custom_vjp`.
    """
    vars(primitive).update(is_high=lambda *_, **__: jax.config.values.get("jax_custom_vjp3"), to_lojax=expand)


class UnreplayedPrimitive(Primitive):
    """A primitive with no results, which a checkpoint leaves out of its replay.

    The old checkpoint does that for any effect but a print. The new one records a replay by a trace that
    applies each op twice, and its table of exceptions is not public. Goes when it is.
    """

    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Sequence[Array], *rest: Any) -> Any:
        if type(trace).__name__ != "RematTrace":
            return super().bind_with_trace(trace, args, *rest)  # type: ignore[no-untyped-call]
        with set_current_trace(trace.parent_trace):
            bind: Function = self.bind
            return bind(*(trace.to_val_tracer_pair(x)[0] for x in args), **rest[-1])
