"""Plans whose graph is first rewritten into nests of loops, for budgets that recomputation cannot meet.

Each *level* has its own limit on a value's size, which is a power of two, and so its own graph and chain. A
lower level needs less memory and more trips. One search ranges over the solutions of them all.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from remat.planner.options.chains import ChainBuilder
from remat.planner.options.masks import hidden_cost
from remat.planner.options.replays import with_traffic
from remat.planner.options.tiled import TiledBlock
from remat.planner.search.budgets import Bias, Proposals, Search, Trial
from remat.planner.search.proposals import as_by_hand, chain_search, lowest, proposals_of
from remat.planner.solver.chain import Chain, Solution
from remat.planner.solver.steps import Layout
from remat.planner.verify.measuring import GradientStep
from remat.targets.measuring import Measurement

HOPELESS = 2  # times the budget, for the least that the model gives
_LOWEST_POWER = 12
_LEAST_VALUES = 4  # of the largest size that a backward pass holds at once
_LEAST_GAIN = 0.8  # of a level's memory, for a lower one to be worth its trips
_PASSES = 4  # over a loop's tiles: forward, replayed, and two backward


@dataclass(frozen=True)
class Found:
    layout: Layout
    measurement: Measurement
    cost: int
    bias: Bias | None = None


@dataclass(frozen=True, eq=False)
class Level:
    """The plans for one form of a step's graph. With no `limit_bytes`, it is the graph as traced."""

    step: GradientStep
    judge: Callable[[Layout], Measurement]
    tile: bool
    offload: bool
    bias: Bias
    limit_bytes: int | None = None

    @property
    def block(self) -> TiledBlock:
        return self.step.block(self.tile, self.limit_bytes)

    @functools.cached_property
    def _chains(self) -> Callable[..., Chain]:
        builder = functools.partial(ChainBuilder, self.step.target.hardware, offload=self.offload)
        return functools.cache(lambda **options: builder(**options).chain(self.block))

    @property
    def chain(self) -> Chain:
        return self._chains()

    @functools.cached_property
    def least_bytes(self) -> int:
        """By the model."""
        return self.chain.floor_bytes()

    @functools.cached_property
    def forward_cost(self) -> int:
        return sum(with_traffic(self.block, op, self.step.target.hardware) for op in self.block.graph.ops)

    @functools.cached_property
    def surcharge(self) -> int:
        """What its loops cost beyond the graph as traced, before any recomputation. Skipping saves some."""
        hardware = self.step.target.hardware
        saved = self.skippable_cost if any(line.is_square for line in self.block.lines) else 0
        return -saved + _PASSES * sum(
            line.flops
            + line.trips * hardware.flops_per_loop_trip
            + line.reread_bytes * hardware.flops_per_byte
            for line in self.block.lines
        )

    @functools.cached_property
    def proposals(self) -> Proposals[Solution]:
        return self.search.proposals()

    @functools.cached_property
    def search(self) -> Search[Solution]:
        def measure(solution: Solution, variant: int) -> Measurement:
            return self.judge(self._layouts(solution)[variant])

        if self.limit_bytes:  # A lower level gains more than another order of ops or finer segments would.
            chain = self.chain
            return Search(
                measure, lambda: proposals_of(chain), lambda: [lowest(chain)], variants=self.variants
            )
        return chain_search(self.block, self._chains, measure, self.variants, self.fence_cost, self.bias)

    @property
    def variants(self) -> int:
        return len(self.step.layouts((), self.tile))

    @property
    def fence_cost(self) -> int:
        """What any variant but the first adds."""
        return round(self.step.target.hardware.fence_slowdown * self.forward_cost)

    @functools.cached_property
    def skippable_cost(self) -> int:
        """What nests would save by skipping the tiles that a mask hides."""
        return _PASSES * hidden_cost(self.step.block(self.tile), self.step.target.hardware)

    def within(self, budget_bytes: int) -> Found | None:
        return self.found(trial) if (trial := self.search.within(budget_bytes)) else None

    def by_hand(self) -> Found:
        """A checkpoint round each segment, as a user would write it."""
        steps = as_by_hand(self.block, self.chain.unplanned().steps)
        trial = self.search.measured(Solution(steps, self.forward_cost, 0, self.least_bytes, 0))
        return dataclasses.replace(self.found(trial), bias=None)  # The model has no figure for it.

    @property
    def floor(self) -> Found:
        return self.found(self.search.floor)

    def _layouts(self, solution: Solution) -> list[Layout]:
        return self.step.layouts(solution.steps, self.tile, self.limit_bytes)

    def found(self, trial: Trial[Solution]) -> Found:
        layout = self._layouts(trial.candidate)[trial.variant]
        cost = trial.candidate.cost + self.surcharge + bool(trial.variant) * self.fence_cost
        return Found(layout, trial.measurement, cost, trial.bias)


