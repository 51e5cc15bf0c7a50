"""Checkpoints that do not do what their author meant."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, primitives

from remat._units import show_bytes
from remat.compat.jaxprs import inner_eqns, inner_jaxprs, op_name, op_params
from remat.compat.versions import FENCE_NEEDED
from remat.graph.costs import eqn_cost, jaxpr_cost
from remat.graph.cpu import unfenced
from remat.graph.sources import source_of
from remat.planner.emit.evaluation import POLICIES
from remat.planner.verify.measuring import Meter
from remat.targets.measuring import Measurement

_WHOLE = 0.95  # of the forward FLOPs
_NO_SAVING = 0.95  # of the peak without checkpoints

Nested = tuple[JaxprEqn, ...]


def advice(meter: Meter, peak: Measurement, saved_bytes: int) -> list[str]:
    regions = list(_regions(meter.program.jaxpr, ()))
    if not regions:
        return []
    if any(op_params(region[-1])["policy"] in POLICIES for region in regions):
        return []  # a plan nests on purpose, and its saving was measured
    overrides = dict.fromkeys(filter(None, map(_override, regions)))
    return [*_no_saving(meter, regions, peak, saved_bytes), *overrides]


def _regions(jaxpr: Any, outer: Nested) -> Iterator[Nested]:
    """Each checkpoint, after the equations that enclose it."""
    for eqn in jaxpr.eqns:
        if op_name(eqn) == "checkpoint":
            yield *outer, eqn
        fenced = unfenced(eqn)
        for body in inner_jaxprs(eqn) if fenced is None else [fenced]:
            yield from _regions(body, (*outer, eqn))


def _no_saving(meter: Meter, regions: list[Nested], peak: Measurement, saved_bytes: int) -> Iterator[str]:
    program, first, peak_bytes = meter.program, regions[0], peak.temp_bytes
    covers_all = eqn_cost(first[-1]).flops >= _WHOLE * jaxpr_cost(program.jaxpr).flops
    if covers_all and not _saved_ops(first[-1]):
        yield (
            f"The checkpoint {_place(first)} saves nothing: it is one region round the whole loss, so "
            "the backward pass rebuilds all of it at once. Checkpoint each block instead, or use "
            "remat.auto."
        )
    elif (
        not peak.refusal and (plain := _peak_without_checkpoints(meter)) and peak_bytes >= _NO_SAVING * plain
    ):
        undone = FENCE_NEEDED and meter.target.is_cpu and all(unfenced(e) is None for e in first)
        cause = (
            f"On CPU, jax {jax.__version__} undoes an unrolled jax.checkpoint. Use remat.checkpoint."
            if undone and len(first) == 1 and saved_bytes < peak_bytes / 2
            else "The peak lies elsewhere, or the policy keeps everything; remat.auto can place the regions."
        )
        yield f"Checkpointing saves nothing here: without it, the peak is {show_bytes(plain)}. {cause}"


def _peak_without_checkpoints(meter: Meter) -> int | None:
    measurement = meter.measure(meter.program.unannotated)
    return None if measurement.refusal else measurement.temp_bytes


def _override(region: Nested) -> str | None:
    inner = region[-1]
    outer = next((i for i, eqn in enumerate(region[:-1]) if op_name(eqn) == "checkpoint"), None)
    if outer is None:
        return None
    if all(_keeps(region[outer], eqn) for eqn in _saved_ops(inner)):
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
    if policy is None or next(inner_jaxprs(eqn), None) is not None:
        return False
    primitive = primitives.name_p if op_name(eqn) == "name" else eqn.primitive
    answer = policy(primitive, *(var.aval for var in eqn.invars), **op_params(eqn))
    return bool(answer) and answer is not jax.ad_checkpoint.Recompute
