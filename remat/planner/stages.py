"""Unconfirmed plans for a pipeline's stage, whose forward and backward passes are separate programs.

A stage holds the residuals of several microbatches at once, as a loop's body does those of its trips. So its
chain is solved as one of that many trips.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jax

from remat._types import Function, PyTree
from remat.planner.cost.block import Block
from remat.planner.emit import explain
from remat.planner.emit.evaluation import evaluator
from remat.planner.options.chains import ChainBuilder
from remat.planner.options.tiled import TiledBlock, tiled
from remat.planner.solver.chain import Chain, Solution
from remat.planner.solver.steps import Layout
from remat.planner.solver.sweeps import solutions
from remat.planner.trace.identity import Identity
from remat.planner.trace.program import Argnums, Program
from remat.planner.verify.measuring import GradientStep

_MOST_PLANS = 24


@dataclass(frozen=True)
class StagePlan:
    """One candidate. The caller confirms it by compiling its own programs."""

    estimated_kept_bytes: int
    estimated_working_bytes: int
    cost: int
    extra_flops: int
    layout: Layout | None
    identity: Identity
    step: GradientStep

    def apply(self, fun: Function) -> Function:
        if (layout := self.layout) is None:
            return fun

        @functools.wraps(fun, updated=())
        def planned(*args: PyTree, **kwargs: PyTree) -> PyTree:
            program = Program(fun, args, kwargs)
            self.identity.check(program, jax.__version__)
            block, cpu = _block(program, self.step), self.step.workarounds(layout)
            return program.call.finish(evaluator(program, block, layout.steps, cpu)(*program.operands))

        return planned


def stage_plans(fun: Function, *args: PyTree, argnums: Argnums = 0, copies: int = 1) -> list[StagePlan]:
    """Candidates from `fun` unchanged down to the floor, when `copies` sets of residuals are held."""
    program = Program(fun, args, None)
    step = GradientStep.of(program, argnums)
    hardware, identity, block = step.target.hardware, Identity.of(program), _block(program, step)
    plain, *others = solutions(Chain(ChainBuilder(hardware).chain(block).links, trips=copies), _MOST_PLANS)

    def plan(found: Solution, layout: Layout | None) -> StagePlan:
        working = found.working_bytes if copies > 1 else found.peak_bytes - found.kept_bytes
        flops = sum(row.flops for row in explain.decisions(block, layout.steps, hardware)) if layout else 0
        return StagePlan(found.kept_bytes // copies, working, found.cost, flops, layout, identity, step)

    return [plan(plain, None), *(plan(each, step.layouts(each.steps, tile=True)[0]) for each in others)]


def _block(program: Program, step: GradientStep) -> TiledBlock:
    return tiled(Block.of(program, step.varied, step.splits, is_loss=False), tile=True)