@dataclass(frozen=True)
class _Offer:
    """A solution at some level, as a candidate of a search."""

    level: Level
    solution: Solution

    @property
    def steps(self) -> Hashable:
        return self.level, self.solution.steps

    @property
    def cost(self) -> int:
        return self.solution.cost + self.level.surcharge

    @property
    def peak_bytes(self) -> int:
        return self.solution.peak_bytes


class Levels:
    """The levels below `top`, each made when it is first asked for."""

    def __init__(self, top: Level, bias: Bias) -> None:
        self._top, self._bias = top, bias
        self._at = functools.cache(lambda power: dataclasses.replace(top, limit_bytes=2**power))

    def within(self, budget_bytes: int, most_cost: float = math.inf) -> Found | None:
        if not (levels := list(self._descent(budget_bytes // _LEAST_VALUES, 1))):
            return None
        least = min(levels, key=lambda level: level.least_bytes)
        if least.least_bytes > HOPELESS * budget_bytes:
            return None

        def cheapest(limit_bytes: int) -> _Offer:
            fitting = (level for level in levels if level.least_bytes <= limit_bytes)
            offers = (_Offer(level, level.proposals.cheapest(limit_bytes)) for level in fitting)
            return min(offers, key=lambda offer: offer.cost)

        if cheapest(max(budget_bytes, least.least_bytes)).cost > most_cost:
            return None
        highest = max(level.proposals.highest_bytes for level in levels)
        negligible_cost = least.proposals.negligible_cost
        proposals = Proposals(cheapest, least.least_bytes, highest, negligible_cost, self._top.fence_cost)
        trial = Search(
            lambda offer, variant: offer.level.search.measure(offer.solution, variant),
            lambda: proposals,
            lambda: [_Offer(least, least.search.floor.candidate)],
            variants=least.variants,
            improvements=1 if math.isinf(most_cost) else 3,
            bias=self._bias,
        ).within(budget_bytes)
        if trial is None or trial.candidate.cost > most_cost:
            return None
        return trial.candidate.level.found(Trial(trial.candidate.solution, trial.variant, trial.measurement))

    @functools.cached_property
    def of_the_floor(self) -> Level | None:
        """None if loops gain little."""
        best = self._top
        for level in self._descent(self._top.least_bytes // _LEAST_VALUES, 2):
            best = level if level.least_bytes < _LEAST_GAIN * best.least_bytes else best
        return None if best is self._top else best

    def _descent(self, first_bytes: int, stride: int) -> Iterator[Level]:
        """The levels that have loops, until a limit that is a quarter of an earlier one gains little."""
        best: Level | None = None
        for power in range(max(first_bytes, 2**_LOWEST_POWER).bit_length() - 1, _LOWEST_POWER - 1, -stride):
            if (level := self._at(power)).block.lines:
                yield level
                if best is None or level.least_bytes < _LEAST_GAIN * best.least_bytes:
                    best, since = level, power
                elif power <= since - 2:
                    return
