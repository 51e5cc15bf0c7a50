"""The budget search: from a model's candidates to one that the compiler confirms.

A model ranks candidates well but misjudges their peaks, since the compiler fuses, reorders and packs. So the
search asks for the cheapest candidate under a limit, measures it, and moves the limit by the error. For a
budget of 100:

    limit 100   estimate 98   measured 120   over: lower the limit by 20
    limit 78    estimate 75   measured 91    fits: raise it by 9
    limit 84    estimate 83   measured 99    fits, and close enough

It knows nothing of what a candidate is. A loss's is a solution of its chain, and a pipeline's is a plan for
each stage on a device. A candidate may have several *variants*, which the model cannot tell apart and the
compiler can. They are numbered from 0, the likeliest first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from remat.targets.measuring import Measurement

_MOST_PROBES = 7
_SUSPICIOUS = 1.04  # times the model's peak
_CLOSE_ENOUGH = 0.98  # of the budget
_LEAST_GAIN = 0.02  # of the best cost so far
_MOST_LOSS = 0.16  # of a candidate's cost
_MOST_STRICTER = 8
_WORTH_A_SEARCH = 0.85  # of the best cost so far
_HOPEFUL = 1.03
_MARGINS = (0.9, 0.93, 0.96, 0.98)  # of the limit
_NUDGE = 1.005
_RETREAT = 0.25  # of the model's peak, from a candidate that the device cannot hold


class Candidate(Protocol):
    @property
    def steps(self) -> Hashable:
        """Its decisions."""

    @property
    def cost(self) -> int: ...

    @property
    def peak_bytes(self) -> int:
        """The model's estimate."""


C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True)
class Proposals(Generic[C]):
    """A family of candidates. `cheapest` gives one for any limit from `lowest_bytes` to `highest_bytes`.

    `variant_cost` is what any variant but the first adds.
    """

    cheapest: Callable[[int], C]
    lowest_bytes: int
    highest_bytes: int
    negligible_cost: float = 0
    variant_cost: float = 0


@dataclass(frozen=True)
class Bias:
    """A measured peak over the model's, under this variant."""

    error: float = 1.0
    variant: int = 0


@dataclass(frozen=True)
class Trial(Generic[C]):
    candidate: C
    variant: int
    measurement: Measurement

    @property
    def bias(self) -> Bias:
        return Bias(max(self.measurement.temp_bytes, 1) / max(self.candidate.peak_bytes, 1), self.variant)


@dataclass(eq=False)
class Search(Generic[C]):
    """Finds the cheapest candidate that `measure` confirms, and measures none twice.

    Attributes:
        last_resorts: A few of the smallest candidates. The smallest of them as measured is the floor.
        second_opinion: Candidates that differ from `proposals` in ways that only the compiler can judge.
        near_the_floor: Candidates for a budget that the floor meets and none of `proposals` did.
        variants: How many each candidate has. `measure` takes a candidate and the number of one.
        improvements: How many more candidates to try once one has fitted.
        bias: What to expect of the first. It changes where the search starts, and never makes it fail.
    """

    measure: Callable[[C, int], Measurement]
    proposals: Callable[[], Proposals[C]]
    last_resorts: Callable[[], Iterable[C]]
    second_opinion: Callable[[], Proposals[C]] | None = None
    near_the_floor: Callable[[], Proposals[C]] | None = None
    variants: int = 1
    improvements: int = _MOST_PROBES
    bias: Bias = field(default_factory=Bias)
    _measured: dict[tuple[Hashable, int], Measurement] = field(default_factory=dict, init=False)

    def within(self, budget_bytes: int) -> Trial[C] | None:
        """The cheapest candidate found to fit. There is one for any budget that the floor fits."""
        for bias in dict.fromkeys((self.bias, Bias())):
            bracket = self._probed(_Bracket(self.proposals(), budget_bytes, error=bias.error), bias.variant)
            if bracket.best:
                break
        if self.second_opinion and bracket.missed_a_bargain:
            bracket = self._probed(_Bracket(self.second_opinion(), budget_bytes, bracket.best))
        if bracket.best is None and self.floor.measurement.fits(budget_bytes):
            proposals = self.near_the_floor or self.proposals
            bracket = self._probed(_Bracket(proposals(), budget_bytes, self.floor))
        return bracket.best

    @functools.cached_property
    def floor(self) -> Trial[C]:
        """It does not depend on any budget."""
        trials = (self._trial(each, n) for each in self.last_resorts() for n in range(self.variants))
        return min(trials, key=lambda trial: trial.measurement.size)

    def measured(self, candidate: C, variant: int = 0) -> Trial[C]:
        trial = self._trial(candidate, variant)
        # A peak far above the model's may come from the compiler's ordering, which the next variant changes.
        if variant + 1 < self.variants and not trial.measurement.fits(_SUSPICIOUS * candidate.peak_bytes):
            refused, size_bytes = (other := self._trial(candidate, variant + 1)).measurement.size
            if not refused and (False, _SUSPICIOUS * size_bytes) < trial.measurement.size:
                return other
        return trial

    def _trial(self, candidate: C, variant: int) -> Trial[C]:
        if (key := (candidate.steps, variant)) not in self._measured:
            self._measured[key] = self.measure(candidate, variant)
        return Trial(candidate, variant, self._measured[key])

    def _probed(self, bracket: _Bracket[C], variant: int = 0) -> _Bracket[C]:
        left = self.improvements
        for _ in range(_MOST_PROBES):
            left -= bracket.best is not None
            if left < 0 or (candidate := bracket.next_candidate()) is None:
                break
            if bracket.is_error_costly(trial := self._trial(candidate, variant)):
                trial = self.measured(candidate, variant)
            if trial.variant != variant:
                bracket.forget_misses()
            bracket.record(trial)
            variant = trial.variant
        return bracket


