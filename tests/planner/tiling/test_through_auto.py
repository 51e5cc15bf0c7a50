"""Tiling as users reach it, through `auto` and `plan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal

TOKENS, WIDTH, VOCAB = 128, 4, 512
PARAMS = normal(TOKENS, WIDTH), normal(VOCAB, WIDTH)
LABELS = np.arange(TOKENS) * 7 % VOCAB
BUDGET = TOKENS * VOCAB * 4 // 2


def head(params, rows):
    x, embed = params
    return -jax.nn.log_softmax(x @ embed.T)[rows, LABELS].mean()


def in_scan(params, rows):
    x, embed = params
    return lax.scan(lambda total, scale: (total + head((x * scale, embed), rows), None), 0.0, jnp.ones(2))[0]


@pytest.mark.parametrize("loss", [head, in_scan])
def test_a_proof_from_constant_indices_does_not_outlive_them(loss):
    rows = np.arange(TOKENS)

    def closure(params):
        return loss(params, rows)

    plan = remat.plan(closure, PARAMS, budget=BUDGET)
    ours, theirs = (compiled(jax.grad(f), PARAMS)(PARAMS) for f in (plan.apply(closure), closure))
    assert_trees_close(ours, theirs)

    rows = rows[::-1]
    with pytest.raises(ValueError, match="constant indices"):
        plan.apply(closure)(PARAMS)
