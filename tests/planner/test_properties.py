"""Seeded random programs: equal derivatives, the promise kept, and the same plan in every process."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import remat
from remat.planner.stages import stage_plans
from tests.fuzz.programs import generate
from tests.helpers import assert_trees_close, compiled_gradient


def random_problem(seed):
    """A longer program than `make fuzz` takes, so that there are segments to choose among."""
    program = generate(seed, dtype="float32", steps=6)
    loss = program.functions()["loss"]
    return lambda params, batch: loss(params, batch)[0], program.arguments()


def tightest_plan(loss, args, share):
    try:
        return remat.plan(loss, *args, budget=share)
    except remat.BudgetError as refusal:
        return remat.plan(loss, *args, budget=refusal.minimum_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2])
def test_the_promise_is_kept_with_equal_gradients(seed):
    loss, args = random_problem(seed)
    plan = tightest_plan(loss, args, 0.7)
    step = compiled_gradient(plan.apply(loss), *args)
    assert step.memory_analysis().temp_size_in_bytes <= plan.budget_bytes
    assert plan.peak_bytes < plan.unplanned_bytes
    assert_trees_close(step(*args), compiled_gradient(loss, *args)(*args))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5, 7))
def test_the_deepest_candidate_has_equal_second_derivatives(seed):
    loss, (ws, x) = random_problem(seed)

    def curvature(f):
        return jax.jit(lambda ws: jax.jvp(jax.value_and_grad(lambda ws: f(ws, x)), (ws,), (ws,)))(ws)

    deepest = stage_plans(loss, ws, x)[-1]
    assert deepest.extra_flops > 0
    assert_trees_close(curvature(deepest.apply(loss)), curvature(loss), rtol=1e-4)


@pytest.mark.slow
def test_another_process_makes_the_same_plan(tmp_path):
    script = (
        "import sys, conftest; from tests.planner.test_properties import *; "
        "tightest_plan(*random_problem(0), 0.7).save(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "plan.json"]
    subprocess.run(
        command, check=True, cwd=Path(__file__).parents[2], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert remat.Plan.load(tmp_path / "plan.json") == tightest_plan(*random_problem(0), 0.7)
