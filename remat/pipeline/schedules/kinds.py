"""The published schedules. Each only lists one rank's actions; timing is the simulator's job."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remat.pipeline.schedules.actions import Action
from remat.pipeline.schedules.arguments import check_size, count


class ScheduleSize(NamedTuple):
    ranks: int
    chunks: int
    microbatches: int


@dataclass(frozen=True)
class ScheduleKind:
    """A rule for one rank's row, and the stages per rank that it needs (None for any number)."""

    row: Callable[[ScheduleSize, int], Iterator[Action]]
    chunks: int | None


def build(kind: str, ranks: int, microbatches: int, chunks: int | None) -> Iterator[tuple[Action, ...]]:
    rule = _look_up(kind)
    chunks = (rule.chunks or 2) if chunks is None else count(chunks, "chunks")
    if rule.chunks not in (None, chunks):
        raise ValueError(
            f"{kind!r} puts {rule.chunks} stage{'s' * (rule.chunks != 1)} on each rank, but chunks={chunks}. "
            f"Leave chunks out, or use one of: {', '.join(kinds_for(chunks))}."
        )
    shape = ScheduleSize(count(ranks, "ranks"), chunks, count(microbatches, "microbatches"))
    check_size(shape.ranks * shape.chunks, shape.microbatches)
    return (tuple(rule.row(shape, rank)) for rank in range(shape.ranks))


def kinds_for(chunks: int) -> list[str]:
    return [name for name, kind in KINDS.items() if kind.chunks in (None, chunks)]


def _look_up(kind: str) -> ScheduleKind:
    if not isinstance(kind, str):
        raise TypeError(f"A schedule's kind is a string, not {kind!r}. The kinds are: {', '.join(KINDS)}.")
    if kind not in KINDS:
        close = difflib.get_close_matches(kind.lower(), KINDS, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"There is no schedule called {kind!r}.{hint} The kinds are: {', '.join(KINDS)}.")
    return KINDS[kind]


# Looped schedules put stage `s` on rank `s % ranks`. They differ in how far forwards run ahead of
# backwards, and in how far weight gradients trail them.


def _breadth_first(shape: ScheduleSize, rank: int) -> Iterator[Action]:
    return _looped(shape, rank, [range(shape.microbatches)], lead=shape.chunks * shape.microbatches)


def _depth_first(slope: int, lag_slope: int | None = None) -> Callable[[ScheduleSize, int], Iterator[Action]]:
    """Each rank runs `slope` more forwards ahead than the next, and puts off `lag_slope` fewer W's."""

    def row(shape: ScheduleSize, rank: int) -> Iterator[Action]:
        rounds = _rounds(shape)
        lead = (shape.chunks - 1) * len(rounds[0]) + slope * (shape.ranks - 1 - rank) + 1
        # A W is put off only while there is a forward to run in its place.
        spare = max(0, shape.chunks * shape.microbatches - lead)
        return _looped(shape, rank, rounds, lead, None if lag_slope is None else min(lag_slope * rank, spare))

    return row


