"""A small pipeline model, and the whole-batch results that a pipeline must equal."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import assert_trees_close

WIDTH = 6


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def layer(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def squared_error(y, labels):
    return jnp.mean((y - labels) ** 2)


def layer_params(stages, width=WIDTH):
    return [
        {"w": normal(index, width, width, scale=width**-0.5), "b": normal(100 + index, width, scale=0.1)}
        for index in range(stages)
    ]


def batch(rows=8, width=WIDTH):
    return normal(200, rows, width), normal(201, rows, width)


def whole_batch(stages, loss_fn, params, x, labels, **options):
    def loss(params):
        y = x
        for stage, own in zip(stages, params, strict=True):
            y = stage(own, y)
        return loss_fn(y, labels)

    return jax.jit(jax.value_and_grad(loss, **options))(params)


def assert_matches_whole_batch(pipe, loss_fn, params, x, labels, **options):
    result = pipe.value_and_grad(pipe.place(params), x, labels, **options)
    assert_trees_close(result, whole_batch(pipe.stages, loss_fn, params, x, labels, has_aux=pipe.has_aux))
    return result
