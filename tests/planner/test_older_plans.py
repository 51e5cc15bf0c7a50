"""Plans from the first revision of the rules. Do not write the samples again."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from tests.planner.toys import assert_promises_kept

SAMPLES = Path(__file__).parent / "samples"
RNG = np.random.default_rng(0)
RECURRENT = [RNG.normal(0, 0.1, shape).astype(np.float32) for shape in ((32, 32), (197, 8, 32))]
HEAD = [RNG.normal(0, 0.5, shape).astype(np.float32) for shape in ((128, 4), (4, 512))], np.float32(0.3)


def last_output(scan):
    def loss(w, xs):
        def step(h, x):
            h = jnp.tanh(jnp.sin(h @ w) + x)
            return h, h * x

        return scan(step, jnp.ones_like(xs[0]), xs)[1][-1].sum()

    return loss


def scaled_in_a_cond(backward):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))

    def loss(params, scale):
        z, s = params[0] @ params[1], scale * params[1][0, 0]
        return jnp.sin(lax.cond(s < 9, lambda: z * rule(s), lambda: z)).mean()

    return loss


@pytest.mark.parametrize(("name", "scan"), [("planned_scan", lax.scan), ("own_scan", remat.scan)])
def test_loops_keep_the_form_that_was_measured(name, scan):
    plan, loss = remat.Plan.load(SAMPLES / f"{name}.json"), last_output(scan)
    assert_promises_kept(plan.apply(loss), loss, *RECURRENT, budget=plan.budget_bytes)


def test_a_budget_that_such_a_plan_met_is_still_met():
    budget, loss = remat.Plan.load(SAMPLES / "planned_scan.json").budget_bytes, last_output(lax.scan)
    assert_promises_kept(remat.auto(loss, budget=budget), loss, *RECURRENT, budget=budget)


def test_tiles_that_would_split_a_cotangent_need_a_linear_rule(tmp_path):
    plan = remat.Plan.load(SAMPLES / "rule_in_cond.json")
    linear, clipped = scaled_in_a_cond(jnp.negative), scaled_in_a_cond(lambda g: g.clip(-1e-3, 1e-3))
    assert_promises_kept(plan.apply(linear), linear, *HEAD, budget=plan.budget_bytes)
    with pytest.raises(ValueError, match=r"cotangent in parts\. Plan again"):
        plan.apply(clipped)(*HEAD)

    # As a file in a cache, it is replaced.
    fresh = remat.plan(clipped, *HEAD, budget=1.0)
    with mock.patch.object(remat.Plan, "load", return_value=replace(plan, setting=fresh.setting)):
        assert remat.auto(clipped, budget=1.0, cache_dir=tmp_path).plan_for(*HEAD).layout is None