class _Bracket(Generic[C]):
    """The limits on the model's peak that are still worth trying for a budget."""

    def __init__(
        self, proposals: Proposals[C], budget: int, best: Trial[C] | None = None, error: float = 1.0
    ) -> None:
        self.best = best
        self._proposals, self._budget = proposals, budget
        self._low, self._high = proposals.lowest_bytes, proposals.highest_bytes
        self._limit = min(max(int(budget / error), self._low), self._high)
        self._misses: list[C] = []
        self._has_fitted = False

    @property
    def missed_a_bargain(self) -> bool:
        """Whether the closest miss was much cheaper than the best fit."""
        if self.best is None or not self._misses:
            return False
        return self._misses[-1].cost < _WORTH_A_SEARCH * self.best.candidate.cost

    def is_error_costly(self, trial: Trial[C]) -> bool:
        """Whether allowing for the model's error in this trial would cost more than another variant does."""
        proposals, limit = self._proposals, int(self._budget / trial.bias.error)
        if trial.measurement.refusal or limit < proposals.lowest_bytes:
            return True
        if limit >= min(self._budget, proposals.highest_bytes):
            return False
        exact = proposals.cheapest(min(self._budget, proposals.highest_bytes))
        return proposals.cheapest(limit).cost - exact.cost > proposals.variant_cost

    def next_candidate(self) -> C | None:
        while self._low <= self._high:
            candidate = self._proposals.cheapest(self._limit)
            if any(candidate.steps == miss.steps for miss in self._misses):  # the solver rounds
                lower = max(self._low, math.floor(self._limit / _NUDGE))
                self._high = self._limit = min(lower, self._limit - 1)
            elif self._is_worth_a_compile(safer := self._with_margin(candidate)):
                return safer
            else:
                self._low = self._limit + 1
                self._limit = min(self._high, math.ceil(_NUDGE * self._low))
        return None

    def _with_margin(self, candidate: C) -> C:
        """A smaller one, which is likelier to fit at once, if it costs next to nothing more."""
        for share in _MARGINS:
            other = self._proposals.cheapest(max(self._proposals.lowest_bytes, int(share * self._limit)))
            if other.cost - candidate.cost <= self._negligible(candidate):
                return other
        return candidate

    def _is_worth_a_compile(self, candidate: C) -> bool:
        if self.best is None:
            return True
        # The one that fitted may have given that much away for its margin, and so may this one.
        cost = self.best.candidate.cost
        return cost - candidate.cost > max(_LEAST_GAIN * cost, 2 * self._negligible(candidate))

    def _negligible(self, candidate: C) -> float:
        """What may be added to its cost. One that recomputes almost nothing should stay so."""
        least = self._proposals.negligible_cost / _MOST_STRICTER
        return min(self._proposals.negligible_cost, max(least, _MOST_LOSS * abs(candidate.cost)))

    def forget_misses(self) -> None:
        """They say nothing of another variant."""
        self._high, self._misses = self._proposals.highest_bytes, []

    def record(self, trial: Trial[C]) -> None:
        estimate, peak = trial.candidate.peak_bytes, trial.measurement.temp_bytes
        if trial.measurement.fits(self._budget):
            self.best, self._has_fitted = trial, True
            self._low = (self._high if peak >= _CLOSE_ENOUGH * self._budget else self._limit) + 1
        else:
            self._misses.append(trial.candidate)
            self._high = min(self._limit, estimate) - 1
        step = (self._budget - peak) * max(1, estimate / max(peak, 1))
        if trial is self.best:  # Beyond this, a candidate would need a far smaller error than this one had.
            self._high = min(self._high, int(_HOPEFUL * (estimate + step)))
        if trial.measurement.refusal:  # then nothing says by how much it missed
            step = -_RETREAT * estimate
        step = math.copysign(max(abs(step), (_NUDGE - 1) * estimate), step)
        start = min(estimate, self._limit) if step < 0 else estimate  # The solver rounds sizes down.
        guess = start + step
        if not self._has_fitted:  # press on harder each time, and reach the floor before the probes run out
            misses = len(self._misses)
            guess = start + step * 2 ** (misses - 1) if misses < _MOST_PROBES - 2 else 0
        elif self._misses and not self._low <= guess <= self._high:
            guess = (self._low + self._high) / 2
        self._limit = min(max(int(guess), self._low), self._high)
