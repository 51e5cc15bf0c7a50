import numpy as np
import pytest

from remat import Schedule
from remat.pipeline.schedules.kinds import KINDS


def test_costs_per_stage_and_per_boundary():
    schedule = Schedule.parse("0F0 0B0 \n 1F0 1I0 1W0 \n 2F0 2B0")
    step = schedule.simulate([1, 2, 3], np.array([4, 5, 6]), (7, 30, 9), transfer=[0.5, 0.25])
    assert {str(span.action): (span.start, span.end) for span in step.spans} == {
        "0F0": (0, 1),
        "1F0": (1.5, 3.5),
        "2F0": (3.75, 6.75),
        "2B0": (6.75, 21.75),
        "1I0": (22, 27),
        "1W0": (27, 57),
        "0B0": (27.5, 38.5),
    }
    assert step.makespan == 57
    assert step.bubble == pytest.approx(1 - 67 / (3 * 57))


def test_stages_on_one_rank_transfer_for_free():
    assert Schedule.parse("0F0 1F0 1B0 0B0").simulate(transfer=100).makespan == 6


def test_an_activation_is_live_until_its_weight_gradient():
    assert Schedule.parse("0F0 0I0 0F1 0W0 0B1").simulate().peak_live == (2,)
    assert Schedule.parse("0F0 0I0 0W0 0F1 0B1").simulate().peak_live == (1,)


def test_free_work_has_no_bubble():
    step = Schedule.build("1f1b", ranks=2, microbatches=2).simulate(0, 0, 0)
    assert (step.makespan, step.bubble) == (0, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_global_order_keeps_rows_and_dependencies(kind):
    schedule = Schedule.build(kind, ranks=3, microbatches=5)
    order = schedule.order()
    for rank, row in enumerate(schedule.rows):
        assert tuple(action for action in order if schedule.rank_of(action.stage) == rank) == row
    for microbatch in range(5):
        path = [action.stage for action in order if action.microbatch == microbatch and action.kind != "W"]
        assert path == [*range(schedule.stages), *reversed(range(schedule.stages))]


@pytest.mark.parametrize(
    ("costs", "error", "message"),
    [
        ({"forward": [1, 2, 3]}, ValueError, "forward has 3 entries.*2: one per stage"),
        ({"transfer": [1, 2]}, ValueError, "one per boundary"),
        ({"backward_input": [1, -1]}, ValueError, r"backward_input\[1\]=-1"),
        ({"backward_weight": float("nan")}, ValueError, "not finite"),
        ({"forward": "12"}, TypeError, "is a str"),
    ],
)
def test_bad_costs_are_named(costs, error, message):
    with pytest.raises(error, match=message):
        Schedule.build("1f1b", ranks=2, microbatches=2).simulate(**costs)
