"""Layers that are alike share one region, and those that only look alike do not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.compat.jaxprs import inner_jaxprs
from remat.planner.options.cuts import segment_bounds
from remat.planner.solver.steps import Choice, Layout, Span
from remat.planner.trace.program import Program
from remat.planner.verify.measuring import GradientStep
from tests.helpers import assert_trees_close

WEIGHTS = list(jax.random.normal(jax.random.key(0), (6, 16, 16)) / 4)
X = jax.random.normal(jax.random.key(1), (256, 16))
SOFTMAX = functools.partial(jax.nn.softmax, axis=-1, where=None)


def scaled_slope(scale, plain=lambda x: x):
    function = jax.custom_jvp(plain)
    function.defjvp(lambda primals, tangents: (plain(*primals), scale * tangents[0]))
    return function


scaled_gradient = jax.custom_vjp(lambda scales, x: x, nondiff_argnums=(0,))
scaled_gradient.defvjp(lambda scales, x: (x, None), lambda scales, _, g: (scales[0] * g,))


TWISTS = {
    "softmax": lambda n, x: jax.nn.softmax(x),
    "literal": lambda n, x: x * (1 + n / 8),
    "constant": lambda n, x: x * np.full(16, 1 + n / 8, "f"),
    "parameter": lambda n, x: x ** (n + 1),
    "axis": lambda n, x: jax.nn.softmax(x.reshape(16, 16, 16), n % 3).reshape(x.shape),
    "rule": lambda n, x: scaled_slope(1 + n / 8)(x),
    "rule for softmax": lambda n, x: scaled_slope(1 + n / 8, SOFTMAX)(x),
    "rule for relu": lambda n, x: scaled_slope(1 + n / 8, jax.nn.relu)(x),
    "backward rule": lambda n, x: scaled_gradient([1 + n / 8], x),
}


@pytest.mark.slow
@pytest.mark.parametrize("twist", TWISTS)
def test_regions_are_shared_only_if_they_are_one_function(twist):
    def loss(ws, x):
        for n, w in enumerate(ws):
            x = x + jnp.sin(TWISTS[twist](n, jnp.tanh(x @ w)))
        return (x**2).mean()

    planned = remat.plan(loss, WEIGHTS, X, budget=0.6, tile=False).apply(loss)
    assert_trees_close(jax.jit(jax.grad(planned))(WEIGHTS, X), jax.jit(jax.grad(loss))(WEIGHTS, X), 1e-4)


def test_layers_that_are_alike_are_traced_once():
    def loss(ws, x):
        for w in ws:
            x = x + jax.nn.softmax(jnp.sin(x @ w))
        return (x**2).mean()

    step = GradientStep.of(Program(loss, (WEIGHTS, X), None), 0)
    bounds = segment_bounds(step.block(tile=False))
    layout = Layout(tuple(Span(*each, Choice(region=True)) for each in bounds), fence=False)
    eqns = jax.make_jaxpr(step.planned(layout))(*WEIGHTS, X).eqns
    bodies = [body for eqn in eqns for body in inner_jaxprs(eqn)]
    assert len(set(map(id, bodies))) <= len(bodies) - 2
