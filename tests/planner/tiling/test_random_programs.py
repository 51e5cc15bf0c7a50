"""Random programs, tiled in ways that a plan might not choose. Each must equal the original."""

import os
import random

import jax
import jax.numpy as jnp
import pytest

from tests.fuzz.programs import generate
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, tiled

SEEDS = range(int(os.environ.get("REMAT_RANDOM_PROGRAMS", "12")))


def problem(seed):
    program = generate(seed, dtype="float32")
    loss = program.functions()["loss"]

    def function(params, batch):
        value, aux = loss(params, batch)
        return value, aux.astype(float)

    return program, function


def derivatives(function, forward):
    """Values, gradients with and without the aux output, a Hessian-vector product, and perhaps tangents."""

    def everything(params, batch):
        def of(params):
            return function(params, batch)

        direction = jax.tree.map(jnp.cos, params)
        outs, pullback = jax.vjp(of, params)
        return (
            jax.jvp(of, (params,), (direction,)) if forward else outs,
            pullback(jax.tree.map(lambda out: 1 + jnp.cos(out), outs)),
            jax.jvp(jax.grad(lambda params: 3 * of(params)[0]), (params,), (direction,)),
        )

    return everything


def tiled_program(seed):
    (program, function), rng = problem(seed), random.Random(-seed)
    options = {"tiles": rng.choice([2, 3, 4, 7]), "is_loss": rng.random() < 0.7, "min_bytes": 4096}
    choice = rng.randrange(6)
    return tiled(function, *program.arguments(), pick=lambda g: g.ways[choice % len(g.ways)], **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_tiled_program_equals_the_original(seed):
    (program, plain), ours = problem(seed), tiled_program(seed)
    args, forward = program.arguments(), "with_cotangent" not in program.source

    def result(function):
        transformed = (
            jax.value_and_grad(function, has_aux=True) if seed % 5 else derivatives(function, forward)
        )
        return compiled(transformed, *args)(*args)

    if ours.tilings.groups:
        assert_trees_close(result(ours), result(plain), rtol=2e-4)
    else:
        assert ours.tilings.refusals


def test_the_programs_reach_every_outcome():
    groups = [tiled_program(seed).tilings.groups for seed in SEEDS]
    assert {group.ends_in_loss for found in groups for group in found} == {True, False}
    assert sum(map(bool, groups)) > len(SEEDS) / 2
    assert any(tiled_program(seed).tilings.refusals for seed in SEEDS)
