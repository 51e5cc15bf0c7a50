"""Running a program through remat's public API, and saying what went wrong."""

import math
import re
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import jax

import remat
from tests.fuzz.comparing import differences
from tests.fuzz.programs import Program, scaled_gradient

_USERS_LINE = re.compile(r"(program_\d+|functions)\.py:\d+")
# What a plan says of a value that a loop would have shrunk, had the proof allowed it.
_UNPROVED = re.compile("along the axis|no axis rule|custom_[jv][jv]p")


@dataclass
class Outcome:
    """What happened to a program, in words that the summary counts, and its faults."""

    events: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)

    def hold(self, size_bytes: int, budget_bytes: int) -> None:
        if size_bytes > budget_bytes:
            self.faults.append(f"It takes {size_bytes} bytes of a budget of {budget_bytes}.")


def check(program: Program) -> Outcome:
    outcome = Outcome()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", remat.RematWarning)  # They concern cost, and excuse no number.
            actual = _RUNNERS[program.way](program, outcome)
        outcome.faults += differences(program, actual)
    except Exception as error:
        if program.way == "plan" or not _is_refusal(error):
            outcome.faults.append("It crashed.\n" + "".join(traceback.format_exception(error, limit=-6)))
        else:
            outcome.events.add("refused")
            if program.apart:
                outcome.faults.append(f"It keeps its examples apart, but was refused: {error}")
            elif not _USERS_LINE.search(str(error)):
                outcome.faults.append(f"The refusal names no line of the program: {error}")
    return outcome


def _is_refusal(error: Exception) -> bool:
    """A `ValueError` from a `raise` of remat's own, and not from something that it called."""
    *_, last = (
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.endswith("contextlib.py")
    )
    is_ours = Path(last.filename).is_relative_to(Path(remat.__file__).parent)
    is_raised = is_ours and last.line.startswith("raise")
    return is_raised and isinstance(error, ValueError) and not isinstance(error, remat.BudgetError)


def _planned(program: Program, outcome: Outcome):
    outcome.events.add("planned")
    loss, args = program.functions()["loss"], program.arguments()
    plan = remat.frontier(loss, *args, has_aux=True, points=2)[0]
    if any(row.action.startswith("tile") for row in plan.rows):
        outcome.events |= {"tiled", "tempted"}
    elif any(map(_UNPROVED.search, plan.notes)):
        outcome.events.add("tempted")
    planned = plan.apply(loss)
    step = jax.jit(scaled_gradient(planned, 1)).lower(*args).compile()
    outcome.hold(step.memory_analysis().temp_size_in_bytes, plan.budget_bytes)
    return (step if program.scale == 1 else jax.jit(scaled_gradient(planned, program.scale)))(*args)


def _chunked(program: Program, outcome: Outcome):
    outcome.events.add("chunked")
    names = program.functions()
    options = {"size": math.ceil(program.shape[0] / program.parts), "in_axes": (None, 0)}
    if program.way == "chunked":
        names["model"] = remat.chunked(names["model"], **options)
    else:
        names["loss"] = remat.chunked(names["loss"], reduce="sum", **options)
    return jax.jit(scaled_gradient(names["loss"], program.scale))(*program.arguments())


def _pipelined(program: Program, outcome: Outcome):
    outcome.events.add("pipelined")
    names, (params, batch) = program.functions(), program.arguments()
    is_cut = program.way == "Pipeline"
    data = (batch, batch) if is_cut else (batch,)

    def run(budget):
        options = {"microbatches": program.parts, "schedule": program.schedule, "budget": budget}
        options |= {"devices": jax.devices()[:2], "has_aux": True}
        if is_cut:
            pipe = remat.Pipeline([names["first"], names["second"]], names["finish"], **options)
        else:
            pipe = remat.auto_pipeline(names["loss"], **options)
        placed = pipe.place(params) if is_cut else pipe.place(params, batch)
        scale = None if program.scale == 1 else program.scale
        result, gradients = pipe.value_and_grad(placed, *data, loss_scale=scale)
        if budget:
            outcome.hold(max(pipe.plan_for(params, *data).peak_bytes), budget)
        # A pipeline takes the scale out again.
        return result, jax.tree.map(lambda x: (x * program.scale).astype(x.dtype), pipe.gather(gradients))

    if not program.at_floor:
        return run(None)
    try:
        return run(2)
    except remat.BudgetError as refusal:
        return run(refusal.minimum_bytes)


_RUNNERS = {
    "plan": _planned,
    "auto_pipeline": _pipelined,
    "Pipeline": _pipelined,
    "chunked": _chunked,
    "chunked sum": _chunked,
}
