"""List scheduling: whenever a rank is free, it starts the most urgent action that is ready and fits."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from remat.pipeline.schedules.actions import Action, ActionRows
from remat.pipeline.schedules.simulation import Costs


@dataclass(frozen=True)
class Problem:
    """Stage `s` holds `sizes[s]` per live microbatch, and rank `r` may hold `limits[r]` in all."""

    ranks: int
    microbatches: int
    costs: Costs
    sizes: Sequence[float]
    limits: Sequence[float]

    def room(self, rank: int) -> float:
        """The limit, with slack for rounding where sizes are not whole numbers."""
        is_exact = all(isinstance(size, int) for size in self.sizes)
        return self.limits[rank] * (1 if is_exact else 1 + 1e-9)


@dataclass(frozen=True)
class Priorities:
    """How to choose among ready actions.

    Attributes:
        prefer: Which goes first when a forward and an input gradient are both ready.
        patience: A W fills a wait unless other work is due within this share of its duration.
        ration: Caps a stage's microbatches awaiting their gradient, as a multiple of its fair share of
            the rank's memory. It stops a rank's first stage from starving its later ones.
    """

    prefer: Literal["F", "I", "turns"]
    patience: float
    ration: float


def greedy(problem: Problem, placement: Sequence[int], priorities: Priorities) -> ActionRows:
    """Never deadlocks, provided that each rank has room for one microbatch of all its stages."""
    costs, last = problem.costs, len(placement) - 1
    durations, delays = costs.durations(), costs.delays(placement)
    # Arrival times per stage, by microbatch, of its input and of its output's gradient.
    inputs: list[list[float]] = [[0] * problem.microbatches, *([] for _ in range(last))]
    gradients: list[list[float]] = [[] for _ in placement]
    ranks = [_Rank(problem, placement, rank, priorities, inputs, gradients) for rank in range(problem.ranks)]
    events: list[tuple[float, int]] = [(0, placement[0])]

    def send(arrivals: list[list[float]], stage: int, time: float) -> None:
        arrivals[stage].append(time)
        if time >= ranks[placement[stage]].free_at:
            heapq.heappush(events, (time, placement[stage]))

    while events:
        now, index = heapq.heappop(events)
        rank = ranks[index]
        if now < rank.free_at or (action := rank.choose(now)) is None:
            continue
        stage, kind, _ = action
        rank.start(action)
        rank.free_at = end = now + durations[kind][stage]
        heapq.heappush(events, (end, index))
        if kind == "F" and stage < last:
            send(inputs, stage + 1, end + delays[stage])
        elif kind == "F":
            send(gradients, stage, end)
        elif kind == "I" and stage > 0:
            send(gradients, stage - 1, end + delays[stage - 1])
    return [rank.row for rank in ranks]


class _Rank:
    """One rank's progress. Each of its stages takes the microbatches in order."""

    def __init__(
        self,
        problem: Problem,
        placement: Sequence[int],
        rank: int,
        priorities: Priorities,
        inputs: Sequence[Sequence[float]],
        gradients: Sequence[Sequence[float]],
    ) -> None:
        self.problem, self.priorities, self.inputs, self.gradients = problem, priorities, inputs, gradients
        self.stages = [stage for stage, owner in enumerate(placement) if owner == rank]
        self.room = problem.room(rank)
        self.caps = self._rations(len(placement))
        self.forwards = dict.fromkeys(self.stages, 0)
        self.backwards = dict.fromkeys(self.stages, 0)
        self.owed: deque[Action] = deque()
        self.row: list[Action] = []
        self.held: float = 0
        self.free_at: float = -math.inf
        self.forward_first = priorities.prefer != "I"

    def choose(self, now: float) -> Action | None:
        forward, forward_at = self._next_forward(now)
        backward, backward_at = self._next_backward(now)
        if forward_at <= now and (self.forward_first or backward_at > now):
            return Action(forward, "F", self.forwards[forward])
        if backward_at <= now:
            return Action(backward, "I", self.backwards[backward])
        if self.owed:
            duration = self.problem.costs.backward_weight[self.owed[0].stage]
            if min(forward_at, backward_at) - now >= self.priorities.patience * duration:
                return self.owed[0]
        return None

    def start(self, action: Action) -> None:
        stage, kind, microbatch = action
        self.row.append(action)
        if kind == "W":
            self.owed.popleft()
            self.held -= self.problem.sizes[stage]
            return
        if kind == "F":
            self.forwards[stage] += 1
            self.held += self.problem.sizes[stage]
        else:
            self.backwards[stage] += 1
            self.owed.append(Action(stage, "W", microbatch))
        if self.priorities.prefer == "turns":
            self.forward_first = kind == "I"

    def _next_forward(self, now: float) -> tuple[int, float]:
        """The deepest stage that can run a forward now, or else the one that soonest can, and when."""
        best, soonest = -1, math.inf
        for stage in reversed(self.stages):
            arrivals, microbatch = self.inputs[stage], self.forwards[stage]
            if microbatch < len(arrivals) and arrivals[microbatch] < soonest and self._fits(stage):
                best, soonest = stage, arrivals[microbatch]
                if soonest <= now:
                    break
        return best, soonest

    def _next_backward(self, now: float) -> tuple[int, float]:
        best, soonest = -1, math.inf
        for stage in self.stages:
            arrivals, microbatch = self.gradients[stage], self.backwards[stage]
            if microbatch < len(arrivals) and arrivals[microbatch] < soonest:
                best, soonest = stage, arrivals[microbatch]
                if soonest <= now:
                    break
        return best, soonest

    def _fits(self, stage: int) -> bool:
        sizes = self.problem.sizes
        if self.held + sizes[stage] > self.room:
            return False
        if self.forwards[stage] - self.backwards[stage] >= self.caps[stage]:
            return False
        # The banker's rule: the oldest microbatch still on its way must have room in every stage here.
        oldest = self.forwards[self.stages[-1]]
        return stage == self.stages[-1] or self.room >= sum(
            sizes[other] * max(1, self.forwards[other] + (other == stage) - oldest) for other in self.stages
        )

    def _rations(self, stages: int) -> dict[int, float]:
        """A stage's fair share is in proportion to how long it waits for each gradient."""
        demand = sum(self.problem.sizes[stage] * (stages - stage) for stage in self.stages)
        rate = self.priorities.ration * self.room / demand if demand else math.inf
        return {stage: max(1, rate * (stages - stage)) for stage in self.stages}
