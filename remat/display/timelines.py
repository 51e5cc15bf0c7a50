"""Lanes of labelled bars over time, as text and as HTML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remat.display.tables import escape, printable

# Pale enough to carry black labels, on a light page or a dark one. Each has a second, deeper shade.
_COLOURS = (("#a6cdf0", "#6fa8dc"), ("#f9cb9c", "#f0a04b"), ("#b6e0b0", "#7cc074"), ("#d9c8ee", "#b29ad8"))
_LANE_PIXELS = 22
_CHARACTER_PIXELS = 7


class Bar(NamedTuple):
    lane: int
    start: float
    end: float
    label: str
    group: int
    deep: bool = False

    @property
    def colour(self) -> str:
        return _colour(self.group, self.deep)


@dataclass(frozen=True)
class Timeline:
    """Bars that do not overlap within a lane. A bar's `group` indexes `groups`, and picks its colour."""

    title: str
    lanes: Sequence[str]
    groups: Sequence[str]
    bars: Sequence[Bar]

    @property
    def end(self) -> float:
        return max((bar.end for bar in self.bars), default=0)

    @property
    def legend(self) -> dict[str, str]:
        """The colour of each group that has a bar."""
        return {self.groups[group]: _colour(group) for group in sorted({bar.group for bar in self.bars})}


def _colour(group: int, deep: bool = False) -> str:
    return _COLOURS[group % len(_COLOURS)][deep]


def to_text(timeline: Timeline, *, width: int) -> str:
    """One column per unit of time, in blocks at most `width` wide. Dots are idle, and dashes continue a bar.

    >>> bars = [Bar(0, 0, 1, "F0", 0), Bar(1, 1, 3, "B0", 1)]
    >>> print(to_text(Timeline("Step", ["a", "b"], [], bars), width=80))
    Step
    a  F0 .. ..
    b  .. B0 --
    """
    size = max((len(printable(bar.label)) for bar in timeline.bars), default=1)
    grid = [["." * size] * round(timeline.end) for _ in timeline.lanes]
    for bar in timeline.bars:
        for tick in range(first := round(bar.start), round(bar.end)):
            grid[bar.lane][tick] = printable(bar.label).ljust(size) if tick == first else "-" * size
    names = [printable(lane) for lane in timeline.lanes]
    margin = max(map(len, names), default=0) + 2
    step = max(1, (width - margin + 1) // (size + 1))
    blocks = (
        "\n".join(
            (name.ljust(margin) + " ".join(cells[first : first + step])).rstrip()
            for name, cells in zip(names, grid, strict=True)
        )
        for first in range(0, round(timeline.end), step)
    )
    return printable(timeline.title) + "\n" + "\n\n".join(blocks)


def to_html(timeline: Timeline) -> str:
    """An inline SVG that scrolls sideways, at a scale where a unit of time holds the longest label."""
    unit = _CHARACTER_PIXELS * (1 + max((len(bar.label) for bar in timeline.bars), default=1))
    margin = _CHARACTER_PIXELS * (2 + max(map(len, timeline.lanes), default=0))

    def text(content: str, x: float, lane: int, attributes: str) -> str:
        return f'<text x="{x:g}" y="{lane * _LANE_PIXELS + 14}" {attributes}>{escape(content)}</text>'

    def shape(bar: Bar) -> str:
        x, length = margin + bar.start * unit, max(1, (bar.end - bar.start) * unit - 1)
        place = f'x="{x:g}" y="{bar.lane * _LANE_PIXELS}" width="{length:g}" height="{_LANE_PIXELS - 2}"'
        label = text(bar.label, x + length / 2, bar.lane, 'text-anchor="middle"')
        return f'<rect {place} rx="2" fill="{bar.colour}"/>{label}'

    names = "".join(text(name, 0, lane, 'fill="currentColor"') for lane, name in enumerate(timeline.lanes))
    size = f'width="{margin + timeline.end * unit:g}" height="{len(timeline.lanes) * _LANE_PIXELS}"'
    legend = " ".join(
        f'<span style="background:{colour};color:#000;padding:0 0.5em">{escape(name)}</span>'
        for name, colour in timeline.legend.items()
    )
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f'<div style="font-weight:600;margin:0.3em 0">{escape(timeline.title)}</div>'
        f'<div style="overflow-x:auto"><svg {size} fill="#000" style="font:11px monospace;max-width:none">'
        f"{names}{''.join(map(shape, timeline.bars))}</svg></div>"
        f'<div style="margin:0.2em 0 0.8em">{legend}</div></div>'
    )
