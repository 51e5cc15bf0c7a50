import itertools
import random

import numpy as np
import pytest

from remat.pipeline.auto.cuts.balancing import balance


def shares(work, cuts):
    return np.diff([work[place] for place in (0, *cuts, len(work) - 1)])


@pytest.mark.parametrize("seed", range(20))
def test_the_slowest_stage_is_within_three_percent_of_brute_force(seed):
    chance = random.Random(seed)
    work = [0, *itertools.accumulate(chance.randint(1, 50) for _ in range(9))]
    widths = [0, *(chance.randint(1, 9) for _ in range(8)), 0]
    best = min(shares(work, cuts).max() for cuts in itertools.combinations(range(10), 3))
    assert shares(work, balance(work, widths, range(4))).max() <= 1.03 * best


def test_a_narrow_cut_is_worth_a_little_imbalance():
    assert balance([0, 49, 50, 100], [0, 1, 8, 0], [0, 1]) == [1]
    assert balance([0, 40, 50, 100], [0, 1, 8, 0], [0, 1]) == [2]


def test_a_rank_with_a_heavy_stage_gets_a_light_one():
    work, placement = [0, *range(13), 16], [0, 1, 2, 3, 3, 2, 1, 0]
    assert np.bincount(placement, shares(work, balance(work, [1] * 15, placement))).tolist() == [4, 4, 4, 4]


def test_a_long_chain_is_thinned_and_still_even():
    work = list(range(20_001))
    assert shares(work, balance(work, [1] * len(work), range(8))).max() <= 1.03 * 2500
