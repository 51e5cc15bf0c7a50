"""Seeded random graphs: equal derivatives, the promise kept, and the same plan in every process."""

import os
import random
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.planner.ladder import ladder
from tests.helpers import assert_trees_close, compiled_gradient

WIDTH, ROWS, WEIGHTS = 8, 256, 4

OPS = [
    lambda a, b, w: a @ w,
    lambda a, b, w: jnp.tanh(a @ w),
    lambda a, b, w: jax.nn.gelu(a @ w) + b,
    lambda a, b, w: jnp.sin(a) * jnp.cos(b),
    lambda a, b, w: jnp.exp(-(a**2)) + b @ w,
    lambda a, b, w: jax.nn.softmax(a @ w, axis=0) * ROWS / 4,
    lambda a, b, w: jnp.tanh(a[:, :, None] * b[:, None, :]).mean(1),
    lambda a, b, w: a / jnp.sqrt(1 + b**2),
    lambda a, b, w: jnp.roll(a, 1, 0) * jax.lax.stop_gradient(jnp.tanh(b)),
    lambda a, b, w: jax.lax.scan(lambda x, _: (jnp.tanh(x @ w + b), None), a, length=3)[0],
    lambda a, b, w: jax.lax.cond(a[0, 0] > 0, lambda: jnp.tanh(a @ w), lambda: jnp.sin(b)),
]


def random_problem(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(OPS), draw.randrange(index + 1), draw.randrange(WEIGHTS)) for index in range(8)]

    def loss(ws, x):
        values = [x]
        for op, other, weight in steps:
            values.append(op(values[-1], values[other], ws[weight]))
        return jnp.mean(values[-1] ** 2) + jnp.mean(jnp.sin(values[3] @ ws[0]))

    normal = np.random.default_rng(seed).normal
    return loss, (
        list(np.float32(normal(0, 0.4, (WEIGHTS, WIDTH, WIDTH)))),
        np.float32(normal(size=(ROWS, WIDTH))),
    )


def tightest_plan(loss, args, share):
    try:
        return remat.plan(loss, *args, budget=share)
    except remat.BudgetError as refusal:
        return remat.plan(loss, *args, budget=refusal.minimum_bytes)


@pytest.mark.parametrize("seed", range(4))
def test_the_promise_is_kept_with_equal_gradients(seed):
    loss, args = random_problem(seed)
    plan = tightest_plan(loss, args, 0.7)
    step = compiled_gradient(plan.apply(loss), *args)
    assert step.memory_analysis().temp_size_in_bytes <= plan.budget_bytes
    assert plan.peak_bytes < plan.unplanned_bytes
    assert_trees_close(step(*args), compiled_gradient(loss, *args)(*args))


@pytest.mark.parametrize("seed", range(5, 7))
def test_the_deepest_candidate_has_equal_second_derivatives(seed):
    loss, (ws, x) = random_problem(seed)

    def curvature(f):
        return jax.jit(lambda ws: jax.jvp(jax.value_and_grad(lambda ws: f(ws, x)), (ws,), (ws,)))(ws)

    deepest = ladder(loss, ws, x)[-1]
    assert deepest.extra_flops > 0
    assert_trees_close(curvature(deepest.apply(loss)), curvature(loss), rtol=1e-4)


def test_another_process_makes_the_same_plan(tmp_path):
    script = (
        "import sys, conftest; from tests.planner.test_properties import *; "
        "tightest_plan(*random_problem(1), 0.7).save(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, tmp_path / "plan.json"]
    subprocess.run(
        command, check=True, cwd=Path(__file__).parents[2], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert remat.Plan.load(tmp_path / "plan.json") == tightest_plan(*random_problem(1), 0.7)
