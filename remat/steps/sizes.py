"""The largest size that fits, from few measurements.

Memory is nearly a straight line in a batch's size, so each guess is where the line through two measurements
meets the limit. While guesses keep falling on one side of it, as at a kink or a jump, the steps grow until
they halve the range.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from remat.steps.searching import StepSearch

_MOST_GROWTH = 64
_LARGEST = 2**40
_CLOSE_ENOUGH = 0.01  # of the size. Within that, memory goes up and down with how well the size divides.
_APART = 0.04  # of the size
_EXACT_TRIES = 5  # which a straight line needs


def largest_count(search: Callable[[int], StepSearch]) -> int:
    """An `n` for which the search finds remedies where that for a size just above finds none, or else 0.

    One last resort, at one compilation for each size, finds the edge. Only beyond it are others tried.
    """
    limit = search(1).limits.memory_bytes

    def likely(n: int) -> float:
        return search(n).size(search(n).likeliest)

    def least(n: int) -> float:
        if (size := likely(n)) <= limit or (size := search(n).size(search(n).floor)) <= limit:
            return size
        # Knowing those misses, this search passes over most candidates. A call will not know them.
        found = search(n).cheapest and search(n).afresh().cheapest
        return search(n).size(found) if found else size

    fitting, beyond = edge(likely, limit)
    return edge(least, limit, beyond, fitting, exact_tries=0)[0]


def edge(
    size_of: Callable[[int], float],
    limit: int,
    start: int = 1,
    fitting: int = 0,
    exact_tries: int = _EXACT_TRIES,
) -> tuple[int, int]:
    """An `n` whose size is within `limit`, or else 0, and a larger one whose size is not.

    That is the next, or after `exact_tries` one that is close enough. A size may be infinite, if it cannot
    be measured. `fitting` is known to fit, and `start` is the first guess.

    >>> asked = []
    >>> edge(lambda n: asked.append(n) or 1000 + 7 * n, limit=50_000), len(asked)
    ((7000, 7001), 5)
    """
    sizes: dict[int, float] = {}
    low, high, guess = fitting, math.inf, start
    fits, run = True, 0  # the last guess, and how many in a row fell on its side
    while True:
        if guess > _LARGEST:
            raise ValueError(
                f"Even make_args({low}) fits, so memory does not seem to grow with its argument."
            )
        sizes[guess] = size_of(guess)
        had_fitted, fits = fits, sizes[guess] <= limit
        low, high = (guess, high) if fits else (low, guess)
        run = run + 1 if fits == had_fitted else 1
        grain = max(1, int(_CLOSE_ENOUGH * low) * (len(sizes) >= exact_tries))
        if high - low <= grain:
            return low, int(high)
        crossing, middle = _crossing(sizes, limit), (low + high) / 2
        if high == math.inf:
            least = low + grain * 4 ** max(0, run - 4)
            guess = int(min(max(crossing or math.inf, least), _MOST_GROWTH * low))
        elif crossing is None or not (1 - _APART) * low <= crossing <= (1 + _APART) * high:
            guess = int(middle)
        else:
            stride = grain if run < 2 else max(grain, _CLOSE_ENOUGH * guess) * 3 ** (run - 2)
            lowest = min(low + stride, middle) if fits else low + 1
            highest = high - 1 if fits else max(high - stride, middle)
            guess = int(max(min(crossing, highest), lowest))


def _crossing(sizes: dict[int, float], limit: int) -> float | None:
    """Where the line from the size nearest to `limit` meets it. With no other size, the line starts at zero.

    Its slope comes from the next nearest, unless that is so close that the slope would be noise.
    """
    points = sorted(((n, s) for n, s in sizes.items() if s < math.inf), key=lambda p: abs(p[1] - limit))
    a, at_a = points[0] if points else (0, 0)
    b, at_b = next(((n, s) for n, s in points if s != at_a and abs(n - a) > _APART * a), (0, 0))
    return a + (limit - at_a) * (a - b) / (at_a - at_b) if (a - b) * (at_a - at_b) > 0 else None
