"""How jaxprs and their equations are laid out, and what their primitives are called."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias, cast

from jax.extend.core import Effect, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from remat._types import Array, Aval, Params

Atom: TypeAlias = Var | Literal

# What the ops that share one primitive under `JAX_REMAT3=1` and its siblings are otherwise called.
_HIGH_NAMES = {
    "RematTraced": "checkpoint",
    "CheckpointName": "name",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomJVPTraced": "custom_jvp_call",
}

# Parameters that JAX's versions spell differently, or that are mere labels.
UNSTABLE_PARAMS = frozenset({"name", "num_carry", "num_consts", "num_streams", "linear", "_split_transpose"})


def op_name(eqn: JaxprEqn) -> str:
    """The primitive's name, spelt the same in every mode."""
    if (high := eqn.params.get("_prim")) is not None:
        return _HIGH_NAMES.get(type(high).__name__, type(high).__name__)
    return "checkpoint" if eqn.primitive.name in ("remat2", "remat") else eqn.primitive.name


def op_params(eqn: JaxprEqn) -> Params:
    """The parameters that go with `op_name(eqn)`."""
    high = eqn.params.get("_prim")
    return eqn.params if high is None else dict(high.params)


def aval_of(atom: Atom) -> Aval:
    return cast(Aval, atom.aval)


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Var], list[Array]]:
    """`(jaxpr, constvars, consts)` of a closed or an open jaxpr.

    0.12 merges `ClosedJaxpr` into `Jaxpr`, and we write `Jaxpr` for both. Goes with 0.11.
    """
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, list(inner.constvars), list(getattr(jaxpr, "consts", ()))


def with_eqns(
    jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], effects: Collection[Effect], **ends: list[Var]
) -> Jaxpr:
    """A closed or an open jaxpr with other equations, and perhaps other `invars` and `outvars`."""
    inner = open_jaxpr(jaxpr)[0]
    new: Jaxpr = inner.replace(eqns=list(eqns), effects=frozenset(effects), **ends)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def with_params(eqn: JaxprEqn, /, **changed: object) -> JaxprEqn:
    new: JaxprEqn = eqn.replace(params=eqn.params | changed)
    return new


def bind(eqn: JaxprEqn, /, *operands: ArrayLike, **changed_params: object) -> list[Array]:
    """Apply an equation's primitive to new operands."""
    primitive = eqn.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params | changed_params))
    return list(results) if primitive.multiple_results else [results]


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """Every jaxpr among an equation's parameters."""
    for key, param in op_params(eqn).items():
        if key == "traced":
            yield param.jaxpr
        else:
            yield from (p for p in (param if isinstance(param, tuple) else (param,)) if hasattr(p, "eqns"))


def all_eqns(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation of a jaxpr, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        yield from inner_eqns(eqn)


def inner_eqns(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Every equation within an equation's bodies, at any depth."""
    for body in inner_jaxprs(eqn):
        yield from all_eqns(body)
