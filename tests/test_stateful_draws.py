"""`lax.rng_uniform` takes no key, so a replay would draw other numbers than the forward pass used."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import remat
from tests.helpers import assert_trees_close

W = jnp.ones((64, 8))


def noisy(w):
    noise = lax.rng_uniform(0.0, 1.0, w.shape)
    return jnp.sin(jnp.sin(w * noise)).sum(), noise


def at_the_floor(fun):
    return remat.frontier(fun, W, has_aux=True, points=2)[0].apply(fun)


@pytest.mark.parametrize("wrap", [remat.checkpoint, at_the_floor])
def test_the_gradient_is_that_of_the_numbers_drawn(wrap):
    (_, noise), gradient = jax.jit(jax.value_and_grad(wrap(noisy), has_aux=True))(W)
    assert_trees_close(gradient, jax.grad(lambda w: jnp.sin(jnp.sin(w * noise)).sum())(W))


def test_a_loop_does_not_repeat_a_draw():
    def loss(w):
        return remat.scan(lambda total, _: (total + (drawn := noisy(w))[0], drawn[1]), 0.0, length=4)

    with pytest.warns(remat.RematWarning, match="rng_uniform"):
        (_, noise), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(W)
    assert_trees_close(gradient, jax.grad(lambda w: jnp.sin(jnp.sin(w * noise)).sum())(W))
