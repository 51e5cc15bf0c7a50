"""Seeded random programs of mixing and non-mixing ops. Whatever is offered must equal the original.

All three axes have one length, so a confusion between them gives wrong numbers rather than a shape error.
"""

import os
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal, tiled

N = 7
SEEDS = range(int(os.environ.get("REMAT_RANDOM_PROGRAMS", "16")))
ORDER = np.array([3, 0, 6, 1, 5, 2, 4])


def centred_tangent(x, axis):
    function = jax.custom_jvp(jnp.sin)
    function.defjvp(lambda xs, dxs: (function(*xs), (dxs[0] - dxs[0].mean(axis, keepdims=True)) * xs[0]))
    return function(x)


def on_last(function):
    return lambda x, y, w, a, b: jnp.moveaxis(function(jnp.moveaxis(x, a, -1), w), -1, a)


def shifted(x, y, w, a, b):
    head, tail = lax.slice_in_dim(x, 1, N, axis=a), lax.slice_in_dim(y, 0, N - 1, axis=a)
    return lax.pad(head * tail, 0.0, [(int(axis == a), 0, 0) for axis in range(3)])


def indexed(x, y, w, a, b):
    index = [slice(None)] * 3
    index[a], index[b] = jnp.arange(N), ORDER
    return y * x[tuple(index)][:, None]


def updated(x, y, w, a, b):
    index = [slice(None)] * 3
    index[a], index[b] = jnp.arange(N), ORDER
    one_hot = jnp.zeros(x.shape).at[tuple(index)].set(1)
    return x.at[tuple(index)].add(y.mean(b)) + one_hot * y


# Each takes two earlier values, a weight matrix and two different axes.
STEPS = [
    lambda x, y, w, a, b: jnp.tanh(x) * y,
    lambda x, y, w, a, b: jax.nn.relu(x + 0.1) + w,
    lambda x, y, w, a, b: x + y.swapaxes(a, b),
    lambda x, y, w, a, b: x.swapaxes(a, b),
    lambda x, y, w, a, b: jax.nn.softmax(x, a) * N,
    lambda x, y, w, a, b: x - y.mean(a, keepdims=True),
    lambda x, y, w, a, b: x * jnp.expand_dims(jax.nn.logsumexp(y, a), b) / 2,
    lambda x, y, w, a, b: x * jnp.tanh(y.sum((a, b)) / N),
    lambda x, y, w, a, b: jnp.where(lax.broadcasted_iota(int, x.shape, a) >= jnp.arange(N), x, y / 2),
    lambda x, y, w, a, b: jnp.sin(x.reshape(-1, N) @ w / 3).reshape(x.shape),
    lambda x, y, w, a, b: jnp.cos(x.reshape(N, -1) * w.reshape(-1)).reshape(x.shape),
    lambda x, y, w, a, b: jnp.tanh(lax.dot_general(x, y, (((a,), (b,)), ((b,), (a,)))) / 3),
    lambda x, y, w, a, b: jnp.flip(x, a),
    lambda x, y, w, a, b: jnp.roll(x, 2, a),
    lambda x, y, w, a, b: x.cumsum(a) / 3,
    lambda x, y, w, a, b: jnp.take(x, ORDER, a),
    lambda x, y, w, a, b: x * jnp.take_along_axis(y, np.expand_dims(np.outer(ORDER, ORDER) % N, a), a),
    lambda x, y, w, a, b: x * jax.random.bernoulli(jax.random.key(a), 0.8, x.shape),
    lambda x, y, w, a, b: x + lax.stop_gradient(y),
    lambda x, y, w, a, b: x.at[(*[slice(None)] * a, ORDER[:3])].add(jnp.take(y, ORDER[3:6], a)),
    lambda x, y, w, a, b: centred_tangent(x, a),
    lambda x, y, w, a, b: jax.checkpoint(lambda x: jax.nn.softmax(x, a) + y)(x),
    on_last(lambda x, w: x @ w / 3),
    on_last(lambda x, w: lax.scan(lambda h, row: (jnp.sin(h + row), None), x, w[:2])[0]),
    shifted,
    indexed,
    updated,
]

# Each takes a value, a weight matrix and an axis, and gives a scalar.
ENDINGS = [
    lambda x, w, a: x.mean(),
    lambda x, w, a: (jnp.sin(x.sum(a)) * w).sum() / (w**2).sum(),
    lambda x, w, a: jnp.log1p((x**2).sum()),
    lambda x, w, a: jnp.sin(lax.slice_in_dim(x, 2, N - 1, axis=a)).sum() / N + (x * w).mean(),
    lambda x, w, a: jnp.cos(lax.slice_in_dim(x, 1, N, axis=a).reshape(-1)).mean() * w[0, 0],
    lambda x, w, a: x.mean() * (x * w).mean(),
    lambda x, w, a: x.mean() + (x * w).max([axis for axis in range(3) if axis != a]).sum(),
]


def program(seed):
    def loss(params):
        rng = random.Random(seed)
        left, right, w = params
        values = [jnp.einsum("ik,jl,kl->ijl", left, right, w[:2]) / 2]
        for _ in range(rng.randint(1, 4)):
            values.append(rng.choice(STEPS)(values[-1], rng.choice(values), w, *rng.sample(range(3), 2)))
        aux = jnp.sin(rng.choice(values)).sum(rng.randrange(3))
        # Without the last term a gradient may be exactly zero, leaving only rounding to compare.
        return rng.choice(ENDINGS)(values[-1], w, rng.randrange(3)) + sum(map(jnp.sum, params)) / 1000, aux

    return loss


def derivatives(function):
    """Values, tangents, gradients with and without the aux output, and a Hessian-vector product."""

    def everything(params):
        direction = jax.tree.map(jnp.cos, params)
        gradient = jax.grad(lambda params: 3 * function(params)[0])
        outs, pullback = jax.vjp(function, params)
        return (
            jax.jvp(function, (params,), (direction,)),
            pullback(jax.tree.map(lambda out: 1 + jnp.cos(out), outs)),
            jax.jvp(gradient, (params,), (direction,)),
        )

    return everything


PARAMS = normal(N, 2), normal(N, N)[::-1], normal(N, N)


def tiled_program(seed):
    rng = random.Random(-seed)
    options = {"tiles": rng.choice([2, 3, 4, N]), "is_loss": rng.random() < 0.7}
    choice = rng.randrange(6)
    return tiled(
        program(seed), PARAMS, min_bytes=2 * N**3, pick=lambda g: g.ways[choice % len(g.ways)], **options
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_tiled_program_equals_the_original(seed):
    ours = tiled_program(seed)
    if ours.tilings.groups:
        transform = partial(jax.value_and_grad, has_aux=True) if seed % 5 else derivatives
        actual, expected = (compiled(transform(f), PARAMS)(PARAMS) for f in (ours, program(seed)))
        assert_trees_close(actual, expected, rtol=2e-4)
    else:
        assert ours.tilings.refusals


def test_the_programs_reach_every_outcome():
    groups = [tiled_program(seed).tilings.groups for seed in SEEDS]
    assert {group.ends_in_loss for found in groups for group in found} == {True, False}
    assert len(SEEDS) / 3 < sum(map(bool, groups)) < len(SEEDS)
