import itertools

import pytest

from remat import Schedule
from remat.pipeline.schedules.kinds import KINDS, ScheduleSize
from remat.pipeline.schedules.pairs import paired

RANKS = (1, 2, 3, 4, 7)


def picture(kind, **sizes):
    return [line[len("rank 0  ") :] for line in str(Schedule.build(kind, **sizes)).splitlines()[1:]]


def figures(kind, ranks, microbatches, chunks=None):
    """Idle time per rank, and the peaks, when F, I and W each take one unit."""
    schedule = Schedule.build(kind, ranks=ranks, microbatches=microbatches, chunks=chunks)
    step = schedule.simulate()
    return step.makespan - 3 * microbatches * schedule.stages // ranks, list(step.peak_live)


def test_gpipe_picture():
    assert picture("gpipe", ranks=2, microbatches=2) == [
        "F0 F1 .. .. .. B0 -- B1 --",
        ".. F0 F1 B0 -- B1 -- .. ..",
    ]


def test_zero_bubble_pictures():
    assert picture("zb-h1", ranks=2, microbatches=3) == [
        "F0 F1 .. I0 W0 F2 I1 W1 I2 W2",
        ".. F0 I0 F1 I1 W0 F2 I2 W1 W2",
    ]
    assert picture("zb-h2", ranks=2, microbatches=3) == [
        "F0 F1 F2 I0 W0 I1 W1 I2 W2 ..",
        ".. F0 I0 F1 I1 F2 I2 W0 W1 W2",
    ]


@pytest.mark.parametrize("p", RANKS)
def test_gpipe_and_1f1b_match_their_formulas(p):
    for m in range(1, 3 * p):
        assert figures("gpipe", p, m) == (3 * (p - 1), [m] * p)
        assert figures("1f1b", p, m) == (3 * (p - 1), [min(m, p - rank) for rank in range(p)])


@pytest.mark.parametrize("p", RANKS)
def test_zero_bubble_schedules_idle_only_while_the_first_microbatch_arrives(p):
    for m in range(2 * p - 1, 3 * p + 1):
        assert figures("zb-h1", p, m) == (p - 1, [p] * p)
        assert figures("zb-h2", p, m) == (p - 1, [2 * p - 1] * p)
        assert figures("zb-v", p, m) == (p - 1, [min(2 * p, 2 * m)] * p)
        assert figures("dualpipe-v", p, m + 1) == (p - 1, [2 * p + 1] * p)


@pytest.mark.parametrize(("p", "v"), list(itertools.product(RANKS, (2, 3))))
def test_looped_schedules_divide_the_bubble_by_the_chunks(p, v):
    for m in (2 * p, 3 * p):
        peaks = [(v - 1) * p + 2 * (p - 1 - rank) + 1 for rank in range(p)]
        assert figures("interleaved", p, m, v) == (3 * (p - 1), peaks)
        assert figures("looped-bfs", p, m, v) == (3 * (p - 1), [v * m] * p)
        assert figures("interleaved-zb", p, m, v) == (p - 1, [v * p] * p)


@pytest.mark.parametrize("p", RANKS)
def test_uneven_rounds_cost_no_extra_bubble(p):
    for m in range(p, 4 * p):
        assert figures("interleaved", p, m)[0] == 3 * (p - 1)
        assert figures("interleaved-zb", p, m)[0] == p - 1


@pytest.mark.parametrize("kind", KINDS)
def test_every_microbatch_count_builds(kind):
    for p, m in itertools.product(RANKS, range(1, 16)):
        schedule = Schedule.build(kind, ranks=p, microbatches=m)
        assert (schedule.ranks, schedule.microbatches) == (p, m)


@pytest.mark.parametrize("kind", ["zb-v", "dualpipe-v"])
def test_a_row_of_a_v_is_built_in_the_time_of_its_actions(kind):
    """To visit anything once for each of this many ranks would never end."""
    ranks = 10**15
    for rank in (0, ranks // 2, ranks - 1):
        row = KINDS[kind].row(ScheduleSize(ranks, 2, microbatches=8), rank)
        assert sum(action.kind != "W" for action in row) == 2 * 2 * 8


def test_placements():
    assert Schedule.build("interleaved", ranks=3, microbatches=1).placement == (0, 1, 2, 0, 1, 2)
    assert Schedule.build("zb-v", ranks=3, microbatches=1).placement == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("ZB_V", {}, ValueError, "Did you mean 'zb-v'"),
        (None, {}, TypeError, "kinds are: gpipe"),
        ("1f1b", {"chunks": 2}, ValueError, "1 stage on each rank.*interleaved"),
        ("zb-v", {"chunks": 3}, ValueError, "2 stages on each rank"),
        ("gpipe", {"ranks": 0}, ValueError, "ranks=0"),
        ("gpipe", {"microbatches": 2.0}, TypeError, "microbatches=2.0"),
        ("gpipe", {"microbatches": True}, TypeError, "microbatches=True"),
        ("gpipe", {"microbatches": 10**12}, ValueError, "too large"),
    ],
)
def test_bad_arguments_are_named(kind, options, error, message):
    with pytest.raises(error, match=message):
        Schedule.build(kind, **{"ranks": 2, "microbatches": 4} | options)


@pytest.mark.parametrize("p", RANKS)
def test_dualpipe_pairs_keep_each_row_and_wait_for_nothing_later(p):
    for m in range(1, 2 * p + 3):
        schedule = Schedule.build("dualpipe-v", ranks=p, microbatches=m)
        turns = paired(schedule.order(), schedule.placement)
        when = {(s, k.replace("I", "B"), i): time for time, turn in enumerate(turns) for s, k, i in turn}
        for (stage, kind, index), time in when.items():
            assert kind == "W" or when.get((stage + (-1 if kind == "F" else 1), kind, index), -1) < time
        for rank, row in enumerate(schedule.rows):
            assert tuple(a for turn in turns for a in turn if schedule.rank_of(a.stage) == rank) == row
    assert sum(len(turn) == 2 for turn in turns) > p * (2 * m - 3 * p)
