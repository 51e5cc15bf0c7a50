"""Tiling as users reach it, through `auto` and `plan`."""

from dataclasses import replace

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


def by_scatter(params, rows):
    x, embed = params
    return (jnp.sin(x @ embed.T) * jnp.zeros((TOKENS, VOCAB)).at[rows, LABELS].set(1)).sum()


@pytest.mark.parametrize("loss", [head, in_scan, by_scatter])
@pytest.mark.slow
def test_a_proof_from_constant_indices_does_not_outlive_them(loss):
    rows = np.arange(TOKENS)

    def closure(params):
        return loss(params, rows)

    plan = remat.plan(closure, PARAMS, budget=BUDGET)
    ours, theirs = (compiled(jax.grad(f), PARAMS)(PARAMS) for f in (plan.apply(closure), closure))
    assert_trees_close(ours, theirs)

    rows = rows[::-1]
    planned = replace(plan, budget_bytes=2**30).apply(closure)
    ours, theirs = (compiled(jax.grad(f), PARAMS)(PARAMS) for f in (planned, closure))
    assert_trees_close(ours, theirs)


def test_a_proof_from_a_derivative_rule_does_not_outlive_it():
    def with_backward(backward):
        sine = jax.custom_vjp(jnp.sin)
        sine.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (backward(g),))
        return lambda params: sine(params[0] @ params[1].T).sum()

    plan = remat.plan(with_backward(jnp.negative), PARAMS, budget=TOKENS * VOCAB * 2)
    with pytest.raises(remat.BudgetError, match="derivative rule"):
        jax.grad(plan.apply(with_backward(lambda g: g / jnp.linalg.norm(g))))(PARAMS)
