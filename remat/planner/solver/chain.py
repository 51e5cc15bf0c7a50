"""One option for each segment of a chain, by dynamic programming over levels of memory (as Rotor does).

While a segment runs backward, memory holds what it and every earlier segment kept, its working set, and the
cotangents that pass it by. A *nest* of segments keeps only its inputs, and later pays to run forward again.
Nesting segments 0 to 2 of four gives this order, where ' marks a backward pass:

    forward    0 1 2 3
    backward           3' 0 1 2 2' 1' 0'
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from remat.planner.solver.options import Option
from remat.planner.solver.steps import Nest, Span, Steps

CostByLevel: TypeAlias = NDArray[np.float64]

_LEVELS = 4096


@dataclass(frozen=True)
class Link:
    """A segment of the chain. `entering` lists its inputs as (link that made it, bytes)."""

    start: int
    stop: int
    options: tuple[Option, ...]
    entering: tuple[tuple[int, int], ...] = ()
    passing_bytes: int = 0


@dataclass(frozen=True)
class Solution:
    steps: Steps
    cost: int
    kept_bytes: int
    peak_bytes: int
    working_bytes: int  # the largest that any one step needs beyond what it keeps


@dataclass(frozen=True)
class Pick:
    """The options for the links from `first` on. Two or more make a nest."""

    first: int
    options: tuple[Option, ...]

    @property
    def nested(self) -> bool:
        return len(self.options) > 1


@dataclass(frozen=True)
class Chain:
    """Links in execution order. As the body of a loop, it keeps everything once for each of `trips`."""

    links: tuple[Link, ...]
    trips: int = 1

    @property
    def longest_nest(self) -> int:
        """The best nests shrink one link at a time from about sqrt(2n), so longer ones gain little."""
        return min(len(self.links), max(8, 2 * math.isqrt(len(self.links))))

    @property
    def forward_cost(self) -> int:
        return sum(link.options[0].forward_cost or 0 for link in self.links)

    def nest_bytes(self, first: int, length: int) -> int:
        links = self.links[first : first + length]
        return sum(size for link in links for maker, size in link.entering if maker < first)

    def evaluate(self, picks: Sequence[Pick]) -> Solution:
        """The model's exact figures for `picks`, which cover the chain in order."""
        steps: list[Span | Nest] = []
        cost = held = peak = working = 0
        for pick in picks:
            links = self.links[pick.first : pick.first + len(pick.options)]
            spans = tuple(Span(k.start, k.stop, o.choice) for k, o in zip(links, pick.options, strict=True))
            steps.append(Nest(spans) if pick.nested else spans[0])
            inside = top = 0
            for link, option in zip(links, pick.options, strict=True):
                inside += option.kept_bytes
                top = max(top, inside + option.working_bytes + link.passing_bytes)
                cost += option.cost
            kept = self.nest_bytes(pick.first, len(links)) if pick.nested else inside
            if pick.nested:
                cost += sum(o.forward_cost or 0 for o in pick.options[:-1]) + pick.options[-1].refill_cost
            peak = max(peak, held + (self.trips - 1) * kept + top)
            working = max(working, top - kept)
            held += self.trips * kept
        return Solution(tuple(steps), cost, held, max(peak, held), working)

    def floor_bytes(self) -> int:
        """The lowest peak of any solution."""
        rest = [0.0] * (len(self.links) + 1)
        nests = np.zeros(0)  # the lowest peak inside a nest of each length that starts at the next link
        for first in reversed(range(len(self.links))):
            link = self.links[first]
            after = np.concatenate([[0.0], nests[: self.longest_nest - 1]])
            nests = np.full(len(after), np.inf)
            rest[first] = math.inf
            for option in link.options:
                work = option.working_bytes + link.passing_bytes
                rest[first] = min(rest[first], self.trips * option.kept_bytes + max(work, rest[first + 1]))
                if option.forward_cost is not None:
                    nests = np.minimum(nests, option.kept_bytes + np.maximum(work, after))
            for length, inside in enumerate(nests[1:], start=2):
                kept = self.nest_bytes(first, length)
                later = kept + rest[first + length]
                rest[first] = min(rest[first], (self.trips - 1) * kept + max(inside, later))
        return int(rest[0])

    def unplanned(self) -> Solution:
        """The cheapest option of every link."""
        return self.evaluate([Pick(i, link.options[:1]) for i, link in enumerate(self.links)])


