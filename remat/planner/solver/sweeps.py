"""A chain's solutions across all limits, for callers that choose among them later."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from remat.planner.solver.chain import Chain, Link, Solution, Solver

_LEAST_BODY_SOLUTIONS = 48
_BODY_EFFORT = 768  # solutions times segments
_CAP_RATIO = 1.15
_MOST_CAPS = 12


def solutions(chain: Chain, count: int) -> list[Solution]:
    """Up to about `count` solutions, from the cheapest down to the floor."""
    found = [chain.unplanned()]
    floor = chain.floor_bytes()
    # A second, finer table covers the low end, where the first one's levels are too coarse.
    for top in dict.fromkeys((found[0].peak_bytes, min(found[0].peak_bytes, 4 * floor))):
        solver = Solver(chain, top)
        found += filter(None, map(solver.best, reversed(solver.limits(count // 2))))
    return _distinct(found)


def body_solutions(chain: Chain) -> list[Solution]:
    """Solutions for the body of a scan, cond or call. One serves every trip, so short bodies get many.

    In a loop, a segment's working set sits on top of what the later segments keep too, for the other trips.
    The solver does not see that, so it also runs under a range of caps on working memory.
    """
    count = max(_LEAST_BODY_SOLUTIONS, _BODY_EFFORT // (1 + len(chain.links)))
    capped = _capped(chain) if chain.trips > 1 and len(chain.links) > 1 else ()
    return _distinct([*solutions(chain, count), *(s for each in capped for s in solutions(each, count // 4))])


def _capped(chain: Chain) -> Iterator[Chain]:
    def within(link: Link, cap: int) -> Link:
        return dataclasses.replace(link, options=tuple(o for o in link.options if o.working_bytes <= cap))

    least = max(min(option.working_bytes for option in link.options) for link in chain.links)
    sizes = sorted({option.working_bytes for link in chain.links for option in link.options})
    caps: list[int] = []
    for size in reversed(sizes[:-1]):
        if size >= least and (not caps or size * _CAP_RATIO < caps[-1]):
            caps.append(size)
    for cap in caps[:: -(-len(caps) // _MOST_CAPS) or 1]:
        yield Chain(tuple(within(link, cap) for link in chain.links), chain.trips)


def _distinct(found: Iterable[Solution]) -> list[Solution]:
    return sorted(
        {solution.steps: solution for solution in found}.values(), key=lambda s: (s.cost, -s.peak_bytes)
    )
