import itertools
import random

import pytest

from remat.planner.solver.chain import Chain, Link, Pick, Solver
from remat.planner.solver.options import Option
from remat.planner.solver.steps import Choice, Nest


def random_chain(seed):
    draw = random.Random(seed)

    def option(number):
        forward = None if draw.random() < 0.15 else draw.randint(1, 20)
        figures = draw.randint(0, 30), draw.randint(0, 30), draw.randint(0, 40)
        return Option(*figures, forward, draw.randint(0, 10), Choice(saved=(number,)))

    links = [
        Link(
            index,
            index + 1,
            tuple(option(number) for number in range(draw.randint(1, 3))),
            entering=((index - 1, draw.randint(1, 8)), (draw.randint(-1, index - 1), draw.randint(0, 4))),
            passing_bytes=draw.randint(0, 5),
        )
        for index in range(draw.randint(1, 5))
    ]
    return Chain(tuple(links), trips=draw.choice([1, 1, 3]))


def every_way(chain, first=0):
    if first == len(chain.links):
        yield []
    for stop in range(first + 1, len(chain.links) + 1):
        for options in itertools.product(*(link.options for link in chain.links[first:stop])):
            if len(options) == 1 or all(option.forward_cost is not None for option in options):
                yield from ([Pick(first, options), *rest] for rest in every_way(chain, stop))


@pytest.mark.parametrize("seed", range(60))
def test_the_solver_equals_brute_force(seed):
    chain = random_chain(seed)
    everything = [chain.evaluate(picks) for picks in every_way(chain)]
    floor, top = min(s.peak_bytes for s in everything), max(s.peak_bytes for s in everything)
    solver = Solver(chain, top)
    assert chain.floor_bytes() == floor
    assert solver.best(floor - 1) is None
    for limit in range(floor, top + 1, 3):
        found = solver.best(limit)
        assert found.peak_bytes <= limit
        assert found.cost == min(s.cost for s in everything if s.peak_bytes <= limit)


def test_nests_bring_a_uniform_chain_to_the_square_root():
    option = Option(kept_bytes=1, working_bytes=0, cost=0, forward_cost=1, refill_cost=0, choice=Choice())
    chain = Chain(tuple(Link(i, i + 1, (option,), entering=((i - 1, 1),)) for i in range(55)))
    assert chain.floor_bytes() == 10  # 10 + 9 + ... + 1 = 55
    steps = Solver(chain, 10).best(10).steps
    assert [len(step.spans) if isinstance(step, Nest) else 1 for step in steps] == list(range(10, 0, -1))
