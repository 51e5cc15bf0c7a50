"""Matplotlib figures of plain records. Each draws on `ax` or on a new figure, and returns the axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from remat.display.tables import printable
from remat.display.timelines import Timeline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points = Sequence[tuple[float, float]]

_MOST_LABELS = 600  # beyond this, labels are slow to draw and too small to read


def curve(points: Points, *, label: str, x_label: str, y_label: str, title: str, ax: Axes | None) -> Axes:
    ax = _new_axes(7, 4.5) if ax is None else ax
    ax.legend(ax.plot(*zip(*points, strict=True), marker="o", linestyle="-"), [_plain(label)])
    ax.set(title=_plain(title), xlabel=_plain(x_label), ylabel=_plain(y_label))
    ax.margins(0.1)
    ax.grid(alpha=0.3)
    return ax


def timeline(record: Timeline, *, ax: Axes | None = None) -> Axes:
    lanes = len(record.lanes)
    busiest = max((sum(bar.lane == lane for bar in record.bars) for lane in range(min(lanes, 4))), default=0)
    ax = _new_axes(min(18, max(7, 0.3 * busiest)), min(12, 1.5 + 0.4 * lanes)) if ax is None else ax
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    labelled = len(record.bars) <= _MOST_LABELS
    corners = [
        [(start, lane - 0.45), (end, lane - 0.45), (end, lane + 0.45), (start, lane + 0.45)]
        for lane, start, end, *_ in record.bars
    ]
    colours = [bar.colour for bar in record.bars]
    ax.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="w", linewidths=0.5 * labelled))
    for lane, start, end, label, *_ in record.bars if labelled else ():
        if end > start:
            ax.text((start + end) / 2, lane, _plain(label), ha="center", va="center", size=6, color="k")
    ticks = range(0, lanes, max(1, lanes // 16))
    ax.set_yticks(ticks, [_plain(record.lanes[lane]) for lane in ticks])
    ax.set(title=_plain(record.title), xlabel="time", xlim=(0, record.end or 1), ylim=(lanes - 0.5, -0.5))
    swatches = [Patch(color=colour) for colour in record.legend.values()]
    ax.legend(swatches, map(_plain, record.legend), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _new_axes(width: float, height: float) -> Axes:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install it with: pip install matplotlib") from error
    return pyplot.figure(figsize=(width, height), layout="constrained").add_subplot()


def _plain(text: str) -> str:
    """Matplotlib would read whatever lies between two dollar signs as mathematics."""
    return printable(text).replace("$", r"\$")
