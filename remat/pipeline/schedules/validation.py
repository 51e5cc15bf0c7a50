"""The rules that every schedule keeps. Each error names the rank and the action."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from remat.pipeline.schedules.actions import KIND_NAMES, Action, ActionRows
from remat.pipeline.schedules.arguments import check_size
from remat.pipeline.schedules.simulation import Costs, play

# The kind that a stage last ran for a microbatch ("" for none), and the kinds that may follow it.
_NEXT = {"": "F", "F": "BI", "I": "W", "B": "", "W": ""}


def as_rows(rows: Iterable[Iterable[tuple[int, str, int]]]) -> tuple[tuple[Action, ...], ...]:
    """Rows of actions, from rows of `(stage, kind, microbatch)`."""

    def action(cell: tuple[int, str, int], rank: int) -> Action:
        if not isinstance(cell, tuple | list) or len(cell) != 3:
            raise TypeError(
                f"Rank {rank} has {cell!r}, but an action is (stage, kind, microbatch). "
                "For a table of text, use Schedule.parse or Schedule.load."
            )
        return Action(*cell)

    return tuple(
        tuple(cell if type(cell) is Action else action(cell, rank) for cell in row)
        for rank, row in enumerate(rows)
    )


def validate(rows: ActionRows) -> tuple[tuple[int, ...], int]:
    """The rank of each stage and the microbatch count, or a ValueError if `rows` cannot run."""
    placement, microbatches = _extent(rows)
    progress = [[""] * microbatches for _ in placement]
    for rank, row in enumerate(rows):
        _check_order(rank, row, progress)
    _check_complete(placement, progress)
    _check_no_deadlock(rows, placement, microbatches)
    return placement, microbatches


def _extent(rows: ActionRows) -> tuple[tuple[int, ...], int]:
    if not rows:
        raise ValueError("The schedule has no rows. Give one row of actions per rank.")
    ranks: dict[int, int] = {}
    top = 0
    for rank, row in enumerate(rows):
        if not row:
            raise ValueError(f"Rank {rank} has no actions. Every rank must run at least one stage.")
        for action in row:
            stage, kind, microbatch = action
            if type(stage) is not int or type(microbatch) is not int or stage < 0 or microbatch < 0:
                raise ValueError(f"Rank {rank} has {action!r}, but indices are whole numbers from 0 up.")
            if not isinstance(kind, str) or kind not in KIND_NAMES:
                raise ValueError(f"Rank {rank} has {action!r}, but the kinds are {', '.join(KIND_NAMES)}.")
            if ranks.setdefault(stage, rank) != rank:
                raise ValueError(
                    f"Rank {rank} runs {action}, but stage {stage} is on rank {ranks[stage]}. "
                    "All of a stage's actions belong in one row."
                )
            if microbatch > top:
                top = microbatch
    check_size(max(ranks) + 1, top + 1)
    if absent := set(range(max(ranks))) - set(ranks):
        raise ValueError(
            f"No rank runs {min(absent)}F0 or any other action of stage {min(absent)}, though rank "
            f"{ranks[max(ranks)]} runs stage {max(ranks)}. Stages are numbered from 0 with none missing."
        )
    return tuple(ranks[stage] for stage in range(len(ranks))), top + 1


def _check_order(rank: int, row: Sequence[Action], progress: list[list[str]]) -> None:
    for index, (stage, kind, microbatch) in enumerate(row):
        if kind not in _NEXT[progress[stage][microbatch]]:
            raise ValueError(_misplaced(rank, row, index))
        progress[stage][microbatch] = kind


def _misplaced(rank: int, row: Sequence[Action], index: int) -> str:
    action = row[index]
    earlier = [other for other in row[:index] if other._replace(kind=action.kind) == action]
    if action in earlier:
        return f"Rank {rank} repeats {action}. Each action runs once."
    if clash := [other for other in earlier if other.kind != "F"]:
        return (
            f"Rank {rank} repeats a backward, running both {clash[0]} and {action}. "
            "A backward is either one B, or an I and then a W."
        )
    needed = action._replace(kind="I" if action.kind == "W" else "F")
    if needed in row:
        return f"Rank {rank} runs {action} out of order: it must come after {needed}."
    return f"Rank {rank} runs {action}, but is missing {needed}, which must come before it."


def _check_complete(placement: Sequence[int], progress: Sequence[Sequence[str]]) -> None:
    for stage, reached in enumerate(progress):
        for microbatch, kind in enumerate(reached):
            if following := _NEXT[kind]:
                raise ValueError(
                    f"Rank {placement[stage]} is missing {Action(stage, following[0], microbatch)}. "
                    f"Every stage runs an F and then a B (or an I and a W) for each microbatch, and the "
                    f"highest microbatch in the table is {_highest(placement, progress)}."
                )


def _highest(placement: Sequence[int], progress: Sequence[Sequence[str]]) -> str:
    stage = next(stage for stage, reached in enumerate(progress) if reached[-1])
    return f"that of {Action(stage, 'F', len(progress[stage]) - 1)} on rank {placement[stage]}"


def _check_no_deadlock(rows: ActionRows, placement: Sequence[int], microbatches: int) -> None:
    ran = play(rows, placement, microbatches, Costs.of(len(placement))).actions
    if len(ran) == sum(map(len, rows)):
        return
    done = Counter(placement[action.stage] for action in ran)
    rank = next(rank for rank, row in enumerate(rows) if done[rank] < len(row))
    waits: dict[int, str] = {}
    while rank not in waits:  # follow the waits until they close a cycle
        stuck = rows[rank][done[rank]]
        awaited = _awaited(stuck, rows, placement)
        waits[rank] = f"rank {rank} waits at {stuck} for {awaited}"
        rank = placement[awaited.stage]
    cycle = list(waits.values())[list(waits).index(rank) :]
    raise ValueError(
        f"The schedule is deadlocked: {'; '.join(cycle)}. Move an awaited action earlier in its row."
    )


def _awaited(action: Action, rows: ActionRows, placement: Sequence[int]) -> Action:
    stage, kind, microbatch = action
    if kind == "F":
        return Action(stage - 1, "F", microbatch)
    whole = Action(stage + 1, "B", microbatch)
    return whole if whole in rows[placement[stage + 1]] else whole._replace(kind="I")
