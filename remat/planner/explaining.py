"""Putting a plan, or the lack of one, into words."""

from __future__ import annotations

import dataclasses

from remat._errors import BudgetError
from remat._units import show_bytes
from remat.planner.emit import explain
from remat.planner.solver.steps import Layout
from remat.planner.storage.records import Record
from remat.planner.verify.measuring import GradientStep
from remat.targets.measuring import Measurement


def explained(record: Record, step: GradientStep) -> Record:
    """`record` with rows and notes at the program's own lines, which move when a cell is run again."""
    rows: tuple[explain.Decision, ...] = ()
    notes: tuple[str, ...] = ("The function fits as it is, so the plan changes nothing.",)
    if (layout := record.layout) is not None:
        block = step.block(layout.tile)
        rows = explain.decisions(block, layout.steps, step.target.hardware)
        notes = explain.notes(block, layout.steps)
    elif record.unplanned_is_estimate:
        notes = ("This is the function as it is, which does not fit the device.",)
    if (room := step.room_bytes) is not None and room < record.budget_bytes:
        left, fits = show_bytes(max(room, 0)), record.peak_bytes <= room
        outcome = "the plan keeps within that" if fits else "this step will not run on it"
        notes += (f"The arguments and gradients leave {left} of the device, so {outcome}.",)
    notes += explain.guesses(step.program.normal_form[0])
    return dataclasses.replace(record, rows=rows, notes=notes, extra_flops=sum(row.flops for row in rows))


def refusal(
    step: GradientStep, budget_bytes: int, layout: Layout, planned: Measurement, unplanned: Measurement
) -> BudgetError:
    """The error for a budget below both the smallest plan, which is `layout`, and the function as it is."""
    least = min(unplanned, planned, key=lambda m: (bool(m.refusal), m.temp_bytes))
    floor = max(2, least.temp_bytes)  # a budget of 1 is refused
    causes = explain.floor_causes(step.block(layout.tile), layout.steps, step.target.hardware)
    if least.refusal:
        problem = (
            f"No plan for {step.program.name} fits the device. The smallest needs "
            f"{show_bytes(floor, estimated=True)} beside the arguments. {least.refusal.rstrip('.')}."
        )
    else:
        problem = (
            f"The budget is {show_bytes(budget_bytes)}, but the smallest plan for {step.program.name} "
            f"needs {show_bytes(floor)} ({floor} bytes)."
        )
    return BudgetError(
        f"{problem} These lines set that floor:\n"
        + "".join(f"  {cause}\n" for cause in causes)
        + ("Use more devices" if least.refusal else "Raise the budget")
        + ", or shrink the batch or those values.",
        minimum_bytes=floor,
        minimum_is_estimate=bool(least.refusal),
    )
