"""Putting a plan, or the lack of one, into words."""

from __future__ import annotations

import dataclasses

from remat._errors import BudgetError
from remat._units import show_bytes
from remat.display.tables import to_text
from remat.planner.emit import explain
from remat.planner.emit.untiled import largest_untiled, made_values, why_so_large
from remat.planner.solver.steps import Layout
from remat.planner.storage.records import Record
from remat.planner.verify.measuring import GradientStep
from remat.targets.breakdowns import breakdown
from remat.targets.buffers import HeldArray, Role, compiled_arrays, estimated_arrays
from remat.targets.measuring import Measurement, trial_executable

_WEIGHT = (
    "It has the whole shape of a differentiated argument, whose gradient is made whole for each use or tile "
    "before it is added up or sharded. Split that argument, or leave it out of argnums."
)


def explained(record: Record, step: GradientStep) -> Record:
    """`record` with rows and notes at the program's own lines, which move when a cell is run again."""
    rows: tuple[explain.Decision, ...] = ()
    notes: tuple[str, ...] = ("The function fits as it is, so the plan changes nothing.",)
    if (layout := record.layout) is not None:
        block = step.block_of(layout)
        rows = explain.decisions(block, layout.steps, step.target.hardware)
        notes = largest_untiled(made_values(block, layout.steps), record.peak_bytes)
    elif record.unplanned_is_estimate:
        notes = ("This is the function as it is, which does not fit the device.",)
    if (room := step.room_bytes) is not None and room < record.budget_bytes:
        left, fits = show_bytes(max(room, 0)), record.peak_bytes <= room
        outcome = "the plan keeps within that" if fits else "this step will not run on it"
        notes += (f"The arguments and gradients leave {left} of the device, so {outcome}.",)
    notes += explain.guesses(step.program.normal_form[0])
    return dataclasses.replace(record, rows=rows, notes=notes, extra_flops=sum(row.flops for row in rows))


def refusal(
    step: GradientStep, budget_bytes: int, layout: Layout, least: Measurement, *, is_planned: bool
) -> BudgetError:
    """The error for a budget below `least`, which is that of `layout` or of the function as it is."""
    floor = max(2, least.temp_bytes)  # a budget of 1 is refused
    traced = step.traced(step.planned(layout) if is_planned else step.program.unplanned)
    compiled = None if least.refusal else trial_executable(traced, step.target)
    arrays = compiled_arrays(compiled) or estimated_arrays(traced, step.structs)
    values = list(made_values(step.block_of(layout), layout.steps))
    weights = {tuple(sorted(step.structs[index].shape)) for index in step.varied}

    def why(array: HeldArray) -> str:
        if array.role in (Role.GRADIENT, Role.EXCHANGED) and tuple(sorted(array.shape)) in weights:
            return _WEIGHT
        if array.role in (Role.GATHERED, Role.EXCHANGED, Role.WORKSPACE, Role.COPY):
            return ""
        return why_so_large(array, values, is_planned=is_planned)

    name, shown = step.program.name, show_bytes(floor, estimated=bool(least.refusal))
    if least.refusal:
        problem = f"No plan for {name} fits the device. The smallest needs {shown} beside the arguments. "
        problem += f"{least.refusal.rstrip('.')}."
    else:
        problem = f"The budget is {show_bytes(budget_bytes)}, but the smallest plan for {name} needs {shown} "
        problem += f"({floor} bytes)."
    advice = "Use more devices" if least.refusal else "Raise the budget"
    advice += ", or shrink the batch or those arrays."
    advice += " remat.chunked can tile a part by hand." if layout.tile else " Or leave tile=True."
    table = breakdown(arrays, floor, why)
    table = dataclasses.replace(table, notes=[*table.notes, advice])
    return BudgetError(f"{problem}\n{to_text(table)}", floor, minimum_is_estimate=bool(least.refusal))
