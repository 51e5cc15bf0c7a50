"""How many carries a loop's backward pass holds, and how many steps it repeats. Imports no JAX.

A nested scan of widths (a, b, c) runs a * b * c steps, holds a + b + c carries, and repeats every step
once per level. Below what nesting reaches, Griewank's binomial schedule repeats the fewest steps possible
(Griewank and Walther, "Algorithm 799: revolve", 2000).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

# Past six levels, nesting repeats more steps than the binomial schedule and compiles more code.
DEPTHS = range(1, 7)

# A while loop passes over up to this many idle iterations at each level.
_WIDEST_WHILE = 64


@dataclass(frozen=True)
class NestedScans:
    """Nested scans that run one after another, each given by its widths, outermost first."""

    pieces: tuple[tuple[int, ...], ...]

    @property
    def depth(self) -> int:
        return len(self.pieces[0])

    @property
    def carries_kept(self) -> int:
        return sum(widths[0] for widths in self.pieces)

    @property
    def carries_held(self) -> int:
        kept = itertools.accumulate(widths[0] for widths in self.pieces)
        return max(outer + sum(widths[1:]) for outer, widths in zip(kept, self.pieces, strict=True))


@dataclass(frozen=True)
class LoopOption:
    """What `scan(..., checkpoints=checkpoints)` costs. Every derivative mode works with it."""

    checkpoints: int
    carries_kept: int  # from the forward pass until the backward pass begins
    carries_held: int  # at the backward pass's peak, besides the few that any loop works on
    bodies_held: int  # steps whose full residuals are live at once
    replays: int  # extra forward passes over the whole loop


def loop_options(length: int) -> tuple[LoopOption, ...]:
    """The nested scans worth choosing between, from the fewest replays to the fewest carries.

    >>> [(option.carries_held, option.replays) for option in loop_options(4096)]
    [(4096, 1), (128, 2), (48, 3), (32, 4), (26, 5), (24, 6)]
    """
    options: list[LoopOption] = []
    for depth in DEPTHS:
        checkpoints = max(2, min(candidate.carries_held for candidate in _nests(length, depth)))
        if not options or checkpoints < options[-1].checkpoints:
            chosen = nest(length, checkpoints)
            assert chosen is not None
            options.append(LoopOption(checkpoints, chosen.carries_kept, chosen.carries_held, 1, chosen.depth))
    return tuple(options)


def default_checkpoints(length: int) -> int:
    """About 2 * sqrt(length), with room to prefer widths that divide the length."""
    return max(2, math.ceil(2.1 * math.sqrt(length)) + 1)


def nest(length: int, checkpoints: int) -> NestedScans | None:
    """The nest with the fewest replays, then the least code, that holds at most `checkpoints` carries.

    >>> nest(4096, 128).pieces, nest(13, 8).pieces, nest(4096, 12)
    (((64, 64),), ((4, 3), (1,)), None)
    """
    for depth in DEPTHS:
        if fitting := [each for each in _nests(length, depth) if each.carries_held <= checkpoints]:
            return min(fitting, key=lambda each: (sum(map(len, each.pieces)), each.carries_held))
    return None


@functools.lru_cache(maxsize=256)
def _nests(length: int, depth: int) -> tuple[NestedScans, ...]:
    """Nests of nearly equal widths. What the first piece leaves goes to ever shallower ones."""
    if length < 2**depth:
        return (NestedScans(((length,),)),)
    root = round(length ** (1 / depth))
    spread = max(2, min(root // 3, 64)) if depth == 2 else 2
    widths = range(max(2, root - spread), root + spread + 1)
    inner = itertools.combinations_with_replacement(widths, depth - 1)
    return tuple(NestedScans(tuple(_pieces(length, each))) for each in inner if math.prod(each) <= length)


def _pieces(length: int, inner: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    for level in range(len(inner) + 1):
        blocks, length = divmod(length, math.prod(inner[level:]))
        if blocks:
            yield blocks, *inner[level:]


def while_nests(max_steps: int) -> list[tuple[int, ...]]:
    """Widths that cover `max_steps` with few idle iterations, shallowest first.

    >>> while_nests(1000)[:2]
    [(31, 33), (10, 10, 10)]
    """
    covers = (_cover(max_steps, depth) for depth in DEPTHS)
    return [widths for widths in covers if max(widths) <= _WIDEST_WHILE]


def _cover(steps: int, depth: int) -> tuple[int, ...]:
    if depth == 1 or steps <= 3:
        return (steps,)
    width = max(2, int(steps ** (1 / depth) + 1e-9))
    return width, *_cover(-(-steps // width), depth - 1)


def reach_table(steps: int, checkpoints: int) -> list[list[int]]:
    """Row c, column r: the most steps that c checkpoints reverse if none runs more than r times.

    That is C(c + r, r), capped at `steps`. There are enough columns for every row from 2 on.

    >>> reach_table(9, 2)
    [[1, 1, 1, 1], [1, 2, 3, 4], [1, 3, 6, 9]]
    """
    columns = next(r for r in itertools.count(2) if math.comb(r + 1, 2) >= steps)
    table = [[1] * columns]
    for _ in range(checkpoints):
        table.append([min(total, steps) for total in itertools.accumulate(table[-1])])
    return table
