"""Pipelines and nodes run compiled programs, whatever `jax.disable_jit` says."""

import jax
import jax.numpy as jnp

import remat
from tests.helpers import assert_trees_close

W, X = jnp.eye(4) / 2, jnp.ones((4, 4))


def stage(w, x):
    return jnp.sin(x @ w)


def test_a_pipeline():
    pipe = remat.Pipeline([stage, stage], lambda y, _: (y**2).mean(), microbatches=2)
    with jax.disable_jit():
        _, grads = pipe.value_and_grad(pipe.place([W, W]), X)
    expected = jax.grad(lambda ws: (stage(ws[1], stage(ws[0], X)) ** 2).mean())([W, W])
    assert_trees_close(pipe.gather(grads), expected)


def test_a_node():
    node = remat.ScheduleNode(stage, params=W)
    with jax.disable_jit():
        node.forward(X)
        node.backward(X)
    assert_trees_close(node.param_grads, jax.grad(lambda w: stage(w, X).sum())(W))
