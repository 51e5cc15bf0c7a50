"""The unit of a schedule, and what each one waits for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

KIND_NAMES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}


class Action(NamedTuple):
    """One stage's work on one microbatch.

    `kind` is "F" (forward), "B" (the whole backward), or one half of the backward: "I" gives the
    input's gradient, which the stage before waits for, and "W" the weights', which nothing waits for.

    >>> print(Action(2, "F", 5))
    2F5
    """

    stage: int
    kind: str
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


ActionRows: TypeAlias = Sequence[Sequence[Action]]


def peak_held(row: Sequence[Action], sizes: Sequence[float]) -> float:
    """The most that a rank holds at once, when stage `s` holds `sizes[s]` from each F to its B or W."""
    held: float = 0
    peak: float = 0
    for stage, kind, _ in row:
        if kind == "F":
            held += sizes[stage]
            if held > peak:
                peak = held
        elif kind != "I":
            held -= sizes[stage]
    return peak
