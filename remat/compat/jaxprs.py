"""How jaxprs and their equations are laid out."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn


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


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries.

    0.12 replaces `num_consts` and `num_carry` with `ft_in`. Goes when 0.12 is the oldest version.
    """
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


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
