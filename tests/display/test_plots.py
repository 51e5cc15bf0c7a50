import sys

import pytest
from matplotlib.figure import Figure

from remat.display import plots
from remat.display.timelines import Bar, Timeline


def test_a_curve_draws_its_points_and_takes_labels_literally():
    labels = {"label": "_plans", "x_label": "MiB", "y_label": "extra", "title": r"$\nonsense$"}
    ax = plots.curve([(1, 4), (2, 3)], **labels, ax=Figure().add_subplot())
    ax.figure.draw_without_rendering()
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 4], [2, 3]]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_plans"]


def test_a_timeline_draws_each_bar_in_its_lane():
    record = Timeline("Step", ["a", "b"], ["work"], [Bar(0, 0, 1, "F0", 0), Bar(1, 1, 3, "B0", 0)])
    ax = plots.timeline(record, ax=Figure().add_subplot())
    boxes = [path.get_extents() for path in ax.collections[0].get_paths()]
    assert [(box.x0, box.x1, round((box.y0 + box.y1) / 2)) for box in boxes] == [(0, 1, 0), (1, 3, 1)]


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plots.timeline(Timeline("Step", ["a"], [], []))
