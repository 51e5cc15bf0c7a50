"""A plan: what was decided for one traced function, and what the compiler measured."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, TypeVar, cast

from remat._errors import BudgetError
from remat._units import show_bytes, show_flops
from remat.display.tables import Column, Displayed, Table, shortened
from remat.graph.axes import revisions
from remat.graph.sources import Source
from remat.planner import explain, plan_file
from remat.planner.block import Block
from remat.planner.emit import evaluator, suits
from remat.planner.explain import Decision
from remat.planner.hardware import hardware_of
from remat.planner.identity import Identity, Setting
from remat.planner.measure import Meter, check_measurable, check_shardings_visible
from remat.planner.program import Evaluate, Program
from remat.planner.solver.steps import Layout
from remat.regions.forms import plain_forms

P = ParamSpec("P")
R = TypeVar("R")

_ROWS_PER_ACTION = 12


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """How one loss, at one set of shapes, fits one budget. Made by `remat.plan`, and printable.

    Attributes:
        peak_bytes: The compiled temp memory of `jit(value_and_grad(...))` under this plan, per device.
        budget_bytes: The budget that it was made for.
        unplanned_bytes: The same measurement for the function as it was given.
        extra_flops: An estimate of the FLOPs per device that the plan recomputes.
        unplanned_flops: An estimate of the FLOPs per device of the step with nothing recomputed.
        rows: What is kept, recomputed, offloaded and tiled, by source line.
    """

    peak_bytes: int
    budget_bytes: int
    unplanned_bytes: int
    extra_flops: int
    unplanned_flops: int
    rows: tuple[Decision, ...]
    notes: tuple[str, ...]
    identity: Identity
    setting: Setting
    layout: Layout | None  # None if the function fits as it is
    _made_here: bool = field(default=False, compare=False)

    @property
    def extra_share(self) -> float:
        """`extra_flops` as a share of `unplanned_flops`."""
        return self.extra_flops / max(self.unplanned_flops, 1)

    def apply(self, fun: Callable[P, R]) -> Callable[P, R]:
        """`fun`, evaluated as planned. This solves nothing.

        A call raises `ValueError` if it traces to another program than the one planned. Under another JAX
        version, device or sharding it compiles once to measure again, and raises `BudgetError` if over.
        """
        confirmed = {self.setting}

        @functools.wraps(fun, updated=())
        def planned(*args: P.args, **kwargs: P.kwargs) -> R:
            with plain_forms(self.identity.revision == revisions.FIRST):
                return checked(*args, **kwargs)

        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            program = Program(fun, args, kwargs)
            self.identity.check(program, self.setting.jax_version)
            check_measurable(program)
            meter, setting = self.setting.as_seen_by(program, trust_device=self._made_here)
            if setting not in confirmed:
                if setting.mesh != self.setting.mesh:  # then the plan has no shardings to lend to the trace
                    check_shardings_visible(program)
                self._measure_again(meter, setting)
                confirmed.add(setting)
            return cast(R, run_planned(self, program))

        return planned

    def _measure_again(self, meter: Meter, setting: Setting) -> None:
        peak = meter.peak_bytes(_evaluator(self, meter.program))
        if peak > self.budget_bytes:
            raise BudgetError(
                f"The plan for {self.identity.name} needs {show_bytes(peak)} here, but its budget is "
                f"{show_bytes(self.budget_bytes)}: {self.setting.contrast(setting)}. Plan again with "
                "remat.plan.",
                minimum_bytes=peak,
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as versioned JSON. An interruption leaves any earlier file as it was."""
        plan_file.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a saved plan, or raise `ValueError` saying what is wrong with the file."""
        return plan_file.load(cls, path)

    def tables(self) -> list[Table]:
        title = (
            f"Plan for {self.identity.name}: {show_bytes(self.peak_bytes)} of a "
            f"{show_bytes(self.budget_bytes)} budget, from {show_bytes(self.unplanned_bytes)}, for "
            f"{self.extra_share:+.1%} FLOPs"
        )
        columns: list[str | Column] = [
            "Action",
            "Line",
            Column("Bytes", "right"),
            Column("FLOPs", "right"),
            "Largest value",
            Column("Code", is_code=True),
        ]
        measured = (
            f"The peak was measured by compiling for {self.setting.device_kind}; the rows are estimates."
        )
        return [Table(title, columns if self.rows else [], list(_cells(self.rows)), [measured, *self.notes])]


def run_planned(plan: Plan, program: Program) -> Any:
    """The result of a call that is known to match `plan`."""
    return program.call.finish(_evaluator(plan, program)(*program.operands))


def is_applicable(plan: Plan, program: Program) -> bool:
    """Whether a plan for this very program and setting holds. One from older rules may tile too much."""
    if plan.layout is None or plan.identity.revision == revisions.LATEST:
        return True
    return suits(_block(plan, plan.layout, program), plan.layout.steps)


def relocated(plan: Plan, program: Program) -> Plan:
    """`plan` with `program`'s source lines. A cell that is run again moves them, but needs no new plan."""
    if plan.layout is None:
        return plan
    block, steps = _block(plan, plan.layout, program), plan.layout.steps
    rows = explain.decisions(block, steps, hardware_of(plan.setting.device_kind))
    notes = (*explain.notes(block, steps), *explain.guesses(block.graph))
    return plan if rows == plan.rows else replace(plan, rows=rows, notes=notes)


def _block(plan: Plan, layout: Layout, program: Program) -> Block:
    return program.block(
        plan.setting.varied,
        plan.setting.splits,
        is_loss=True,
        tile=layout.tile,
        revision=plan.identity.revision,
    )


def _evaluator(plan: Plan, program: Program) -> Evaluate:
    if plan.layout is None:
        return program.unplanned
    if not suits(block := _block(plan, plan.layout, program), plan.layout.steps):
        raise ValueError(
            f"The plan for {plan.identity.name} has tiles that are not proved for this function: a "
            "derivative rule or a sharding has changed, or a custom_vjp rule would get its cotangent in "
            "parts. Plan again with remat.plan."
        )
    return evaluator(program, block, plan.layout)


def _cells(rows: tuple[Decision, ...]) -> Iterator[list[str]]:
    for action in dict.fromkeys(row.action for row in rows):
        same = [row for row in rows if row.action == action]
        for row in same[:_ROWS_PER_ACTION]:
            yield [action, str(Source(row.file, row.line)), *_figures([row]), row.detail, shortened(row.code)]
        if rest := same[_ROWS_PER_ACTION:]:
            yield [action, f"{len(rest)} more", *_figures(rest), "", ""]


def _figures(rows: list[Decision]) -> list[str]:
    size, flops = sum(row.size_bytes for row in rows), sum(row.flops for row in rows)
    return [show_bytes(size) if size else "", show_flops(flops) if flops else ""]
