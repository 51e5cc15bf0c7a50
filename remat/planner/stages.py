"""Unconfirmed candidates for a function whose forward and backward passes are separate programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from remat.graph.cpu import Workarounds
from remat.planner.emit import explain
from remat.planner.emit.evaluation import evaluator
from remat.planner.options.chains import Menus
from remat.planner.solver.chain import Chain, Solution
from remat.planner.solver.steps import Layout
from remat.planner.solver.sweeps import solutions
from remat.planner.trace.identity import Identity
from remat.planner.trace.program import Argnums, Program
from remat.planner.verify.measuring import Meter

_RUNGS = 24


@dataclass(frozen=True)
class StagePlan:
    """One candidate. The caller confirms it by compiling its own programs."""

    estimated_kept_bytes: int
    estimated_working_bytes: int
    cost: int
    extra_flops: int
    layout: Layout | None
    identity: Identity
    meter: Meter

    def apply(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        if (layout := self.layout) is None:
            return fun

        @functools.wraps(fun, updated=())
        def planned(*args: Any, **kwargs: Any) -> Any:
            program = Program(fun, args, kwargs)
            self.identity.check(program, jax.__version__)
            block = program.block(self.meter.varied, self.meter.splits, is_loss=False, tile=layout.tile)
            evaluate = evaluator(program, block, layout, self.meter)
            return program.call.finish(evaluate(*program.operands))

        return planned


def stage_plans(
    fun: Callable[..., Any],
    *args: Any,
    argnums: Argnums = 0,
    kwargs: Mapping[str, Any] | None = None,
    copies: int = 1,
) -> list[StagePlan]:
    """Candidates from `fun` unchanged down to the floor, when `copies` sets of residuals are held."""
    program = Program(fun, args, kwargs)
    meter = Meter.of(program, argnums)
    hardware = meter.target.hardware
    block = program.block(meter.varied, meter.splits, is_loss=False, tile=True)
    found = solutions(Chain(Menus(hardware).chain(block).links, trips=copies), _RUNGS)
    identity, fence = Identity.of(program), Workarounds.fences_to_try(is_cpu=meter.target.is_cpu)[0]

    def rung(solution: Solution, layout: Layout | None) -> StagePlan:
        working = solution.working_bytes if copies > 1 else solution.peak_bytes - solution.kept_bytes
        rows = explain.decisions(block, layout.steps, hardware) if layout else ()
        flops = sum(row.flops for row in rows)
        return StagePlan(
            solution.kept_bytes // copies, working, solution.cost, flops, layout, identity, meter
        )

    return [rung(found[0], None), *(rung(s, Layout(s.steps, fence, tile=True)) for s in found[1:])]
