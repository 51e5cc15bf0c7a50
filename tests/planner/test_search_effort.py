import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import remat
from benchmarks.models import Gpt
from remat.planner.search.budgets import Bias, Proposals, Search
from remat.planner.solver.chain import Solver
from remat.targets.measuring import Measurement
from tests.planner.toys import assert_promises_kept, chain, chain_args, work


class Toy(NamedTuple):
    steps: int
    cost: int
    peak_bytes: int


def searched(errors, *, slope, budget=1000, **options):
    """A search whose compiler is off by `errors[variant]`. It gives the best, and all that were compiled."""
    compiled = []

    def measure(toy, variant):
        compiled.append((toy.peak_bytes, variant))
        return Measurement(round(errors[variant] * toy.peak_bytes))

    def cheapest(limit):
        return Toy(limit, slope * (4000 - limit), limit)

    proposals = Proposals(cheapest, 100, 4000, negligible_cost=150, variant_cost=1000)
    best = Search(measure, lambda: proposals, lambda: [cheapest(100)], variants=2, **options).within(budget)
    assert best.measurement.temp_bytes <= budget
    return best, compiled


def test_a_cheap_margin_absorbs_the_models_error():
    assert searched((1.09, 1), slope=1)[1] == [(900, 0)]


def test_a_variant_is_tried_only_if_it_could_repay_its_cost():
    assert {variant for _, variant in searched((1.5, 1), slope=2)[1]} == {0}
    best, _ = searched((1.5, 1), slope=20)
    assert best.variant == 1
    assert best.candidate.peak_bytes >= 980


def test_the_bias_of_an_earlier_search_makes_the_first_candidate_fit():
    best, compiled = searched((3, 1.3), slope=20)
    assert len(compiled) > 2
    assert len(searched((3, 1.3), slope=20, budget=1200, bias=best.bias)[1]) == 1


@pytest.mark.parametrize("bias", [Bias(0.01), Bias(100), Bias(1, variant=1)])
def test_a_misleading_bias_costs_only_compilations(bias):
    assert searched((1.2, 50), slope=20, bias=bias)[0].measurement.temp_bytes > 900


@pytest.mark.slow
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_nearby_shape_starts_from_the_last_search(monkeypatch, whole_step):
    within, biases = Search.within, []

    def spied(search, budget_bytes):
        best = within(search, budget_bytes)
        biases.append((search.bias, best.bias))
        return best

    def loss(ws, x):  # of its own, since plans are remembered
        return (1 + whole_step) * chain(ws, x)

    monkeypatch.setattr(Search, "within", spied)
    lean = remat.auto(loss, budget=None if whole_step else 0.6, tile=False)
    planned = remat.fit(jax.grad(lean), memory="320KiB") if whole_step else lean
    for rows in (1024, 1088):
        planned.plan_for(*chain_args(rows=rows))
    (first_start, first_end), (second_start, _) = biases
    assert first_start == Bias() != first_end == second_start
    if not whole_step:
        args = chain_args(rows=1088)
        assert_promises_kept(lean, loss, *args, budget=lean.plan_for(*args).budget_bytes)
        lean.plan_for(*chain_args(rows=8192))
        assert biases[-1][0] == Bias()


def test_a_gap_between_a_fit_and_a_miss_closes_in_few_steps(monkeypatch):
    """The whole loss tiles, so plans are gigabytes apart and the budget falls between two of them."""
    best, calls = Solver.best, itertools.count()

    def counted(solver, limit_bytes):
        assert next(calls) < 2000
        return best(solver, limit_bytes)

    def loss(layers, x):
        for w in layers:
            x = x + jnp.tanh(x @ w)
        return jnp.mean(x**2)

    monkeypatch.setattr(Solver, "best", counted)
    x = jax.ShapeDtypeStruct((2**24, 32), "float32")
    assert remat.plan(loss, [jnp.eye(32)] * 8, x, budget="16GiB").peak_bytes <= 16 * 2**30


@pytest.mark.slow
def test_the_first_candidate_fits_a_deep_transformer():
    model = Gpt(blocks=12, width=768, heads=12, vocab=50257, batch=4, tokens=1024)
    with work() as done:
        plan = remat.plan(model.loss(), *jax.eval_shape(model.args), budget=0.3)
    assert done()[1] == 2  # the function as it is, and one candidate
    assert 0.8 * plan.budget_bytes < plan.peak_bytes <= plan.budget_bytes
    assert plan.extra_share < 0.03
