import itertools

import jax
import jax.numpy as jnp
import pytest

import remat
from benchmarks.models import Gpt
from remat.planner.solver.chain import Solver
from tests.planner.toys import work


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
    assert done()[1] <= 3  # the function as it is, and one or two candidates
    assert 0.85 * plan.budget_bytes < plan.peak_bytes <= plan.budget_bytes
