"""Warnings about a policy that does not do what it says."""

from __future__ import annotations

import difflib
import functools
import sys
import warnings
from collections.abc import Collection

import jax
from jax.extend.core import Primitive, primitives

from remat._errors import RematWarning
from remat.graph.ir import Graph, flatten
from remat.regions.deciding import Decisions
from remat.regions.emitting import labels_in
from remat.regions.policy import Policy


def warn_of_typos(policy: Policy, decisions: Decisions, region: str) -> None:
    """Warn of each label, and each primitive's name, that matches nothing."""
    if labels := {label for part in policy.parts() for label in part.labels()}:
        present = labels_in(decisions.graph.ops)
        if not labels <= present:
            present |= _labels_in_rules(decisions.graph)
        present = {label for label in present if not label.startswith("remat.")}
        for label in sorted(labels - present):
            hint = _nearest(label, present) or "The region has no labels; add one with remat.name."
            warn(f"The label {label!r} matches nothing in the region {region}. {hint}")
    if names := {name for part in policy.parts() for name in part.op_names()}:
        used = {site.step.primitive.name for body in decisions.walk() for site in body.sites.values()}
        for name in sorted(names - used - _jax_primitives()):
            hint = _nearest(name, used | _jax_primitives())
            warn(f"No primitive in JAX or in the region {region} is called {name!r}. {hint}")


def warn(message: str) -> None:
    """Warn at the nearest caller outside remat."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("remat."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RematWarning, stacklevel=level)


def _nearest(word: str, known: Collection[str]) -> str:
    matches = difflib.get_close_matches(word, sorted(known), n=1, cutoff=0)
    return f"The nearest is {matches[0]!r}." if matches else ""


def _labels_in_rules(graph: Graph) -> set[str]:
    """Labels that only differentiation brings out, such as those in a `custom_vjp`'s forward rule."""
    try:
        jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(graph, *args))(*(graph.avals[v] for v in graph.inputs))
    except Exception:  # A region need not be differentiable. If it must be, JAX will say so.
        return set()
    return labels_in(flatten(jaxpr).ops)


@functools.cache
def _jax_primitives() -> frozenset[str]:
    exported = (*vars(primitives).values(), *vars(jax.lax).values())
    return frozenset(primitive.name for primitive in exported if isinstance(primitive, Primitive))
