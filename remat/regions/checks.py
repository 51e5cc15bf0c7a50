"""Warnings about a policy that does not do what it says."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Collection
from dataclasses import replace

import jax
from jax.extend.core import Primitive, primitives

from remat._types import Aval
from remat.compat.hijax import is_high
from remat.compat.jaxprs import all_eqns, aval_of, op_name, op_params
from remat.compat.versions import names_in_rules_are_saved
from remat.graph.ir import Graph
from remat.graph.primitives import Kind
from remat.graph.sources import warn
from remat.regions.deciding import Decisions
from remat.regions.emitting import labels_in
from remat.regions.policy import Fate, Policy, Site


def warn_of_typos(policy: Policy, decisions: Decisions, region: str) -> None:
    """Warn of each label, and each primitive's name, that matches nothing."""
    if labels := {label for part in policy.parts() for label in part.labels()}:
        present = labels_in(decisions.graph.ops)
        if not labels <= present:
            present.update(_names_in_rules(decisions.graph))
        present = {label for label in present if not label.startswith("remat.")}
        for label in sorted(labels - present):
            hint = _nearest(label, present) or "The region has no labels; add one with remat.name."
            warn(f"The label {label!r} matches nothing in the region {region}. {hint}")
    if names := {name for part in policy.parts() for name in part.op_names()}:
        used = {site.op.primitive.name for body in decisions.walk() for site in body.sites.values()}
        for name in sorted(names - used - _jax_primitives()):
            hint = _nearest(name, used | _jax_primitives())
            warn(f"No primitive in JAX or in the region {region} is called {name!r}. {hint}")


def warn_of_unreachable_labels(policy: Policy, decisions: Decisions, region: str) -> None:
    """Warn of labels inside custom derivative rules, if this mode of JAX cannot save them."""
    if names_in_rules_are_saved():
        return
    by_label = any(part.labels() for part in policy.parts())
    hidden: dict[str, Aval] = {}
    for body in decisions.walk():
        for op in (op for op in body.graph.ops if op.is_a(Kind.CUSTOM_RULE)):
            # Names are found in the forward rule of the new `custom_vjp`.
            if by_label if op.name == "custom_jvp_call" else not is_high(op.eqn):
                alone = replace(body.graph, inputs=op.inputs, outputs=op.outputs, ops=(op,))
                hidden |= _names_in_rules(alone)
    reached = {label for body in decisions.walk() for site in body.sites.values() for label in site.labels}
    for label, aval in sorted(hidden.items()):
        if label not in reached and policy.verdict(Site.of_name(label, aval)).fate >= Fate.SAVE:
            warn(
                f"With JAX_REMAT3=1, JAX cannot keep {label!r} in the region {region}, because it is inside "
                "a custom derivative rule. It is recomputed. Name the function's result instead."
            )


def _nearest(word: str, known: Collection[str]) -> str:
    matches = difflib.get_close_matches(word, sorted(known), n=1, cutoff=0)
    return f"The nearest is {matches[0]!r}." if matches else ""


def _names_in_rules(graph: Graph) -> dict[str, Aval]:
    """Each label and its type, with those that only differentiation brings out of custom rules."""
    try:
        jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(graph, *args))(*(graph.avals[v] for v in graph.inputs))
    except Exception:  # A region need not be differentiable. If it must be, JAX will say so.
        return {}
    return {op_params(e)["name"]: aval_of(e.outvars[0]) for e in all_eqns(jaxpr) if op_name(e) == "name"}


@functools.cache
def _jax_primitives() -> frozenset[str]:
    exported = (*vars(primitives).values(), *vars(jax.lax).values())
    return frozenset(primitive.name for primitive in exported if isinstance(primitive, Primitive))