def _rounds(shape: ScheduleSize) -> list[range]:
    """Near-equal groups of microbatches, longest first, each long enough to keep every rank busy."""
    number = max(1, shape.microbatches // shape.ranks)
    size, longer = divmod(shape.microbatches, number)
    edges = [index * size + min(index, longer) for index in range(number + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _looped(
    shape: ScheduleSize, rank: int, rounds: Sequence[range], lead: int, lag: int | None = None
) -> Iterator[Action]:
    """`lead` forwards, then backwards and forwards in turn. W's trail their I's by `lag`, if given."""
    stages = range(rank, shape.ranks * shape.chunks, shape.ranks)

    def sweep(kind: str, order: range) -> Iterator[Action]:
        return (Action(stage, kind, index) for group in rounds for stage in order for index in group)

    forwards, weights = sweep("F", stages), sweep("W", stages[::-1])
    yield from itertools.islice(forwards, lead)
    for done, backward in enumerate(sweep("B" if lag is None else "I", stages[::-1])):
        yield backward
        if lag is not None and done >= lag:
            yield next(weights)
        yield from itertools.islice(forwards, 1)
    if lag is not None:
        yield from weights


# V schedules run down the ranks and back up, so the first rank also has the last stage. A row is a list
# of phases, each a motif and how often it repeats. Lower case is the stage on the way down, upper case
# the one on the way up, and "*" is the oldest weight gradient that either still owes.


def _zero_bubble_v(shape: ScheduleSize, rank: int) -> Iterator[Action]:
    """Qi et al., "Zero Bubble Pipeline Parallelism", section 6."""
    below = shape.ranks - rank
    full = max(shape.microbatches, 2 * shape.ranks - 1)
    warm_up = [("f", 2 * below - 1), ("Ff", rank), ("FIW", below)]
    steady = [("fiwFIW", full - shape.ranks)]
    cool_down = [("iI", rank), ("iw", below), ("W", rank), ("w", rank)]
    return _unrolled(shape, rank, [*warm_up, *steady, *cool_down])


def _dualpipe_v(shape: ScheduleSize, rank: int) -> Iterator[Action]:
    """DeepSeek's DualPipe, folded in half. Its overlapped pairs run as a forward and then a backward."""
    below = shape.ranks - 1 - rank
    full = max(shape.microbatches, 2 * shape.ranks)
    warm_up = [("f", 2 * below), ("fF", rank + 1), ("IWF", below)]
    steady = [("fBFb", full - shape.ranks - below), ("BFb", below)]
    # The later half of the remaining backwards is split, to leave W's that fill the last bubbles.
    half, odd = divmod(rank + 1, 2)
    cool_down = [("Bb", half), ("Bi", odd), ("Ii", half), ("*i", below), ("*", rank + 1)]
    return _unrolled(shape, rank, [*warm_up, *steady, *cool_down])


def _unrolled(shape: ScheduleSize, rank: int, phases: Sequence[tuple[str, int]]) -> Iterator[Action]:
    """Number the phases' actions. With too few microbatches to fill them, the surplus ones drop out."""
    down, up = rank, 2 * shape.ranks - 1 - rank
    numbers = {(s, forward): iter(range(shape.microbatches)) for s in (down, up) for forward in (True, False)}
    owed: list[Action] = []

    def once(motif: str) -> Iterator[Action]:
        for letter in motif:
            stage, kind = (up if letter.isupper() else down), letter.upper()
            if kind in "W*":
                if debt := next((debt for debt in owed if kind == "*" or debt.stage == stage), None):
                    owed.remove(debt)
                    yield debt
            elif (microbatch := next(numbers[stage, kind == "F"], None)) is not None:
                if kind == "I":
                    owed.append(Action(stage, "W", microbatch))
                yield Action(stage, kind, microbatch)

    for motif, repeats in phases:
        # A motif that gives nothing is spent, so the time follows the row's length and not the ranks.
        for actions in itertools.takewhile(bool, ([*once(motif)] for _ in range(repeats))):
            yield from actions


KINDS = {
    "gpipe": ScheduleKind(_breadth_first, chunks=1),
    "1f1b": ScheduleKind(_depth_first(slope=1), chunks=1),
    "interleaved": ScheduleKind(_depth_first(slope=2), chunks=None),
    "looped-bfs": ScheduleKind(_breadth_first, chunks=None),
    "zb-h1": ScheduleKind(_depth_first(slope=1, lag_slope=1), chunks=1),
    "zb-h2": ScheduleKind(_depth_first(slope=2, lag_slope=2), chunks=1),
    "interleaved-zb": ScheduleKind(_depth_first(slope=1, lag_slope=1), chunks=None),
    "zb-v": ScheduleKind(_zero_bubble_v, chunks=2),
    "dualpipe-v": ScheduleKind(_dualpipe_v, chunks=2),
}
