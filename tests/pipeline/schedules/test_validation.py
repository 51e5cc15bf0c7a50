import pytest

from remat import Schedule


def rows(*lines):
    return [[(int(cell[0]), cell[1], int(cell[2:])) for cell in line.split()] for line in lines]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["0F0 0B0", "1F0"], "Rank 1 is missing 1B0"),
        (["0F0 0I0"], "Rank 0 is missing 0W0"),
        (["0F0 0B0", "1F0 1B0 1F1 1B1"], "Rank 0 is missing 0F1.*1F1 on rank 1"),
        (["0F0 0B0", "1F1 1B0"], "Rank 1 runs 1B0, but is missing 1F0"),
        (["0F0 0B0", "2F0 2B0"], "No rank runs 1F0"),
        (["0F0 0F0 0B0"], "Rank 0 repeats 0F0"),
        (["0F0 0B0 0W0"], "Rank 0 repeats a backward, running both 0B0 and 0W0"),
        (["0F0 0I0 0B0"], "both 0I0 and 0B0"),
        (["0B0 0F0"], "Rank 0 runs 0B0 out of order: it must come after 0F0"),
        (["0F0 0W0 0I0"], "0W0 out of order: it must come after 0I0"),
        (["0F0", "0B0"], "Rank 1 runs 0B0, but stage 0 is on rank 0"),
        (["0F0 0B0", ""], "Rank 1 has no actions"),
        (["0F0 0X0"], "Rank 0 has .*kinds are"),
        (["0F-1"], "Rank 0 has .*from 0 up"),
        (["0F999999999999"], "too large"),
        ([], "no rows"),
        (["1F0 0F0 1B0 0B0"], "deadlocked: rank 0 waits at 1F0 for 0F0"),
        (
            ["0F0 0B0 0F1 0B1", "1F0 1F1 1I0 1W0 1B1", "2F0 2B0 2F1 2B1"],
            r"deadlocked: rank 0 waits at 0B0 for 1I0; rank 1 waits at 1F1 for 0F1\.",
        ),
    ],
)
def test_faults_name_the_rank_and_the_action(lines, message):
    with pytest.raises(ValueError, match=message):
        Schedule(rows(*lines))


def test_text_cells_point_to_parse():
    with pytest.raises(TypeError, match=r"Schedule\.parse"):
        Schedule([["0F0", "0B0"]])


def test_a_schedule_is_a_value():
    written = Schedule(rows("0F0 0B0", "1F0 1B0"))
    assert {written} == {Schedule.build("gpipe", ranks=2, microbatches=1)}
    with pytest.raises(AttributeError):
        written.rows = ()
