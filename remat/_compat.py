"""Every difference between the supported JAX versions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, Var, primitives

# Closed or open. They are two classes before 0.12.
Jaxpr: TypeAlias = Any

# The parameters that hold an op's derivative rules, which JAX calls when it differentiates the op.
RULE_PARAMS = {"custom_jvp_call": ("jvp_jaxpr_fun",), "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd")}

# Before 0.12, linearising a scan inlines the `custom_jvp`s in it. Goes when that is the oldest version.
LOOPS_DROP_JVP_RULES = jax.__version_info__ < (0, 12)

# Before 0.11.2, XLA's CPU backend undoes an unrolled checkpoint. Goes when that is the oldest version.
FENCE_NEEDED = jax.__version_info__ < (0, 11, 2)

# On 0.12, XLA's CPU backend can die with SIGFPE on an array whose size is a multiple of this. 0.10 does not.
# Goes when no supported version does.
FATAL_ELEMENTS_ON_CPU = 2**36 if jax.__version_info__ >= (0, 11) else None


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any], list[Any]]:
    """`(jaxpr, constvars, consts)` of a closed or an open jaxpr.

    0.12 merges `ClosedJaxpr` into `Jaxpr`. Goes when 0.12 is the oldest version.
    """
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, list(inner.constvars), list(getattr(jaxpr, "consts", ()))


def with_eqns(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], effects: Collection[Any], **more: Any) -> Jaxpr:
    """A closed or an open jaxpr with other equations."""
    inner = open_jaxpr(jaxpr)[0]
    new = inner.replace(eqns=list(eqns), effects=frozenset(effects), **more)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def with_params(eqn: JaxprEqn, /, **changed: Any) -> JaxprEqn:
    new: JaxprEqn = eqn.replace(params=eqn.params | changed)
    return new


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


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries.

    0.12 replaces `num_consts` and `num_carry` with `ft_in`. Goes when 0.12 is the oldest version.
    """
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def names_in_rules_are_saved() -> bool:
    """False under `JAX_REMAT3=1`, which applies a policy before it differentiates.

    Goes when that is the only implementation of `jax.checkpoint`.
    """
    return not jax.config.values.get("jax_remat3", False)


def asks_custom_policies() -> bool:
    """False on 0.10 under `JAX_REMAT3=1`, which understands only `save_only_these_names`, outside fences.

    Goes when 0.11 is the oldest version.
    """
    return names_in_rules_are_saved() or jax.__version_info__ >= (0, 11)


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


def lowering_target(context: Any) -> tuple[set[str], int | None]:
    """A lowering rule's platforms, as `Device.platform` spells them, and its number of devices."""
    platforms = context.platforms or context.module_context.platforms
    device_count = getattr(context.module_context.axis_context, "num_devices", None)
    return {"gpu" if name in ("cuda", "rocm") else name for name in platforms}, device_count


def op_name(eqn: JaxprEqn) -> str:
    """The primitive's name, spelt the same in every mode.

    Under `JAX_REMAT3=1`, checkpoints, names and custom rules all share one primitive.
    """
    if (high := eqn.params.get("_prim")) is not None:
        return _HIGH_NAMES.get(type(high).__name__, type(high).__name__)
    return "checkpoint" if eqn.primitive.name in ("remat2", "remat") else eqn.primitive.name


def op_params(eqn: JaxprEqn) -> dict[str, Any]:
    """The parameters that go with `op_name(eqn)`."""
    high = eqn.params.get("_prim")
    return eqn.params if high is None else dict(high.params)


_HIGH_NAMES = {
    "RematTraced": "checkpoint",
    "CheckpointName": "name",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomJVPTraced": "custom_jvp_call",
}
