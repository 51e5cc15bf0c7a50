"""When each action of a schedule runs, if every rank runs its row as early as it can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from remat.pipeline.schedules.actions import Action, ActionRows, peak_held
from remat.pipeline.schedules.arguments import Amounts, amounts


@dataclass(frozen=True)
class Costs:
    """Times per stage, in any one unit. `transfer[s]` is the delay between stages `s` and `s + 1`."""

    forward: tuple[float, ...]
    backward_input: tuple[float, ...]
    backward_weight: tuple[float, ...]
    transfer: tuple[float, ...]

    @classmethod
    def of(
        cls,
        stages: int,
        forward: Amounts = 1,
        backward_input: Amounts = 1,
        backward_weight: Amounts = 1,
        transfer: Amounts = 0,
    ) -> Costs:
        return cls(
            amounts(forward, stages, "forward"),
            amounts(backward_input, stages, "backward_input"),
            amounts(backward_weight, stages, "backward_weight"),
            amounts(transfer, stages - 1, "transfer", per="boundary between stages"),
        )

    def durations(self) -> dict[str, tuple[float, ...]]:
        whole = tuple(i + w for i, w in zip(self.backward_input, self.backward_weight, strict=True))
        return {"F": self.forward, "B": whole, "I": self.backward_input, "W": self.backward_weight}

    def delays(self, placement: Sequence[int]) -> list[float]:
        """`transfer`, but free between stages that share a rank."""
        return [cost if placement[s] != placement[s + 1] else 0 for s, cost in enumerate(self.transfer)]


class TimedAction(NamedTuple):
    """An action's place in time."""

    start: float
    end: float
    rank: int
    action: Action


@dataclass(frozen=True)
class Playback:
    """The actions that ran, each after all that it waits for. Plain lists keep large schedules quick."""

    placement: Sequence[int]
    actions: list[Action]
    starts: list[float]
    ends: list[float]

    @property
    def makespan(self) -> float:
        return max(self.ends, default=0)

    def spans(self) -> tuple[TimedAction, ...]:
        ranks = (self.placement[action.stage] for action in self.actions)
        return tuple(map(TimedAction, self.starts, self.ends, ranks, self.actions))


@dataclass(frozen=True)
class Simulation:
    """A schedule's simulated step.

    Attributes:
        makespan: When the last action ends, in the unit of the costs.
        bubble: The share of all ranks' time that is idle, from 0 to 1.
        peak_live: Per rank, the most activations held at once. A stage holds one per microbatch,
            from its F to its B or W.
    """

    makespan: float
    bubble: float
    peak_live: tuple[int, ...]
    _run: Playback = field(repr=False, compare=False)

    @cached_property
    def spans(self) -> tuple[TimedAction, ...]:
        """Every action's start and end, each listed after all that it waits for."""
        return self._run.spans()


def simulate(rows: ActionRows, placement: Sequence[int], microbatches: int, costs: Costs) -> Simulation:
    run = play(rows, placement, microbatches, costs)
    makespan = run.makespan
    busy = microbatches * (sum(costs.forward) + sum(costs.backward_input) + sum(costs.backward_weight))
    bubble = max(0.0, 1 - busy / (len(rows) * makespan)) if makespan else 0.0
    ones = [1] * len(placement)
    return Simulation(makespan, bubble, tuple(int(peak_held(row, ones)) for row in rows), run)


def play(rows: ActionRows, placement: Sequence[int], microbatches: int, costs: Costs) -> Playback:
    """Run each rank until it must wait, and resume it when a neighbour sends. Stops short on a deadlock."""
    last = len(placement) - 1
    durations, delays = costs.durations(), costs.delays(placement)
    # When each stage's input, and its output's gradient, arrive; None until they are sent.
    inputs: list[list[float | None]] = [[0 if s == 0 else None] * microbatches for s in range(last + 1)]
    gradients: list[list[float | None]] = [[0 if s == last else None] * microbatches for s in range(last + 1)]
    position = [0] * len(rows)
    clock: list[float] = [0] * len(rows)
    run = Playback(placement, [], [], [])
    awake = dict.fromkeys(range(len(rows)))  # a set with a fixed order
    while awake:
        rank, _ = awake.popitem()
        row, index, now = rows[rank], position[rank], clock[rank]
        while index < len(row):
            stage, kind, microbatch = action = row[index]
            arrival = now if kind == "W" else (inputs if kind == "F" else gradients)[stage][microbatch]
            if arrival is None:
                break
            start = arrival if arrival > now else now
            now = start + durations[kind][stage]
            run.actions.append(action)
            run.starts.append(start)
            run.ends.append(now)
            if kind == "F":
                if stage < last:
                    inputs[stage + 1][microbatch] = now + delays[stage]
                    awake[placement[stage + 1]] = None
            elif kind != "W" and stage > 0:
                gradients[stage - 1][microbatch] = now + delays[stage - 1]
                awake[placement[stage - 1]] = None
            index += 1
        position[rank], clock[rank] = index, now
    return run
