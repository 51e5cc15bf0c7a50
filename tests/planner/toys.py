"""Tiny losses, and a count of the planner's work, for the tests of its front end."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from remat.planner.planning import Planner
from remat.planner.verify.measuring import GradientStep
from tests.helpers import assert_trees_close, compiled_gradient


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / shape[-1] ** 0.5, jnp.float32)


def chain(ws, x):
    for w in ws:
        x = jnp.sin(x @ w)
    return jnp.mean(x**2)


def chain_args(layers=8, rows=128):
    return [normal(8, 8, seed=seed) for seed in range(layers)], normal(rows, 8)


def head(w, x):
    return jnp.mean(jnp.sin(x @ w) ** 2)


def head_args():
    return normal(8, 256), normal(256, 8)


def structs(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def assert_promises_kept(planned, plain, *args, budget, **options):
    step = compiled_gradient(planned, *args, **options)
    assert step.memory_analysis().temp_size_in_bytes <= budget
    assert_trees_close(step(*args), jax.jit(jax.value_and_grad(plain, **options))(*args))


@contextlib.contextmanager
def work():
    """Yields a function that gives how many plans have been made, and how many candidates compiled."""
    with (
        mock.patch.object(Planner, "within", autospec=True, side_effect=Planner.within) as plans,
        mock.patch.object(
            GradientStep, "measure", autospec=True, side_effect=GradientStep.measure
        ) as compiles,
    ):
        yield lambda: (plans.call_count, compiles.call_count)
