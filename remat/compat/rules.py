"""How JAX holds custom derivative rules, and where it forgets them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import linear_util
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from remat.compat.jaxprs import open_jaxpr, with_eqns, with_params

# The parameters that hold an op's derivative rules, which JAX calls when it differentiates the op.
RULE_PARAMS = {"custom_jvp_call": ("jvp_jaxpr_fun",), "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd")}


def behind_checkpoint(eqn: JaxprEqn) -> Jaxpr:
    """A body for a `custom_jvp_call`, which makes the call itself inside a checkpoint.

    It is put together and not traced, since the call may name the axes of a `shard_map` that has ended.
    Goes with `LOOPS_DROP_JVP_RULES`.
    """
    body = eqn.params["call_jaxpr"]

    def around(inner: JaxprEqn) -> Jaxpr:
        ins, outs = ([Var(atom.aval) for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
        return with_eqns(
            body, [inner.replace(invars=[*ins], outvars=outs)], eqn.effects, invars=ins, outvars=outs
        )

    options = {"prevent_cse": False, "differentiated": False, "policy": None}
    params = {"jaxpr": open_jaxpr(around(eqn))[0], **options}
    return around(eqn.replace(primitive=primitives.remat_p, params=params))


def wrapped_rule(rule: linear_util.WrappedFun, around: Callable[..., Any]) -> linear_util.WrappedFun:
    """One of `RULE_PARAMS`, as `around(rule, *args)`."""
    return linear_util.wrap_init(functools.partial(around, rule.call_wrapped), debug_info=rule.debug_info)


def with_fresh_forward_rule(eqn: JaxprEqn) -> JaxprEqn:
    """`eqn`, safe to differentiate again if it is a `custom_vjp` that asks which inputs are perturbed.

    JAX remembers the forward rule's jaxpr for each set of perturbed inputs, but the residuals' structure only
    for the set that it traced last. A scan tries several sets, and a planner differentiates one equation many
    times, so the two would not match. We make JAX forget, and it traces the rule again. Goes when JAX
    remembers both.
    """
    if eqn.primitive.name != "custom_vjp_call" or not eqn.params["symbolic_zeros"]:
        return eqn
    rule = eqn.params["fwd_jaxpr_thunk"]

    def forget() -> None:
        for memory in _memories(rule):
            memory.clear()

    def afresh(call: Callable[..., Any], *perturbed: bool) -> Any:
        forget()
        traced = call(*perturbed)
        forget()  # for those who call the original
        return traced

    return with_params(eqn, fwd_jaxpr_thunk=wrapped_rule(rule, afresh))


def _memories(rule: Any) -> Iterator[dict[Any, Any]]:
    """The remembered traces of a forward rule, and of the rules that JAX or we have made it from."""
    if isinstance(rule, linear_util.WrappedFun):
        yield from _memories(rule.f)
    elif isinstance(rule, functools.partial):
        for part in (rule.func, *rule.args):
            yield from _memories(part)
    elif inspect.ismethod(rule) and isinstance(rule.__self__, linear_util.WrappedFun):
        yield from _memories(rule.__self__)
    elif inspect.isfunction(rule) and rule.__globals__.get("__name__", "").startswith("jax."):
        closure = dict(zip(rule.__code__.co_freevars, rule.__closure__ or (), strict=True))
        if "cells" in closure:
            yield closure["cells"].cell_contents
        for name in closure.keys() & {"fn", "fwd", "fwd_jaxpr_thunk"}:
            yield from _memories(closure[name].cell_contents)


def sealed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, kept from partial evaluation until it is itself differentiated.

    Linearising past a scan inlines the `custom_jvp`s in it on JAX 0.10, so a higher derivative would ignore
    their rules. Goes when 0.12 is the oldest version.
    """
    leaves, tree = jax.tree.flatten(args)
    literals = {number: x for number, x in enumerate(leaves) if not isinstance(x, jax.Array)}

    def plain(arrays: dict[int, Any]) -> Any:
        return function(*jax.tree.unflatten(tree, [x for _, x in sorted((literals | arrays).items())]))

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        dots = {number: dot for number, dot in tangents[0].items() if type(dot) is not SymbolicZero}
        moving = {number: primals[0][number] for number in dots}
        return call(*primals), jax.jvp(lambda moving: plain(primals[0] | moving), (moving,), (dots,))[1]

    call = jax.custom_jvp(plain)
    call.defjvp(rule, symbolic_zeros=True)
    return call({number: x for number, x in enumerate(leaves) if number not in literals})
