import itertools
import random
from fractions import Fraction

import pytest

from remat.planner.solver.mincut import cheapest_replay, replay_sets
from remat.planner.solver.segment import Node, Segment, Slot
from remat.planner.trace.musts import Must


def random_segment(seed, musts=()):
    draw = random.Random(seed)
    sizes, nodes = [draw.randint(0, 40) for _ in range(2)], []
    for offset in range(draw.randint(2, 7)):
        inputs = tuple(draw.sample(range(len(sizes)), 2))
        outputs = tuple(range(len(sizes), len(sizes) + draw.choice([1, 1, 2])))
        sizes += [draw.randint(1, 60) for _ in outputs]
        needs = tuple(value for value in inputs + outputs if draw.random() < 0.4)
        nodes.append(Node(offset, inputs, outputs, needs, draw.randint(0, 90), must=dict(musts).get(offset)))
    return Segment(tuple(Slot(size, size, size) for size in sizes), tuple(nodes), (len(sizes) - 1,))


def every_replay(segment):
    indices = range(len(segment.nodes))
    return [
        frozenset(chosen)
        for size in range(len(indices) + 1)
        for chosen in itertools.combinations(indices, size)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_minimum_cut_equals_brute_force(seed):
    segment = random_segment(seed)
    for price in (Fraction(1, 8), Fraction(1), Fraction(7, 2), Fraction(50)):

        def total(replayed, price=price):
            return segment.cost(replayed) + price * segment.price_bytes(segment.kept(replayed))

        assert total(cheapest_replay(segment, price)) == min(map(total, every_replay(segment)))


@pytest.mark.parametrize("seed", range(20))
def test_the_sweep_reaches_the_fewest_bytes(seed):
    segment = random_segment(seed)
    fewest = min(segment.price_bytes(segment.kept(replayed)) for replayed in every_replay(segment))
    assert segment.price_bytes(segment.kept(replay_sets(segment)[0])) == fewest


@pytest.mark.parametrize("seed", range(20))
def test_must_choices_hold_at_every_price(seed):
    segment = random_segment(seed, {0: Must.SAVE, 1: Must.RECOMPUTE})
    for replayed in replay_sets(segment):
        assert 0 not in replayed
        assert segment.kept(replayed).isdisjoint(segment.nodes[1].outputs)
