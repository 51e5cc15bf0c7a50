"""From the model's solutions to one that the compiler confirms."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remat.planner.solver.chain import Chain, Solution, Solver
from remat.planner.solver.steps import Steps

_MOST_PROBES = 8
_SUSPICIOUS = 1.04  # times the model's peak
_NUDGE = 1.01
_CLOSE_ENOUGH = 0.985  # of the budget
_WORTH_A_COMPILE = 0.99  # of the best cost so far


@dataclass(frozen=True)
class Trial:
    solution: Solution
    fence: bool
    peak_bytes: int


class Search:
    """Tries solutions of `chain`. `fences` are the settings worth trying, the likeliest first.

    The model ranks solutions well but misjudges their peaks, since the compiler fuses, reorders and packs.
    So a search moves the model's limit by each measured error, until the measured peak meets the budget.
    """

    def __init__(self, chain: Chain, measure: Callable[[Steps, bool], int], fences: tuple[bool, ...]) -> None:
        self._chains = chain, _levelled(chain)
        self._measure, self._fences = functools.cache(measure), fences

    def within(self, budget_bytes: int) -> Trial | None:
        """The cheapest solution found to fit. There is one for any budget of `floor.peak_bytes` or more."""
        for chain in self._chains:
            if found := self._probe(chain, budget_bytes):
                return found
        return self.floor if self.floor.peak_bytes <= budget_bytes else None

    @functools.cached_property
    def floor(self) -> Trial:
        """The smallest of a few last resorts, which do not depend on any budget."""
        trials = [
            self._trial(lowest, fence) for lowest in map(_lowest, self._chains) for fence in self._fences
        ]
        return min(trials, key=lambda trial: trial.peak_bytes)

    def _trial(self, solution: Solution, fence: bool) -> Trial:
        return Trial(solution, fence, self._measure(solution.steps, fence))

    def measured(self, solution: Solution, fences: Sequence[bool] = ()) -> Trial:
        first, *others = fences or self._fences
        trial = self._trial(solution, first)
        # A peak far above the model's may come from the compiler's ordering, which a fence changes.
        if others and trial.peak_bytes > _SUSPICIOUS * solution.peak_bytes:
            other = self._trial(solution, others[0])
            return other if _SUSPICIOUS * other.peak_bytes < trial.peak_bytes else trial
        return trial

    def _probe(self, chain: Chain, budget: int) -> Trial | None:
        bracket, fences = _Bracket(chain, budget), self._fences
        for _ in range(_MOST_PROBES):
            if (solution := bracket.next_solution()) is None:
                break
            bracket.record(trial := self.measured(solution, fences))
            fences = fences[fences.index(trial.fence) :]
        return bracket.best


class _Bracket:
    """The limits on the model's peak that are still worth trying for a budget."""

    def __init__(self, chain: Chain, budget: int) -> None:
        self.best: Trial | None = None
        self._chain, self._budget = chain, budget
        self._low, self._high = chain.floor_bytes(), chain.unplanned().peak_bytes
        self._limit = min(max(budget, self._low), self._high)
        self._solver = Solver(chain, min(self._high, 2 * self._limit))
        self._misses = 0

    def next_solution(self) -> Solution | None:
        while self._low <= self._high:
            if self._limit > self._solver.top_bytes:
                self._solver = Solver(self._chain, min(self._high, 2 * self._limit))
            solution = self._solver.best(self._limit)
            assert solution is not None, "a limit at or above the floor has a solution"
            if self.best is None or solution.cost < _WORTH_A_COMPILE * self.best.solution.cost:
                return solution
            self._low = self._limit + 1
            self._limit = min(self._high, math.ceil(_NUDGE * self._low))
        return None

    def record(self, trial: Trial) -> None:
        estimate = trial.solution.peak_bytes
        if trial.peak_bytes > self._budget:
            self._high, self._misses = min(self._limit, estimate) - 1, self._misses + 1
        elif trial.peak_bytes >= _CLOSE_ENOUGH * self._budget:
            self.best, self._low = trial, self._high + 1
        else:
            self.best, self._low = trial, self._limit + 1
        step = (self._budget - trial.peak_bytes) * max(1, estimate / max(trial.peak_bytes, 1))
        if self.best is None:  # press on harder each time, and reach the floor in time
            guess = estimate + step * 2 ** (self._misses - 1) if self._misses < _MOST_PROBES - 2 else 0
        else:
            guess = (
                estimate + step
                if estimate + step <= self._high or not self._misses
                else (self._low + self._high) / 2
            )
        self._limit = min(max(int(guess), self._low), self._high)


def _lowest(chain: Chain) -> Solution:
    floor = chain.floor_bytes()
    solution = Solver(chain, floor).best(floor)
    assert solution is not None, "the floor has a solution"
    return solution


def _levelled(chain: Chain) -> Chain:
    """`chain` as if every segment's least need were the same.

    At the floor, one segment's working set hides all the others. If the model has overrated that one, the
    others are left too large, and this chain squeezes them all.
    """
    needs = [min(o.kept_bytes + o.working_bytes for o in link.options) for link in chain.links]
    links = (
        dataclasses.replace(link, passing_bytes=link.passing_bytes + max(needs) - need)
        for link, need in zip(chain.links, needs, strict=True)
    )
    return Chain(tuple(links), chain.trips)
