"""`tune=True`. Times are the clock's, so a fake one stands in wherever the choice is asserted."""

import jax
import jax.numpy as jnp
import pytest

import remat
from remat.planner import planning
from tests.helpers import assert_trees_close, temp_bytes

WEIGHTS = list(jax.random.normal(jax.random.key(0), (4, 16, 16)) / 4)
X, KEY = jax.random.normal(jax.random.key(1), (256, 16)), jax.random.key(2)


def loss(ws, x, key, ids):
    x = x[ids] + jax.random.normal(key, x.shape[1:])
    for w in ws:
        x = x + jnp.sin(jnp.tanh(x @ w))
    return (x**2).mean()


ARGS = WEIGHTS, X, KEY, jnp.arange(256)


@pytest.mark.slow
def test_it_runs_under_jit_on_made_up_arrays():
    lean = remat.auto(loss, budget=0.7, tune=True)
    assert_trees_close(jax.jit(jax.grad(lean))(*ARGS), jax.grad(loss)(*ARGS))
    plan = lean.plan_for(*ARGS)
    assert temp_bytes(lean, *ARGS) <= 0.7 * plan.unplanned_bytes
    assert len(plan.tuned_seconds) > 1
    assert 0 < plan.tuned_seconds[0] == min(plan.tuned_seconds)


@pytest.mark.slow
def test_the_fastest_is_kept_and_saved(monkeypatch, tmp_path):
    def with_fastest(number):
        def clock(step, forms):
            return [2.0 - (n == number) for n in range(len(forms))]

        monkeypatch.setattr(planning, "step_seconds", clock)
        return remat.plan(loss, *ARGS, budget=0.7, tune=True)

    first, second = with_fastest(0), with_fastest(1)
    assert first.layout == remat.plan(loss, *ARGS, budget=0.7).layout != second.layout
    second.save(tmp_path / "plan.json")
    loaded = remat.Plan.load(tmp_path / "plan.json")
    assert (loaded.layout, loaded.tuned_seconds) == (second.layout, second.tuned_seconds)
    assert "ran fastest of the candidates" in str(loaded)
    monkeypatch.setattr(planning, "step_seconds", None)
    assert temp_bytes(loaded.apply(loss), *ARGS) == second.peak_bytes <= second.budget_bytes


def printing(x):
    jax.debug.print("{}", x[0, 0])
    return x.sum()


def looping(x):
    return x.sum() * jax.lax.while_loop(lambda y: y < 1, lambda y: 2 * y, jax.lax.stop_gradient(x[0, 0]))


def printing_backward(x):
    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.print("{}", g) or g,))
    return logged(x).sum()


def calling_back(x):
    return (x * jax.pure_callback(abs, x, jax.lax.stop_gradient(x))).sum()


@pytest.mark.parametrize(
    ("fun", "message"),
    [
        (printing, "side effects"),
        (printing_backward, "side effects"),
        (looping, "real arrays"),
        (calling_back, "real arrays"),
    ],
)
def test_what_cannot_safely_be_run_is_refused(fun, message):
    with pytest.raises(ValueError, match=message):
        remat.plan(fun, jax.ShapeDtypeStruct((4, 4), "f"), budget="1MiB", tune=True)


@pytest.mark.slow
def test_fit_keeps_the_fastest_that_fits_the_whole_step(monkeypatch, tmp_path):
    whole = remat.fit(jax.grad(loss), memory="1GiB").plan_for(*ARGS).total_bytes
    memory, counts = int(0.8 * whole), []

    def fitted(**options):
        return remat.fit(jax.grad(remat.auto(loss, tune=True)), memory=memory, **options)

    def clock(step, forms):
        counts.append(len(forms))
        return [2.0 - (n == 1) for n in range(len(forms))]

    assert_trees_close(fitted()(*ARGS), jax.grad(loss)(*ARGS))
    monkeypatch.setattr(planning, "step_seconds", clock)
    second = fitted(cache_dir=tmp_path)
    default = remat.fit(jax.grad(remat.auto(loss)), memory=memory)
    assert second.lower(*ARGS).as_text() != default.lower(*ARGS).as_text()
    assert second.plan_for(*ARGS).total_bytes <= memory
    assert_trees_close(second(*ARGS), jax.grad(loss)(*ARGS))
    assert fitted(cache_dir=tmp_path).lower(*ARGS).as_text() == second.lower(*ARGS).as_text()
    assert len(counts) == 1 < counts[0]


def test_plans_estimate_their_time():
    plans = [remat.plan(loss, *ARGS, budget=budget, tile=False) for budget in ("1GiB", 0.7)]
    assert 0 == plans[0].estimated_extra_time < plans[1].estimated_extra_time < 1
    assert f"an estimated {plans[1].estimated_extra_time:+.0%} time" in " ".join(str(plans[1]).split())
