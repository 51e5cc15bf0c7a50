"""The largest size that fits, from few measurements.

Memory is nearly a straight line in a batch's size, so each guess is where the line through two measurements
meets the limit. Where guesses stop gaining, as at a kink or a jump, every other one halves the range.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from remat.steps.searching import StepSearch

_MOST_GROWTH = 64
_LARGEST = 2**40


def largest_count(search: Callable[[int], StepSearch]) -> int:
    """An `n` for which the search finds remedies where that for `n + 1` finds none, or else 0.

    One last resort, at one compilation for each size, finds the edge. Only there are all the others tried.
    """
    limit = search(1).limits.memory_bytes

    def under(number: int) -> Callable[[int], float]:
        return lambda n: search(n).size(search(n).last_resorts[: number + 1][-1])

    def least(n: int) -> float:
        return search(n).size(search(n).cheapest or search(n).floor)

    count = largest_fitting(under(sys.maxsize), limit)
    if (beyond := search(count + 1)).fits(beyond.floor):
        count = largest_fitting(under(beyond.last_resorts.index(beyond.floor)), limit, count + 1, count)
    return largest_fitting(least, limit, count + 1, count)


def largest_fitting(size_of: Callable[[int], float], limit: int, start: int = 1, fitting: int = 0) -> int:
    """An `n` whose size is within `limit` where that of `n + 1` is not, or 0 if not even that of 1 is.

    A size may be infinite, if it cannot be measured. `fitting` is known to fit, and `start` is the first
    guess.

    >>> asked = []
    >>> largest_fitting(lambda n: asked.append(n) or 1000 + 7 * n, limit=50_000), len(asked)
    (7000, 5)
    """
    sizes: dict[int, float] = {}
    low, high, guess = fitting, math.inf, start
    widths: list[float] = []
    while high - low > 1:
        if guess > _LARGEST:
            raise ValueError(
                f"Even make_args({low}) fits, so memory does not seem to grow with its argument."
            )
        sizes[guess] = size_of(guess)
        low, high = (guess, high) if sizes[guess] <= limit else (low, guess)
        widths.append(high - low)
        crossing = _crossing(sizes, limit)
        if high == math.inf:
            # After a guess that fell short, press on harder each time.
            least = low + 4 ** max(0, len(widths) - 4)
            guess = int(min(max(crossing or math.inf, least), _MOST_GROWTH * low))
        elif (
            crossing is None
            or not low <= crossing <= high
            or (len(widths) > 3 and 2 * widths[-1] > widths[-4])
        ):
            guess = int((low + high) // 2)
        else:
            guess = int(min(max(crossing, low + 1), high - 1))
    return low


def _crossing(sizes: dict[int, float], limit: int) -> float | None:
    """Where the line through the two sizes nearest to `limit` meets it. With one, the line starts at zero."""
    points = sorted(((n, s) for n, s in sizes.items() if s < math.inf), key=lambda p: abs(p[1] - limit))
    a, at_a = points[0] if points else (0, 0)
    b, at_b = next((point for point in points if point[1] != at_a), (0, 0))
    return a + (limit - at_a) * (a - b) / (at_a - at_b) if (a - b) * (at_a - at_b) > 0 else None
