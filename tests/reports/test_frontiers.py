import itertools

import pytest
from matplotlib.figure import Figure

import remat
from tests.helpers import temp_bytes
from tests.planner.toys import assert_promises_kept, chain, chain_args

ARGS = chain_args()


@pytest.fixture(scope="module")
def frontier():
    return remat.frontier(chain, *ARGS, points=6, tile=False)


@pytest.mark.slow
def test_it_runs_from_the_floor_to_the_unannotated_step(frontier):
    with pytest.raises(remat.BudgetError) as refusal:
        remat.plan(chain, *ARGS, budget=2, tile=False)
    assert frontier[0].peak_bytes <= refusal.value.minimum_bytes
    assert (frontier[-1].peak_bytes, frontier[-1].extra_flops) == (temp_bytes(chain, *ARGS), 0)
    assert len(frontier) > 2
    for smaller, larger in itertools.pairwise(frontier):
        assert smaller.peak_bytes < larger.peak_bytes
        assert smaller.extra_flops >= larger.extra_flops


def test_a_point_is_a_plan(frontier):
    assert_promises_kept(frontier[1].apply(chain), chain, *ARGS, budget=frontier[1].peak_bytes)


def test_the_table_and_the_plot_show_every_point(frontier):
    assert frontier._repr_html_().count("<tr>") == len(frontier) + 1
    axes = frontier.plot(Figure().subplots())
    assert list(axes.lines[0].get_xdata()) == [plan.peak_bytes / 2**20 for plan in frontier]


@pytest.mark.parametrize("points", [1, True, 2.5])
def test_points_must_reach_both_ends(points):
    with pytest.raises(ValueError, match="at least 2"):
        remat.frontier(chain, *ARGS, points=points)
