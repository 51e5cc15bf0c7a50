"""Every difference between the supported JAX versions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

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