class Solver:
    """The cheapest solution for every limit up to `top_bytes`, with sizes rounded down to 1/4096 of it."""

    def __init__(self, chain: Chain, top_bytes: int) -> None:
        self.chain = chain
        self.top_bytes = top_bytes
        self._unit = max(1, -(-top_bytes // _LEVELS))
        self._width = top_bytes // self._unit + 1
        self._rest = [np.zeros(self._width)] * (len(chain.links) + 1)
        self._nest_length: list[NDArray[np.int16]] = [np.zeros(0, np.int16)] * len(chain.links)
        nests = np.zeros((0, self._width))
        for first in reversed(range(len(chain.links))):
            nests = self._nests(first, nests[: chain.longest_nest - 1])
            ways = np.stack([self._flat(first).min(axis=0), *self._nested(first, nests)])
            self._rest[first] = ways.min(axis=0)
            chosen = ways.argmin(axis=0)
            self._nest_length[first] = np.where(chosen, chosen + 1, 0).astype(np.int16)

    def best(self, limit_bytes: int) -> Solution | None:
        level = min(limit_bytes, self.top_bytes) // self._unit
        if level < 0 or math.isinf(self._rest[0][level]):
            return None
        # Of equally cheap solutions, take the one that needs the least.
        return self.chain.evaluate(list(self._picks(int(np.argmax(self._rest[0] <= self._rest[0][level])))))

    def limits(self, count: int) -> list[int]:
        """Up to `count` limits with different solutions, spread evenly in ratio, lowest first."""
        costs = self._rest[0]
        steps = np.flatnonzero(costs < np.concatenate([[np.inf], costs[:-1]]))
        if len(steps) > count:
            wanted = np.geomspace(steps[0] + 1, steps[-1] + 1, count).round() - 1
            steps = np.unique(steps[np.searchsorted(steps, wanted, side="right") - 1])
        return [int(level) * self._unit for level in steps]

    def _picks(self, level: int) -> Iterator[Pick]:
        chain, first = self.chain, 0
        while first < len(chain.links):
            if length := int(self._nest_length[first][level]):
                kept = chain.nest_bytes(first, length)
                inside = level - self._levels((chain.trips - 1) * kept)
                yield Pick(first, tuple(self._inside(first, length, inside)))
            else:
                option = chain.links[first].options[int(self._flat(first)[:, level].argmin())]
                kept = option.kept_bytes
                yield Pick(first, (option,))
            level -= self._levels(chain.trips * kept)
            first += length or 1

    def _inside(self, first: int, length: int, level: int) -> Iterator[Option]:
        """The options within one nest. Its tables are built again, as keeping all would take gigabytes."""
        tables: list[tuple[list[Option], CostByLevel]] = []
        after = np.zeros(self._width)
        for link in reversed(self.chain.links[first : first + length]):
            options = [option for option in link.options if option.forward_cost is not None]
            rerun = [option.forward_cost or 0 if tables else option.refill_cost for option in options]
            table = np.stack([self._then(link, o, 1, after) + r for o, r in zip(options, rerun, strict=True)])
            tables.append((options, table))
            after = table.min(axis=0)
        for options, table in reversed(tables):
            yield (option := options[int(table[:, level].argmin())])
            level -= self._levels(option.kept_bytes)

    def _flat(self, first: int) -> CostByLevel:
        """By option and level, the cost from `first` to the end if that link starts no nest."""
        link = self.chain.links[first]
        return np.stack([self._then(link, o, self.chain.trips, self._rest[first + 1]) for o in link.options])

    def _nested(self, first: int, nests: CostByLevel) -> Iterator[CostByLevel]:
        """For each length and by level, the cost from `first` to the end if a nest starts there."""
        trips = self.chain.trips
        for length, inside in enumerate(nests[1:], start=2):
            kept = self.chain.nest_bytes(first, length)
            later = self._shifted(self._rest[first + length], trips * kept)
            yield self._shifted(inside, (trips - 1) * kept) + later

    def _nests(self, first: int, shorter: CostByLevel) -> CostByLevel:
        """By length and level, the cost inside a nest that starts at `first`."""
        link = self.chain.links[first]
        after = np.concatenate([np.zeros((1, self._width)), shorter])
        best = np.full(after.shape, np.inf)
        for option in link.options:
            kept = self._levels(option.kept_bytes)
            least = self._levels(option.kept_bytes + option.working_bytes + link.passing_bytes)
            if option.forward_cost is not None and least < self._width:
                own = np.full((len(after), 1), float(option.cost + option.forward_cost))
                own[0] = option.cost + option.refill_cost
                np.minimum(
                    best[:, least:], after[:, least - kept : self._width - kept] + own, out=best[:, least:]
                )
        return best

    def _then(self, link: Link, option: Option, trips: int, after: CostByLevel) -> CostByLevel:
        kept = trips * option.kept_bytes
        costs = self._shifted(after, kept) + option.cost
        costs[: self._levels(kept + option.working_bytes + link.passing_bytes)] = np.inf
        return costs

    def _shifted(self, costs: CostByLevel, held_bytes: int) -> CostByLevel:
        held = min(self._levels(held_bytes), self._width)
        return np.concatenate([np.full(held, np.inf), costs[: self._width - held]])

    def _levels(self, size_bytes: int) -> int:
        return size_bytes // self._unit
