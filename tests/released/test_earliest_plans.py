"""Plans of version 1 from before commit 70cfb30, whose planners numbered ops in other ways.

Never write the files again.
"""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from tests.helpers import assert_trees_close
from tests.planner.tiling.test_through_auto import LABELS, PARAMS, TOKENS, VOCAB
from tests.planner.toys import assert_promises_kept, chain, chain_args, head, head_args

SAMPLES = Path(__file__).parent / "plans"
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


def with_one_hots(params, labels):
    x, embed = params
    scattered = jnp.zeros((TOKENS, VOCAB)).at[jnp.arange(TOKENS), labels].set(1)
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    hidden = jnp.sin(doubled(x @ embed.T)) @ embed / VOCAB
    scores = jnp.sin((x + hidden) @ embed.T) * scattered
    few = jnp.sin(x @ embed[:64].T)
    picked = few[jnp.arange(TOKENS + 1)[:-1], labels % 64].sum() + (few * jnp.eye(64)[labels % 64]).sum()
    return scores.sum() + picked + jnp.sin(x @ jnp.tile(embed, (8, 1)).T).mean()


SAMPLE_CALLS = {
    "untiled": (chain, chain_args()),
    "tiled": (head, head_args()),
    "planned_scan": (last_output(lax.scan), RECURRENT),
    "own_scan": (last_output(remat.scan), RECURRENT),
    "first_rules": (with_one_hots, (PARAMS, LABELS)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE_CALLS)
def test_a_plan_applies_within_its_budget(name):
    plan, (loss, args) = remat.Plan.load(SAMPLES / f"{name}.json"), SAMPLE_CALLS[name]
    assert_promises_kept(plan.apply(loss), loss, *args, budget=plan.budget_bytes)


def test_tiles_that_would_give_a_rule_its_cotangent_in_parts_are_never_used():
    plan, clipped = (
        remat.Plan.load(SAMPLES / "rule_in_cond.json"),
        scaled_in_a_cond(lambda g: g.clip(-1e-3, 1e-3)),
    )
    with pytest.raises(remat.BudgetError, match="cannot keep its budget"):
        jax.grad(plan.apply(clipped))(*HEAD)
    planned = replace(plan, budget_bytes=2**30).apply(clipped)
    assert_trees_close(jax.jit(jax.grad(planned))(*HEAD), jax.grad(clipped)(*HEAD))
