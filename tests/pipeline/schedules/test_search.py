import itertools
import math
import random

import pytest

from remat.pipeline.schedules import Action, Schedule
from remat.pipeline.schedules.actions import peak_held
from remat.pipeline.schedules.greedy import Priorities, Problem, greedy
from remat.pipeline.schedules.kinds import kinds_for
from remat.pipeline.schedules.simulation import Costs, play


def random_costs(chance, stages, lowest=1):
    names = ("forward", "backward_input", "backward_weight")
    costs = {name: [chance.randint(lowest, 6) for _ in range(stages)] for name in names}
    return costs | {"transfer": chance.choice([0, 0.5, 3])}


def fits(schedule, sizes, limits):
    return all(peak_held(row, sizes) <= limit for row, limit in zip(schedule.rows, limits, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_search_fits_and_is_no_slower_than_any_built_in_that_fits(seed):
    chance = random.Random(seed)
    ranks, chunks, microbatches = chance.randint(2, 3), chance.randint(1, 3), chance.randint(1, 5)
    costs = random_costs(chance, ranks * chunks)
    sizes = [chance.randint(1, 2) for _ in range(ranks * chunks)]
    limits = [chunks * chance.randint(2, 9) for _ in range(ranks)]
    shape = {"ranks": ranks, "microbatches": microbatches}
    found = Schedule.search(**shape, **costs, memory_limit=limits, activation_size=sizes)
    assert found.stages == ranks * chunks
    assert fits(found, sizes, limits)
    for kind in kinds_for(chunks):
        if fits(built := Schedule.build(kind, **shape, chunks=chunks), sizes, limits):
            assert found.simulate(**costs).makespan <= built.simulate(**costs).makespan


@pytest.mark.parametrize("seed", range(8))
def test_search_finds_the_optimum_of_tiny_problems(seed):
    def all_rows(stage):
        for places in itertools.combinations(range(6), 3):
            chains = [iter("FIW"), iter("FIW")]
            row = [Action(stage, next(chains[at in places]), int(at in places)) for at in range(6)]
            if peak_held(row, [1, 1]) <= limits[stage]:
                yield row

    chance = random.Random(seed)
    costs, limits = random_costs(chance, 2), [2, chance.randint(1, 2)]
    runs = (play(rows, [0, 1], 2, Costs.of(2, **costs)) for rows in itertools.product(*map(all_rows, (0, 1))))
    best = min(run.makespan for run in runs if len(run.actions) == 12)
    found = Schedule.search(ranks=2, microbatches=2, memory_limit=limits, **costs)
    assert found.simulate(**costs).makespan == best


def test_greedy_never_deadlocks_or_overfills():
    chance = random.Random(0)
    for _ in range(300):
        ranks = chance.randint(1, 4)
        placement = [*range(ranks), *(chance.randrange(ranks) for _ in range(chance.randint(0, 6)))]
        sizes = [chance.randint(0, 3) for _ in placement]
        limits = [chance.randint(0, 4) for _ in range(ranks)]
        for rank, size in zip(placement, sizes, strict=True):
            limits[rank] += size
        costs = Costs.of(len(placement), **random_costs(chance, len(placement), lowest=0))
        policy = Priorities(
            chance.choice(["F", "I", "turns"]), chance.random(), chance.choice([0.7, math.inf])
        )
        schedule = Schedule(greedy(Problem(ranks, 6, costs, sizes, limits), placement, policy))
        assert schedule.microbatches == 6
        assert fits(schedule, sizes, limits)


def test_search_beats_the_built_ins_on_uneven_costs_and_repeats_itself():
    costs = {"forward": [1, 1, 1, 2], "backward_input": 2, "transfer": 1}
    found, again = (Schedule.search(ranks=4, microbatches=6, memory_limit=5, **costs) for _ in range(2))
    zb_h1 = Schedule.build("zb-h1", ranks=4, microbatches=6)
    assert found.simulate(**costs).makespan < zb_h1.simulate(**costs).makespan
    assert found == again


def test_limits_in_bytes():
    found = Schedule.search(ranks=3, microbatches=4, memory_limit="1GiB", activation_size="400MiB")
    assert max(found.simulate().peak_live) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": 2, "memory_limit": [2, 1]}, "rank 1 holds 2 for a single microbatch.*is 1"),
        ({"forward": [1, 2, 3]}, "3 stages, which 2 ranks cannot share"),
        ({"memory_limit": [1, 2, 3]}, "one per rank"),
        ({"memory_limit": "2GiB"}, "give activation_size"),
    ],
)
def test_impossible_requests_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        Schedule.search(ranks=2, microbatches=4, **options)
