"""DualPipeV's forward and backward actions that run together, and an order in which to issue them."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

from remat.pipeline.schedules.actions import Action
from remat.pipeline.schedules.schedule import Schedule

# One action, or a forward and a backward one.
Turn: TypeAlias = tuple[Action, ...]


def has_pairs(schedule: Schedule) -> bool:
    """It goes by the table, so that one loaded from torch's file counts too."""
    size = {"ranks": schedule.ranks, "microbatches": schedule.microbatches}
    return schedule.stages == 2 * schedule.ranks and schedule == Schedule.build("dualpipe-v", **size)


def paired(order: Sequence[Action], placement: Sequence[int]) -> list[Turn]:
    """Each forward action together with the other stage's backward that follows it on its rank.

    A pair needs the inputs of both, and sends nothing until both end. One that would deadlock comes apart.

    >>> schedule = Schedule.build("dualpipe-v", ranks=1, microbatches=3)
    >>> " ".join("+".join(map(str, turn)) for turn in paired(schedule.order(), schedule.placement))
    '0F0 1F0 0F1+1B0 1F1+0B0 0F2+1B1 1F2+0B1 1B2 0I2 0W2'
    """
    rows: list[deque[Turn]] = [deque() for _ in set(placement)]
    for action in order:
        row = rows[placement[action.stage]]
        if action.kind == "B" and row and row[-1][-1].kind == "F" and row[-1][-1].stage != action.stage:
            row[-1] += (action,)
        else:
            row.append((action,))
    sent: set[tuple[int, bool, int]] = set()  # By the sender, the direction and the microbatch.

    def is_ready(action: Action) -> bool:
        sender = action.stage + (-1 if action.kind == "F" else 1)
        return not 0 <= sender < len(placement) or (sender, action.kind == "F", action.microbatch) in sent

    turns: list[Turn] = []
    while any(rows):
        if not (ready := [row.popleft() for row in rows if row and all(map(is_ready, row[0]))]):
            row = next(row for row in rows if row and is_ready(row[0][0]))
            ready, row[0] = [row[0][:1]], row[0][1:]
        sent.update((stage, kind == "F", microbatch) for stage, kind, microbatch in itertools.chain(*ready))
        turns += ready
    return turns
