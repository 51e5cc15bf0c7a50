"""A simulated step as a timeline that the display package can draw."""

from __future__ import annotations

from collections.abc import Sequence

from remat.display.timelines import Bar, Timeline
from remat.pipeline.schedules.actions import KIND_NAMES
from remat.pipeline.schedules.simulation import Simulation

_MOST_CELLS = 6000  # a printed timeline stops here; a plot shows everything


def timeline(name: str, placement: Sequence[int], step: Simulation, *, abridge: bool) -> Timeline:
    """Labels name the stage only where a rank has several, and those alternate in shade."""
    ranks = len(step.peak_live)
    until = max(8, _MOST_CELLS // ranks) if abridge else step.makespan
    groups = {kind: index for index, kind in enumerate(KIND_NAMES)}
    deep = [placement[:stage].count(rank) % 2 == 1 for stage, rank in enumerate(placement)]
    in_order = list(placement) == list(range(ranks))
    bars = [
        Bar(rank, start, end, f"{'' if in_order else stage}{kind}{microbatch}", groups[kind], deep[stage])
        for start, end, rank, (stage, kind, microbatch) in step.spans
        if end <= until
    ]
    title = f"{name}: makespan {step.makespan:g}, bubble {step.bubble:.1%}, peak live {max(step.peak_live)}"
    if until < step.makespan:
        title += f" (shown up to time {until}; plot() shows it all)"
    return Timeline(title, [f"rank {rank}" for rank in range(ranks)], list(KIND_NAMES.values()), bars)
