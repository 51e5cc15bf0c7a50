import functools
import math

import pytest

from remat.loops.arithmetic import default_checkpoints, loop_options, nest, while_nests
from tests.loops.helpers import binomial_steps

LENGTHS = [*range(1, 70), 127, 1000, 1021, 4093, 4096, 10**6 + 3]


def test_a_nest_covers_the_length_within_its_checkpoints():
    for length in LENGTHS:
        for checkpoints in (2, 5, 9, 24, 100, default_checkpoints(length)):
            chosen = nest(length, checkpoints)
            assert (chosen is not None) == (checkpoints >= loop_options(length)[-1].checkpoints)
            if chosen:
                assert sum(map(math.prod, chosen.pieces)) == length
                assert chosen.carries_held <= checkpoints


def test_the_default_has_at_most_two_levels_and_prefers_one_piece():
    assert all(nest(length, default_checkpoints(length)).depth <= 2 for length in [*range(1, 600), *LENGTHS])
    assert nest(1000, default_checkpoints(1000)).pieces == ((40, 25),)


def test_options_trade_carries_for_replays():
    for length in [0, *LENGTHS]:
        options = loop_options(length)
        assert [o.replays for o in options] == sorted({o.replays for o in options})
        assert [o.carries_held for o in options] == sorted({o.carries_held for o in options}, reverse=True)


def test_while_nests_cover_the_bound_with_narrow_levels():
    for steps in [*LENGTHS, 2**31 - 1]:
        nests = while_nests(steps)
        assert all(math.prod(widths) >= steps and max(widths) <= 64 for widths in nests)
        assert min(map(sum, nests)) <= default_checkpoints(steps)


@pytest.mark.parametrize("checkpoints", [1, 2, 3, 6])
def test_binomial_steps_equal_brute_force(checkpoints):
    @functools.cache
    def fewest(length, slots):
        if length == 1 or slots == 0:
            return 0 if length == 1 else math.inf
        return min(m + fewest(length - m, slots - 1) + fewest(m, slots) for m in range(1, length))

    assert all(binomial_steps(length, checkpoints) == fewest(length, checkpoints) for length in range(1, 50))
