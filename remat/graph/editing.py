"""Editing the equations of a jaxpr at any depth, and those that its custom derivative rules will trace to.

An edit maps one equation to another with the same operands and results, so nothing is traced again. A rule
is traced only when JAX differentiates, so it is edited then.

>>> import jax
>>> def to_cosine(eqn):
...     return eqn.replace(primitive=jax.lax.cos_p) if eqn.primitive is jax.lax.sin_p else eqn
>>> jaxpr = edited(jax.make_jaxpr(jax.jit(jax.lax.sin))(0.0), to_cosine)
>>> float(*jax.extend.core.jaxpr_as_fun(jaxpr)(0.0))
1.0
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import TypeAlias

from jax.extend.core import Effect, Jaxpr, JaxprEqn

from remat.compat.jaxprs import with_eqns
from remat.compat.rules import Context, with_changed_bodies, with_changed_rules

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
    return with_changed_bodies(eqn, functools.partial(edited, edit=edit))


def with_edited_rules(eqn: JaxprEqn, edit: Edit, context: Context = contextlib.nullcontext) -> JaxprEqn:
    """`eqn`, whose custom rules run in `context`. All but a backward rule are edited too."""
    return with_changed_rules(eqn, functools.partial(edited, edit=edit), context)


def _effects(eqns: list[JaxprEqn]) -> set[Effect]:
    return {effect for eqn in eqns for effect in eqn.effects}
