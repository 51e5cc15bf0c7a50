"""Editing the equations of a jaxpr at any depth, and those that its custom derivative rules will trace to.

An edit maps one equation to another with the same operands and results, so nothing is traced again. A rule
is traced only when JAX differentiates, so it is edited then.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn

from remat.compat.jaxprs import with_eqns, with_params
from remat.compat.rules import RULE_PARAMS, wrapped_rule

# None drops an equation that has no results.
Edit: TypeAlias = Callable[[JaxprEqn], JaxprEqn | None]

# JAX's caches know a body by its identity, so each gets one edited form. None stands for the body itself.
_edited: weakref.WeakKeyDictionary[Jaxpr, dict[Edit, Jaxpr | None]] = weakref.WeakKeyDictionary()


def edited(jaxpr: Jaxpr, edit: Edit) -> Jaxpr:
    """`jaxpr` with `edit` applied to every equation, innermost first. The same object if none changes."""
    if edit not in (known := _edited.setdefault(jaxpr, {})):
        old = list(jaxpr.eqns)
        new = [changed for eqn in old if (changed := edit(with_edited_bodies(eqn, edit))) is not None]
        if len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True)):
            known[edit] = None
        else:
            known[edit] = with_eqns(jaxpr, new, set(jaxpr.effects) - (_effects(old) - _effects(new)))
    return known[edit] or jaxpr


def with_edited_bodies(eqn: JaxprEqn, edit: Edit) -> JaxprEqn:
    lost: set[Any] = set()

    def of(param: Any) -> Any:
        if hasattr(param, "eqns"):
            new = edited(param, edit)
            lost.update(set(param.effects) - set(new.effects))
            return new
        if not isinstance(param, tuple) or all(of(part) is part for part in param):
            return param
        return getattr(param, "_make", tuple)(map(of, param))

    changed = {key: new for key, param in eqn.params.items() if (new := of(param)) is not param}
    return eqn.replace(params=eqn.params | changed, effects=set(eqn.effects) - lost) if changed else eqn


def with_edited_rules(
    eqn: JaxprEqn,
    edit: Edit,
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
) -> JaxprEqn:
    """`eqn`, whose custom rules run in `context`. All but a backward rule give a jaxpr, which is edited."""

    def traced(rule: Callable[..., Any], *flags: bool) -> Any:
        with context():
            jaxpr, *rest = rule(*flags)
        return edited(jaxpr, edit), *rest

    def backward(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return rule(*args, **kwargs)

    rules = {
        key: wrapped_rule(eqn.params[key], backward if key == "bwd" else traced)
        for key in RULE_PARAMS.get(eqn.primitive.name, ())
    }
    return with_params(eqn, **rules) if rules else eqn


def _effects(eqns: list[JaxprEqn]) -> set[Any]:
    return {effect for eqn in eqns for effect in eqn.effects}
