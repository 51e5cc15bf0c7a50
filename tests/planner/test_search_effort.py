import itertools

import jax
import jax.numpy as jnp

import remat
from remat.planner.solver.chain import Solver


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
