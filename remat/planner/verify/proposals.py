"""A chain's solutions, as the candidates of a budget search."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from remat.planner.solver.chain import Chain, Solution, Solver
from remat.planner.verify.search import Proposals, Search
from remat.targets.measuring import Measurement

_NEGLIGIBLE = 0.004  # of the forward pass


def chain_search(
    chain: Chain,
    second_opinion: Callable[[], Chain],
    measure: Callable[[Solution, int], Measurement],
    variants: int,
) -> Search[Solution]:
    levelled, other = _levelled(chain), functools.cache(second_opinion)
    return Search(
        measure,
        lambda: _proposals(chain),
        lambda: map(_lowest, (chain, levelled)),
        second_opinion=lambda: _proposals(other()),
        near_the_floor=lambda: _proposals(levelled),
        variants=variants,
    )


def _proposals(chain: Chain) -> Proposals[Solution]:
    highest = chain.unplanned().peak_bytes
    solver: Solver | None = None

    def cheapest(limit_bytes: int) -> Solution:
        nonlocal solver
        if solver is None or limit_bytes > solver.top_bytes:  # a lower top gives finer levels
            solver = Solver(chain, min(highest, 2 * limit_bytes))
        solution = solver.best(limit_bytes)
        assert solution is not None, "a limit at or above the floor has a solution"
        return solution

    forward_cost = sum(link.options[0].forward_cost or 0 for link in chain.links)
    return Proposals(cheapest, chain.floor_bytes(), highest, _NEGLIGIBLE * forward_cost)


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
