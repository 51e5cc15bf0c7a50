"""Where to cut a chain so that ranks get equal work and little crosses between them. Imports no JAX.

Two passes of dynamic programming over the stages. The first finds how fast the slowest stage can be. The
second picks, among the cuts that come within 3% of that, the evenest and narrowest.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# The work that a stage adds to its own, if it runs from each of some places (the rows) to each other.
Surcharge = Callable[[int, Sequence[int]], Floats]

# The slowest stage may be this much slower than it has to be, for the sake of narrower cuts.
_SLACK = 1.03
# A cut of the median width costs as much as moving a sixth of one stage's work to its neighbour.
_WIDTH_PRICE = 0.05
_EMPTY_PRICE = 0.2
_MOST_PLACES = 1024
_ROUNDS = 8


def balance(
    work: Sequence[float],
    widths: Sequence[float],
    placement: Sequence[int],
    surcharge: Surcharge | None = None,
) -> list[int]:
    """For each boundary between stages, the place at which to cut.

    `work[i]` is done before place `i`, and `widths[i]` bytes cross it. The first and last places are the
    ends of the chain. Stage `s` runs on rank `placement[s]`.

    >>> balance([0, 1, 2, 3, 4, 8], [0, 1, 1, 1, 1, 0], placement=[0, 1, 2])
    [2, 4]
    """
    stages = len(placement)
    places = _thinned(work, widths, max(_MOST_PLACES, 4 * stages))
    scale = stages / (work[-1] or 1)
    done = np.array([work[place] for place in places]) * scale
    is_forward = np.arange(len(done))[:, None] <= np.arange(len(done))
    plain = np.where(is_forward, done - done[:, None], np.inf)

    def share(stage: int) -> Floats:
        """Of a stage that runs from the row to the column."""
        return plain + scale * surcharge(stage, places) if surcharge else plain

    prices = _WIDTH_PRICE * np.array([widths[place] for place in places]) / (float(np.median(widths)) or 1)
    # Where a rank has several stages, each is handicapped by the work that the others got so far.
    handicaps = np.zeros(stages)
    found = []
    for attempt in range(_ROUNDS if len(set(placement)) < stages else 1):
        edges = _best_edges(share, prices, handicaps)
        shares = np.array([share(stage)[span] for stage, span in enumerate(itertools.pairwise(edges))])
        loads = np.bincount(placement, shares)
        found.append((loads.max(), edges))
        handicaps += (loads[list(placement)] - shares - handicaps) / (attempt + 2)
    least = min(load for load, _ in found)
    return [places[edge] for edge in next(edges for load, edges in found if load <= least * _SLACK)[1:-1]]


def _thinned(work: Sequence[float], widths: Sequence[float], most: int) -> list[int]:
    """Both ends, and the narrowest place in each of `most` equal stretches of work."""
    if len(work) <= most:
        return list(range(len(work)))
    stretches = itertools.groupby(range(1, len(work) - 1), lambda i: int(most * work[i] / (work[-1] or 1)))
    return [0, *(min(stretch, key=widths.__getitem__) for _, stretch in stretches), len(work) - 1]


def _best_edges(share: Callable[[int], Floats], prices: Floats, handicaps: Floats) -> list[int]:
    """Find how fast the slowest stage can be, and then the evenest, narrowest cuts that keep near that."""
    count = len(prices)
    start = np.where(np.arange(count) == 0, 0, np.inf)

    slowest = start
    for stage, handicap in enumerate(handicaps):
        slowest = np.maximum(slowest[:, None], share(stage) + handicap).min(axis=0)
    limit = slowest[-1] * _SLACK + 1e-9

    empty = _EMPTY_PRICE * np.eye(count)
    cost, choices = start, []
    for stage, handicap in enumerate(handicaps):
        load = share(stage) + handicap
        totals = (cost + prices)[:, None] + np.where(load <= limit, load**2 + empty, np.inf)
        choices.append(totals.argmin(axis=0))
        cost = totals.min(axis=0)
    edges = [count - 1]
    for choice in reversed(choices):
        edges.append(int(choice[edges[-1]]))
    return edges[::-1]
