"""Everything works when the unplanned step cannot be compiled. The device here is a stand-in."""

import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.targets.target import Target
from tests.helpers import assert_trees_close, temp_bytes
from tests.planner.toys import assert_promises_kept, normal
from tests.targets.standin import device_of

KIB = 1024
DEVICE_BYTES = 700 * KIB
ARGS = WS, X = [normal(8, 64, seed=seed) for seed in range(6)], normal(512, 8)


def layers(ws, x):
    for w in ws:
        x = x + jnp.tanh(x @ w) @ w.T
    return x


def loss(ws, x):
    return jnp.mean(layers(ws, x) ** 2)


@pytest.fixture(scope="module")
def unplanned_bytes():
    return temp_bytes(loss, *ARGS)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [500 * KIB, 0.6, "1GiB"])
def test_a_plan_fits_both_the_budget_and_the_device(budget, unplanned_bytes):
    with device_of(DEVICE_BYTES) as refused:
        plan = remat.plan(loss, *ARGS, budget=budget, tile=False)
        assert refused
        assert_promises_kept(plan.apply(loss), loss, *ARGS, budget=plan.budget_bytes)
    assert (plan.unplanned_is_estimate, plan.peak_is_estimate) == (True, False)
    assert plan.unplanned_bytes == pytest.approx(unplanned_bytes, rel=0.3)
    assert "from an estimated" in str(plan)


def test_a_report_gives_an_estimate_and_says_so(unplanned_bytes):
    with device_of(DEVICE_BYTES):
        found = remat.report(loss, *ARGS)
        with pytest.raises(AssertionError, match="does not fit its device"):
            remat.testing.assert_memory(loss, *ARGS, at_most="1GiB")
    assert found.peak_is_estimate
    assert found.peak_bytes == pytest.approx(unplanned_bytes, rel=0.3)
    assert "estimated peak" in str(found)
    assert "memory space hbm" in str(found)


@pytest.mark.slow
def test_a_frontier_is_measured_up_to_the_device():
    with device_of(DEVICE_BYTES):
        *planned, as_it_is = found = remat.frontier(loss, *ARGS, points=4, tile=False)
        assert len(planned) >= 2
        assert temp_bytes(planned[-1].apply(loss), *ARGS) == planned[-1].peak_bytes
    assert [plan.peak_is_estimate for plan in found] == [*[False] * len(planned), True]
    assert as_it_is.extra_flops == 0
    assert "an estimated" in str(found)


@pytest.mark.parametrize("ask", [lambda *a: remat.plan(*a, budget="1GiB"), remat.frontier])
def test_if_nothing_fits_the_device_the_error_says_so(ask):
    with device_of(KIB), pytest.raises(remat.BudgetError, match=r"fits the device.*estimated.*hbm") as caught:
        ask(loss, WS[:1], X[:64])
    assert pickle.loads(pickle.dumps(caught.value)).minimum_is_estimate


def test_a_budget_larger_than_the_device_aims_at_the_device():
    """A GPU's compiler takes a program of any size."""
    with mock.patch.object(Target, "memory_bytes", DEVICE_BYTES):
        plan = remat.plan(loss, *ARGS, budget="1GiB", tile=False)
    assert plan.peak_bytes + X.nbytes + 2 * sum(w.nbytes for w in WS) <= DEVICE_BYTES < plan.unplanned_bytes
    assert "keeps within that" in plan.notes[-1]


def pipeline(devices, budget):
    def head(y, _):
        return jnp.mean(y**2)

    return remat.Pipeline([layers, lambda _, x: x], head, microbatches=2, devices=devices, budget=budget)


@pytest.mark.slow
@pytest.mark.parametrize(("ways", "budget"), [(1, "1GiB"), (2, 0.9)])
def test_a_pipeline_trains_when_its_plain_stages_do_not_compile(ways, budget):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: 2 * ways]).reshape(2, ways), ("stage", "data"))
    rows = normal(1024 * ways, 8)
    x = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("data")))
    with device_of(DEVICE_BYTES) as refused:
        pipe = pipeline(mesh, budget)
        value, (gradients, _) = pipe.value_and_grad(placed := pipe.place([WS, None]), x)
        assert refused
    assert not any(pipe.plan_for(placed, x).peak_is_estimate)
    assert_trees_close(pipe.gather((value, gradients)), jax.jit(jax.value_and_grad(loss))(WS, rows))


def test_a_pipeline_that_cannot_run_shows_estimates_and_says_what_to_do():
    arguments = [WS, None], normal(1024, 8)
    with device_of(DEVICE_BYTES):
        plan = (pipe := pipeline(None, None)).plan_for(*arguments)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"stage 0 does not fit.*budget="):
            pipe.value_and_grad(*arguments)
    assert (plan.peak_is_estimate, "an estimated" in str(plan)) == ((True, False), True)
    with device_of(KIB), pytest.raises(remat.BudgetError, match="No plan fits the device"):
        pipeline(None, "1GiB").plan_for([WS[:1], None], normal(64, 8))
