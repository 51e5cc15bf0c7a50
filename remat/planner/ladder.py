"""Unconfirmed candidates for a function whose forward and backward passes are separate programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from remat.planner import explain
from remat.planner.emit import evaluator, worth_respelling
from remat.planner.identity import Identity
from remat.planner.measure import Meter
from remat.planner.menus import Menus
from remat.planner.program import Argnums, Program
from remat.planner.setting import Setting
from remat.planner.solver.chain import Chain
from remat.planner.solver.steps import Layout
from remat.planner.solver.sweeps import solutions
from remat.regions.fence import FENCE_NEEDED

_RUNGS = 24


@dataclass(frozen=True)
class Rung:
    """One candidate. The caller confirms it by compiling its own programs."""

    estimated_kept_bytes: int
    estimated_working_bytes: int
    cost: int
    extra_flops: int
    layout: Layout | None
    identity: Identity
    setting: Setting
    respelled: tuple[str, ...]

    def apply(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        if (layout := self.layout) is None:
            return fun

        @functools.wraps(fun, updated=())
        def planned(*args: Any, **kwargs: Any) -> Any:
            program = Program(fun, args, kwargs)
            self.identity.check(program, self.setting.jax_version)
            block = program.block(self.setting.varied, self.setting.splits, is_loss=False, tile=layout.tile)
            return program.call.finish(evaluator(program, block, layout, self.respelled)(*program.operands))

        return planned


def ladder(
    fun: Callable[..., Any],
    *args: Any,
    argnums: Argnums = 0,
    kwargs: Mapping[str, Any] | None = None,
    copies: int = 1,
) -> list[Rung]:
    """Candidates from `fun` unchanged down to the floor, when `copies` sets of residuals are held."""
    program = Program(fun, args, kwargs)
    meter = Meter.of(program, argnums)
    hardware = meter.target.hardware
    block = program.block(meter.varied, meter.splits, is_loss=False, tile=True)
    found = solutions(Chain(Menus(hardware).chain(block).links, trips=copies), _RUNGS)
    same = Identity.of(program), Setting.of(meter), worth_respelling(meter)

    def sizes(index: int) -> tuple[int, int]:
        solution = found[index]
        working = solution.working_bytes if copies > 1 else solution.peak_bytes - solution.kept_bytes
        return solution.kept_bytes // copies, working

    fence = FENCE_NEEDED and meter.target.is_cpu
    rungs = [Rung(*sizes(0), 0, 0, None, *same)]
    for index, solution in enumerate(found[1:], start=1):
        flops = sum(row.flops for row in explain.decisions(block, solution.steps, hardware))
        layout = Layout(solution.steps, fence, tile=True)
        rungs.append(Rung(*sizes(index), solution.cost, flops, layout, *same))
    return rungs
