"""How JAX holds custom derivative rules, and where it forgets them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import linear_util
from jax.extend.core import Effect, Jaxpr, JaxprEqn, Var, jaxpr_as_fun, primitives

from remat._types import Array, Function, PyTree
from remat.compat.hijax import is_high, replayed_whole, with_op_params, with_traced_jaxpr
from remat.compat.jaxprs import op_name, op_params, open_jaxpr, with_eqns, with_params
from remat.compat.versions import rules_skip_unread_results

BodyChange: TypeAlias = Callable[[Jaxpr], Jaxpr]
Context: TypeAlias = Callable[[], AbstractContextManager[object]]

# The parameters that hold an op's rules, which JAX calls when it differentiates the op. The first of each
# kind gives a jaxpr. The others are those of `hijax.py`, and give arrays; only 0.11 has "jvp_fun".
_FORWARD_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun", "jvp_rule", "jvp_fun"),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "fwd"),
}
_BACKWARD_RULES = ("bwd", "bwd_accums")


def with_changed_bodies(eqn: JaxprEqn, change: BodyChange) -> JaxprEqn:
    """`eqn`, with `change` applied to each jaxpr among its parameters. The same object if none changes."""
    lost: set[Effect] = set()

    def of(param: PyTree) -> PyTree:
        if isinstance(param, jax.stages.Traced):
            return param if (body := of(param.jaxpr)) is param.jaxpr else with_traced_jaxpr(param, body)
        if hasattr(param, "eqns"):
            lost.update({*param.effects} - {*(body := change(param)).effects})
            return body
        # Among other things a jaxpr is no body, but data that its library may know by identity.
        is_bodies = isinstance(param, tuple) and all(part is None or hasattr(part, "eqns") for part in param)
        if not is_bodies or all(of(part) is part for part in param):
            return param
        return getattr(param, "_make", tuple)(map(of, param))

    changed = {key: new for key, param in op_params(eqn).items() if (new := of(param)) is not param}
    return with_op_params(eqn, changed, lost) if changed else eqn


def rule_source(eqn: JaxprEqn) -> str:
    """The name, file and line of a `custom_jvp_call`'s rule, or "" where JAX does not say."""
    rule = op_params(eqn).get("jvp_jaxpr_fun")
    return str(rule.debug_info.func_src_info) if isinstance(rule, linear_util.WrappedFun) else ""


def with_changed_rules(eqn: JaxprEqn, change: BodyChange, context: Context) -> JaxprEqn:
    """`eqn`, whose custom rules run in `context`. What all but a backward rule trace to is changed."""
    if (forward := _FORWARD_RULES.get(op_name(eqn))) is None:
        return eqn

    def in_context(rule: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        with context():
            return rule(*args, **kwargs)

    def changed(rule: Function, /, *args: PyTree) -> PyTree:
        if is_high(eqn):
            return _through_jaxpr(functools.partial(in_context, rule, *args), change)
        jaxpr, *rest = in_context(rule, *args)
        return change(jaxpr), *rest

    params = op_params(eqn)
    arounds = dict.fromkeys(forward, changed) | dict.fromkeys(_BACKWARD_RULES, in_context)
    return with_op_params(
        eqn, {k: _wrapped(params[k], around) for k, around in arounds.items() if params.get(k)}
    )


def _through_jaxpr(function: Callable[[], PyTree], change: BodyChange) -> PyTree:
    """`function()`, by way of its changed jaxpr. Leaves that are not arrays, such as zeros, go round."""
    results = []

    def arrays() -> list[Array]:
        results.append(jax.tree.flatten(function()))
        return [x for x in results[0][0] if isinstance(x, jax.Array)]

    new = iter(jaxpr_as_fun(change(jax.make_jaxpr(arrays)()))())
    leaves, tree = results.pop()
    return jax.tree.unflatten(tree, [next(new) if isinstance(x, jax.Array) else x for x in leaves])


def _wrapped(rule: Function | linear_util.WrappedFun, around: Function) -> Function | linear_util.WrappedFun:
    """A rule, as `around(rule, *args)`."""
    if not isinstance(rule, linear_util.WrappedFun):
        return functools.wraps(rule)(lambda *args, **kwargs: around(rule, *args, **kwargs))
    return linear_util.wrap_init(functools.partial(around, rule.call_wrapped), debug_info=rule.debug_info)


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


def with_fresh_forward_rule(eqn: JaxprEqn) -> JaxprEqn:
    """`eqn`, safe to differentiate again if it is a `custom_vjp` that asks which inputs are perturbed.

    JAX remembers the forward rule's jaxpr for each set of perturbed inputs, but the residuals' structure only
    for the set that it traced last. A scan tries several sets, and a planner differentiates one equation many
    times, so the two would not match. We make JAX forget, and it traces the rule again. Goes when JAX
    remembers both. The new kind of op remembers nothing, but has a fault of its own under a checkpoint.
    """
    if op_name(eqn) != "custom_vjp_call" or not op_params(eqn)["symbolic_zeros"]:
        return eqn
    if is_high(eqn):
        return replayed_whole(eqn)
    rule = eqn.params["fwd_jaxpr_thunk"]

    def forget() -> None:
        for memory in _memories(rule):
            memory.clear()

    def afresh(call: Function, *perturbed: bool) -> PyTree:
        forget()
        traced = call(*perturbed)
        forget()  # for those who call the original
        return traced

    return with_params(eqn, fwd_jaxpr_thunk=_wrapped(rule, afresh))


def _memories(rule: object) -> Iterator[dict[tuple[bool, ...], Jaxpr]]:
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


def sealed(function: Function, *args: PyTree) -> PyTree:
    """`function(*args)`, kept from partial evaluation until it is itself differentiated.

    Linearising past a scan inlines the `custom_jvp`s in it on JAX 0.10, so a higher derivative would ignore
    their rules. Goes when 0.12 is the oldest version.
    """
    if not rules_skip_unread_results():
        return function(*args)
    leaves, tree = jax.tree.flatten(args)
    literals = {number: x for number, x in enumerate(leaves) if not isinstance(x, jax.Array)}

    def plain(arrays: dict[int, Array]) -> PyTree:
        return function(*jax.tree.unflatten(tree, [x for _, x in sorted((literals | arrays).items())]))

    def rule(primals: tuple[dict[int, Array]], tangents: tuple[dict[int, Array]]) -> tuple[PyTree, PyTree]:
        dots = {number: dot for number, dot in tangents[0].items() if not isinstance(dot, SymbolicZero)}
        moving = {number: primals[0][number] for number in dots}
        return call(*primals), jax.jvp(lambda moving: plain(primals[0] | moving), (moving,), (dots,))[1]

    call = jax.custom_jvp(plain)
    call.defjvp(rule, symbolic_zeros=True)
    return call({number: x for number, x in enumerate(leaves) if number not in literals})
