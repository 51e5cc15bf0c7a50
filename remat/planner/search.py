"""From the model's solutions to one that the compiler confirms."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remat.planner.solver.chain import Chain, Solution, Solver
from remat.planner.solver.steps import Steps

_MOST_PROBES = 7
_SUSPICIOUS = 1.04  # times the model's peak
_CLOSE_ENOUGH = 0.98  # of the budget
_LEAST_GAIN = 0.02  # of the best cost so far
_LEAST_GAIN_OF_FORWARD = 0.004
_WORTH_A_SEARCH = 0.85  # of the best cost so far
_NUDGE = 1.005


@dataclass(frozen=True)
class Trial:
    solution: Solution
    fence: bool
    peak_bytes: int


class Search:
    """Finds a solution that `measure` confirms. `fences` are the settings worth trying, the likeliest first.

    The model ranks solutions well but misjudges their peaks, since the compiler fuses, reorders and packs.
    So a search moves the model's limit by each measured error, until the measured peak meets the budget.
    `second_opinion` builds a chain whose options differ in ways that only the compiler can judge.
    """

    def __init__(
        self,
        chain: Chain,
        second_opinion: Callable[[], Chain],
        measure: Callable[[Steps, bool], int],
        fences: tuple[bool, ...],
    ) -> None:
        self._chain, self._levelled = chain, _levelled(chain)
        self._second_opinion = functools.cache(second_opinion)
        self._measure, self._fences = functools.cache(measure), fences

    def within(self, budget_bytes: int) -> Trial | None:
        """The cheapest solution found to fit. There is one for any budget of `floor.peak_bytes` or more."""
        bracket = self._probed(_Bracket(self._chain, budget_bytes))
        if bracket.missed_a_bargain:
            bracket = self._probed(_Bracket(self._second_opinion(), budget_bytes, bracket.best))
        if bracket.best is None and self.floor.peak_bytes <= budget_bytes:
            bracket = self._probed(_Bracket(self._levelled, budget_bytes, self.floor))
        return bracket.best

    @functools.cached_property
    def floor(self) -> Trial:
        """The smallest of a few last resorts, which do not depend on any budget."""
        lowest = map(_lowest, (self._chain, self._levelled))
        return min((self._trial(s, f) for s in lowest for f in self._fences), key=lambda t: t.peak_bytes)

    def measured(self, solution: Solution, fences: Sequence[bool] = ()) -> Trial:
        first, *others = fences or self._fences
        trial = self._trial(solution, first)
        # A peak far above the model's may come from the compiler's ordering, which a fence changes.
        if others and trial.peak_bytes > _SUSPICIOUS * solution.peak_bytes:
            other = self._trial(solution, others[0])
            return other if _SUSPICIOUS * other.peak_bytes < trial.peak_bytes else trial
        return trial

    def _trial(self, solution: Solution, fence: bool) -> Trial:
        return Trial(solution, fence, self._measure(solution.steps, fence))

    def _probed(self, bracket: _Bracket) -> _Bracket:
        fences = self._fences
        for _ in range(_MOST_PROBES):
            if (solution := bracket.next_solution()) is None:
                break
            bracket.record(trial := self.measured(solution, fences))
            fences = fences[fences.index(trial.fence) :]
        return bracket


class _Bracket:
    """The limits on the model's peak that are still worth trying for a budget."""

    def __init__(self, chain: Chain, budget: int, best: Trial | None = None) -> None:
        self.best = best
        self._chain, self._budget = chain, budget
        self._low, self._high = chain.floor_bytes(), chain.unplanned().peak_bytes
        self._limit = min(max(budget, self._low), self._high)
        self._solver = Solver(chain, min(self._high, 2 * self._limit))
        self._misses: list[Trial] = []
        self._has_fitted = False
        self._forward_cost = sum(link.options[0].forward_cost or 0 for link in chain.links)

    @property
    def missed_a_bargain(self) -> bool:
        """Whether the closest miss was much cheaper than the best fit."""
        if self.best is None or not self._misses:
            return False
        return self._misses[-1].solution.cost < _WORTH_A_SEARCH * self.best.solution.cost

    def next_solution(self) -> Solution | None:
        while self._low <= self._high:
            if self._limit > self._solver.top_bytes:
                self._solver = Solver(self._chain, min(self._high, 2 * self._limit))
            solution = self._solver.best(self._limit)
            assert solution is not None, "a limit at or above the floor has a solution"
            if any(solution.steps == miss.solution.steps for miss in self._misses):  # the solver rounds
                lower = max(self._low, math.floor(self._limit / _NUDGE))
                self._high = self._limit = min(lower, self._limit - 1)
            elif self._is_worth_a_compile(solution):
                return solution
            else:
                self._low = self._limit + 1
                self._limit = min(self._high, math.ceil(_NUDGE * self._low))
        return None

    def _is_worth_a_compile(self, solution: Solution) -> bool:
        if self.best is None:
            return True
        saving = self.best.solution.cost - solution.cost
        return saving > max(
            _LEAST_GAIN * self.best.solution.cost, _LEAST_GAIN_OF_FORWARD * self._forward_cost
        )

    def record(self, trial: Trial) -> None:
        estimate = trial.solution.peak_bytes
        if trial.peak_bytes > self._budget:
            self._misses.append(trial)
            self._high = min(self._limit, estimate) - 1
        else:
            self.best, self._has_fitted = trial, True
            full = trial.peak_bytes >= _CLOSE_ENOUGH * self._budget
            self._low = (self._high if full else self._limit) + 1
        step = (self._budget - trial.peak_bytes) * max(1, estimate / max(trial.peak_bytes, 1))
        step = math.copysign(max(abs(step), (_NUDGE - 1) * estimate), step)
        guess = estimate + step
        if not self._has_fitted:  # press on harder each time, and reach the floor before the probes run out
            misses = len(self._misses)
            guess = estimate + step * 2 ** (misses - 1) if misses < _MOST_PROBES - 2 else 0
        elif self._misses and not self._low <= guess <= self._high:
            guess = (self._low + self._high) / 2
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
