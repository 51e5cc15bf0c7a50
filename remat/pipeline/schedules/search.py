"""The fastest schedule that we can find for given costs and memory. The effort is counted, never timed."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remat.pipeline.schedules import kinds
from remat.pipeline.schedules.actions import Action, ActionRows, peak_held
from remat.pipeline.schedules.greedy import Priorities, Problem, greedy
from remat.pipeline.schedules.simulation import TimedAction, play

# How many actions each phase may schedule or simulate in all: about half a second each.
_GREEDY_EFFORT = 150_000
_POLISH_EFFORT = 400_000
_POLISH_MOVES = 1500


@dataclass(frozen=True)
class FoundSchedule:
    name: str
    rows: ActionRows
    placement: Sequence[int]
    makespan: float


def search(problem: Problem) -> FoundSchedule:
    """The best of the built-in schedules that fit and of greedy ones, then improved by local moves."""
    placements = _placements_that_fit(problem)
    floor = min(_lower_bound(problem, placement) for placement in placements) * (1 + 1e-12)
    candidates = itertools.chain(_built_in(problem), _greedy(problem, placements))
    best = next(candidates)
    # Ties go to the earlier candidate, so a known schedule is replaced only by a faster one.
    while best.makespan > floor and (candidate := next(candidates, None)):
        if candidate.makespan < best.makespan:
            best = candidate
    return _polished(problem, best, floor)


def _placements_that_fit(problem: Problem) -> list[tuple[int, ...]]:
    """Stages dealt back and forth over the ranks, or round them, where one microbatch then fits."""
    stages, ranks = len(problem.sizes), problem.ranks
    looped = tuple(stage % ranks for stage in range(stages))
    folded = tuple(ranks - 1 - rank if stage // ranks % 2 else rank for stage, rank in enumerate(looped))

    def overfull(placement: Sequence[int]) -> list[tuple[int, float]]:
        needs: list[float] = [0] * ranks
        for rank, size in zip(placement, problem.sizes, strict=True):
            needs[rank] += size
        return [(rank, need) for rank, need in enumerate(needs) if need > problem.room(rank)]

    if fitting := [placement for placement in dict.fromkeys((folded, looped)) if not overfull(placement)]:
        return fitting
    rank, need = overfull(looped)[0]
    raise ValueError(
        f"No schedule fits: rank {rank} holds {need:,} for a single microbatch, but its memory_limit is "
        f"{problem.limits[rank]:,}. Raise the limit, or make the microbatches smaller."
    )


def _lower_bound(problem: Problem, placement: Sequence[int]) -> float:
    """No rank finishes before its first input has arrived and it has done all its work."""
    costs = problem.costs
    hops = map(sum, zip(costs.forward, costs.delays(placement), strict=False))
    finish: dict[int, float] = {}
    for stage, arrival in enumerate(itertools.accumulate(hops, initial=0)):
        work = costs.forward[stage] + costs.backward_input[stage] + costs.backward_weight[stage]
        finish[placement[stage]] = finish.get(placement[stage], arrival) + problem.microbatches * work
    return max(finish.values())


def _built_in(problem: Problem) -> Iterator[FoundSchedule]:
    chunks = len(problem.sizes) // problem.ranks
    for kind in sorted(kinds.kinds_for(chunks), key=lambda kind: kinds.KINDS[kind].chunks is None):
        rows = []
        for rank, row in enumerate(kinds.build(kind, problem.ranks, problem.microbatches, chunks)):
            if not _fits(problem, rank, row):
                break
            rows.append(row)
        else:
            owners = {action.stage: rank for rank, row in enumerate(rows) for action in row}
            yield _candidate(kind, problem, rows, [owners[stage] for stage in range(len(owners))])


def _greedy(problem: Problem, placements: Sequence[Sequence[int]]) -> Iterator[FoundSchedule]:
    runs = max(1, _GREEDY_EFFORT // (3 * len(problem.sizes) * problem.microbatches))
    # Large problems get few runs, so the settings that most often win come first.
    rations = (0.85, math.inf, 1.0, 0.7) if len(problem.sizes) > problem.ranks else (math.inf,)
    settings = (
        Priorities(prefer, patience, ration)
        for prefer in ("turns", "I", "F")
        for patience in (0.5, 0.0, 1.0)
        for ration in rations
    )
    for priorities, placement in itertools.islice(itertools.product(settings, placements), runs):
        yield _candidate("searched", problem, greedy(problem, placement, priorities), placement)


def _candidate(name: str, problem: Problem, rows: ActionRows, placement: Sequence[int]) -> FoundSchedule:
    return FoundSchedule(
        name, rows, placement, play(rows, placement, problem.microbatches, problem.costs).makespan
    )


def _fits(problem: Problem, rank: int, row: Sequence[Action]) -> bool:
    return peak_held(row, problem.sizes) <= problem.room(rank)


def _polished(problem: Problem, start: FoundSchedule, floor: float) -> FoundSchedule:
    """Reorder neighbours on the critical path at random, keeping each change that is no slower."""
    best, rows = start, [list(row) for row in start.rows]
    size = sum(map(len, rows))
    moves = min(_POLISH_MOVES, _POLISH_EFFORT // size)
    if moves < 10:
        return best
    chance = random.Random(0)
    path = _critical_pairs(play(rows, best.placement, problem.microbatches, problem.costs).spans())
    for _ in range(moves):
        if best.makespan <= floor or not path:
            break
        first, second = path[int(chance.random() * len(path))]
        row = _reordered(rows[first.rank], first.action, second.action)
        if not _fits(problem, first.rank, row):
            continue
        trial = [*rows[: first.rank], row, *rows[first.rank + 1 :]]
        run = play(trial, best.placement, problem.microbatches, problem.costs)
        if len(run.actions) == sum(map(len, trial)) and run.makespan <= best.makespan:
            rows, path = trial, _critical_pairs(run.spans())
            if run.makespan < best.makespan * (1 - 1e-12):
                best = FoundSchedule("searched", rows, best.placement, run.makespan)
    return best


def _reordered(row: Sequence[Action], first: Action, second: Action) -> list[Action]:
    """The row with two neighbours swapped. A B is split, so that only its weight half gives way."""
    index = row.index(first)
    halves = [first._replace(kind="I"), second, first._replace(kind="W")]
    return [*row[:index], *(halves if first.kind == "B" else [second, first]), *row[index + 2 :]]


def _critical_pairs(spans: Sequence[TimedAction]) -> list[tuple[TimedAction, TimedAction]]:
    """Neighbours in a row that lie on a longest path, and whose order is free."""
    previous: dict[Action, TimedAction | None] = {}
    latest: dict[int, TimedAction] = {}
    senders: dict[tuple[int, bool, int], TimedAction] = {}
    for span in spans:
        stage, kind, microbatch = span.action
        previous[span.action], latest[span.rank] = latest.get(span.rank), span
        if kind != "W":
            senders[stage + (1 if kind == "F" else -1), kind == "F", microbatch] = span
    pairs = []
    step: TimedAction | None = max(spans, key=lambda span: span.end)
    while step is not None:
        stage, kind, microbatch = step.action
        before = previous[step.action]
        if before is None or before.end < step.start:
            before = senders.get((stage, kind == "F", microbatch))
        elif (before.action.stage, before.action.microbatch) != (stage, microbatch):
            pairs.append((before, step))
        step = before
    return pairs
