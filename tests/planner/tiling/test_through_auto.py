"""Tiling as users reach it, through `auto` and `plan`."""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from remat.graph.axes import revisions
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal
from tests.planner.toys import assert_promises_kept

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


def test_a_proof_from_a_derivative_rule_does_not_outlive_it():
    def with_backward(backward):
        sine = jax.custom_vjp(jnp.sin)
        sine.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (backward(g),))
        return lambda params: sine(params[0] @ params[1].T).sum()

    plan = remat.plan(with_backward(jnp.negative), PARAMS, budget=TOKENS * VOCAB * 2)
    with pytest.raises(ValueError, match="derivative rule"):
        plan.apply(with_backward(jnp.tanh))(PARAMS)


def with_one_hots(params, labels):
    """It has what the second revision of the rules added, so its digest and op order differ there."""
    x, embed = params
    scattered = jnp.zeros((TOKENS, VOCAB)).at[jnp.arange(TOKENS), labels].set(1)
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    hidden = jnp.sin(doubled(x @ embed.T)) @ embed / VOCAB
    scores = jnp.sin((x + hidden) @ embed.T) * scattered
    few = jnp.sin(x @ embed[:64].T)
    picked = few[jnp.arange(TOKENS + 1)[:-1], labels % 64].sum() + (few * jnp.eye(64)[labels % 64]).sum()
    return scores.sum() + picked + jnp.sin(x @ jnp.tile(embed, (8, 1)).T).mean()


def test_a_file_from_the_first_revision_of_the_rules_still_applies():
    """Do not write this sample again: it counts ops, groups and ways as that revision did."""
    plan = remat.Plan.load(Path(__file__).parents[1] / "samples" / "first_rules.json")
    assert plan.identity.revision == revisions.FIRST
    assert_promises_kept(plan.apply(with_one_hots), with_one_hots, PARAMS, LABELS, budget=plan.budget_bytes)

    for revision, words in ((revisions.LATEST, "constant indices"), (revisions.LATEST + 1, "newer remat")):
        other = replace(plan, identity=replace(plan.identity, revision=revision))
        with pytest.raises(ValueError, match=words):
            other.apply(with_one_hots)(PARAMS, LABELS)
