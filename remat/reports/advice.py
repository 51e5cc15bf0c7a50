"""Checkpoints that do not do what their author meant.

checkpoint(loss)                              saves nothing: all of it is rebuilt at once
checkpoint(checkpoint(f, policy=save_dots))   drops the dots, since the outer policy decides
"""

from __future__ import annotations

from collections.abc import Iterator

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from remat._units import show_bytes
from remat.compat.jaxprs import inner_eqns, inner_jaxprs, op_name, op_params
from remat.compat.residuals import policy_saves
from remat.compat.versions import FENCE_NEEDED
from remat.graph.costs import eqn_cost, jaxpr_cost
from remat.graph.cpu import unfenced
from remat.graph.sources import source_of
from remat.planner.emit.evaluation import POLICIES
from remat.planner.verify.measuring import GradientStep
from remat.targets.measuring import Measurement

_WHOLE = 0.95  # of the forward FLOPs
_NO_SAVING = 0.95  # of the peak without checkpoints

Nested = tuple[JaxprEqn, ...]


def advice(step: GradientStep, peak: Measurement, saved_bytes: int) -> list[str]:
    regions = list(_regions(step.program.jaxpr, ()))
    # A plan nests on purpose, and its saving was measured.
    if not regions or any(op_params(region[-1])["policy"] in POLICIES for region in regions):
        return []
    overrides = dict.fromkeys(filter(None, map(_override, regions)))
    return [*_no_saving(step, regions, peak, saved_bytes), *overrides]


def _regions(jaxpr: Jaxpr, outer: Nested) -> Iterator[Nested]:
    """Each checkpoint, after the equations that enclose it."""
    for eqn in jaxpr.eqns:
        if op_name(eqn) == "checkpoint":
            yield *outer, eqn
        fenced = unfenced(eqn)
        for body in inner_jaxprs(eqn) if fenced is None else [fenced]:
            yield from _regions(body, (*outer, eqn))


def _no_saving(
    step: GradientStep, regions: list[Nested], peak: Measurement, saved_bytes: int
) -> Iterator[str]:
    program, first, peak_bytes = step.program, regions[0], peak.temp_bytes
    covers_all = eqn_cost(first[-1]).flops >= _WHOLE * jaxpr_cost(program.jaxpr).flops
    if covers_all and not _saved_ops(first[-1]):
        yield (
            f"The checkpoint {_place(first)} saves nothing: it is one region round the whole loss, so "
            "the backward pass rebuilds all of it at once. Checkpoint each block instead, or use "
            "remat.auto."
        )
    elif not peak.refusal and (plain := step.measure(program.unannotated)).fits(peak_bytes / _NO_SAVING):
        undone = FENCE_NEEDED and step.target.is_cpu and all(unfenced(e) is None for e in first)
        cause = (
            f"On CPU, jax {jax.__version__} undoes an unrolled jax.checkpoint. Use remat.checkpoint."
            if undone and len(first) == 1 and saved_bytes < peak_bytes / 2
            else "The peak lies elsewhere, or the policy keeps everything; remat.auto can place the regions."
        )
        if without := plain.temp_bytes:
            yield f"Checkpointing saves nothing here: without it, the peak is {show_bytes(without)}. {cause}"


def _override(region: Nested) -> str | None:
    inner = region[-1]
    outer = next((i for i, eqn in enumerate(region[:-1]) if op_name(eqn) == "checkpoint"), None)
    if outer is None or all(_keeps(region[outer], eqn) for eqn in _saved_ops(inner)):
        return None
    return (
        f"The outer region {_place(region[: outer + 1])} overrides the inner policy at "
        f"{source_of(region)}: what the inner one saves is dropped in the forward pass and recomputed. Give "
        "the outer region the same policy, or remove it."
    )


def _place(region: Nested) -> str:
    """A region that is the whole function was not called from any line, so its first one stands in."""
    if (source := source_of(region)).line:
        return f"at {source}"
    inside = (source_of((*region, eqn)) for eqn in inner_eqns(region[-1]))
    return f"that starts at {next((found for found in inside if found.line), source)}"


def _saved_ops(region: JaxprEqn) -> list[JaxprEqn]:
    return [eqn for eqn in inner_eqns(region) if _keeps(region, eqn)]


def _keeps(region: JaxprEqn, eqn: JaxprEqn) -> bool:
    policy = op_params(region)["policy"]
    return policy is not None and next(inner_jaxprs(eqn), None) is None and policy_saves(policy, eqn)
