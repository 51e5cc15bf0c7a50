from remat.planner.solver.chain import Chain, Link
from remat.planner.solver.options import Option
from remat.planner.solver.steps import Choice
from remat.planner.solver.sweeps import body_solutions


def test_a_loop_body_can_shrink_an_early_working_set_that_later_segments_seem_to_hide():
    def option(kept, working, cost):
        return Option(kept, working, cost, None, 0, Choice(saved=(cost,)))

    attention = Link(0, 1, (option(1, 80, cost=0), option(1, 20, cost=5)))
    mlp = Link(1, 2, (option(10, 10, cost=0),))
    found = body_solutions(Chain((attention, mlp), trips=10))
    assert [(s.kept_bytes, s.working_bytes, s.cost) for s in found] == [(110, 80, 0), (110, 20, 5)]
