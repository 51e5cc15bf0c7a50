"""Losses whose large values pass through more than matmuls and elementwise ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal, tiled, tilings_of

ROWS, WIDE = 61, 64
PARAMS = normal(ROWS, 4), normal(4, WIDE) / 2
LARGE = ROWS * WIDE * 2


def loss_through(middle):
    return lambda params: jnp.sin(middle(params[0] @ params[1]) + 1).mean()


def solved(z):
    a = z.reshape(-1, 8, 8)
    return jnp.linalg.solve(a @ a.mT / 8 + jnp.eye(8), a)


def halved(z):
    def scale(row):
        return lax.while_loop(lambda s: (s * row).max() > 1, lambda s: s / 2, 1.0)

    return z * jax.vmap(scale)(lax.stop_gradient(z))[:, None]


def with_gain(z):
    gain = jax.custom_vjp(jnp.multiply)
    gain.defvjp(lambda z, s: (z * s, (z, s)), lambda kept, g: (2 * g * kept[1], 3 * (g * kept[0]).sum()))
    return gain(z, jnp.float32(2))


MIDDLES = {
    "FFT": lambda z: jnp.fft.irfft(jnp.fft.rfft(z) ** 2) / 8,
    "solve": solved,
    "while": halved,
    "tally": lambda z: jax.ops.segment_sum(z, np.arange(ROWS) % 3, 3).mean(1),
    "rule that sums": with_gain,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIDDLES)
def test_uneven_tiles_keep_the_gradient(name):
    loss = loss_through(MIDDLES[name])
    ours = tiled(loss, PARAMS, min_bytes=LARGE, pick=lambda g: next(w for w in g.ways if w.length == ROWS))
    assert ours.tilings.groups
    assert_trees_close(*(compiled(jax.value_and_grad(f), PARAMS)(PARAMS) for f in (ours, loss)), rtol=1e-4)


def test_a_spectral_loss_fits_in_less_than_its_signal():
    loss, params = loss_through(MIDDLES["FFT"]), (normal(512, 4), normal(4, 256) / 4)
    plan = remat.plan(loss, params, budget=512 * 256 * 4 // 2)
    gradients = (compiled(jax.grad(f), params)(params) for f in (plan.apply(loss), loss))
    assert_trees_close(*gradients, rtol=1e-4)


def by_one_descent_step(b):
    return lax.custom_linear_solve(lambda v: 2 * v, b, lambda a, b: b * (b @ b) / (b @ a(b)), symmetric=True)


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (jax.vmap(by_one_descent_step), "not proved linear"),
        (lambda z: lax.map(jnp.cumsum, z), "one row at a time"),
    ],
    ids=["iterative solver", "map"],
)
def test_an_op_with_a_drawback_is_left_whole(middle, words):
    tilings = tilings_of(loss_through(middle), PARAMS, min_bytes=LARGE)
    assert not tilings.groups
    assert any(words in reason for reason in tilings.refusals.values())


def in_half(z):
    return jnp.tanh(z.astype("float16")).astype("float32")


def with_half_rule(z):
    function = jax.custom_jvp(jnp.tanh)
    function.defjvp(lambda zs, dots: (jnp.tanh(*zs), dots[0].astype("float16").astype("float32")))
    return function(z)


HIDDEN_HALVES = {
    "scan": lambda z: lax.scan(lambda z, _: (in_half(z), None), z, length=2)[0],
    "cond": lambda z: lax.cond(jnp.ones(2).sum() > 0, in_half, jnp.sin, z),
    "rule": with_half_rule,
}


@pytest.mark.parametrize("name", HIDDEN_HALVES)
def test_float16_in_a_body_sees_the_loss_scale(name):
    def loss(params):
        return 2.0**-16 * loss_through(HIDDEN_HALVES[name])(params)

    ours = tiled(loss, PARAMS, min_bytes=LARGE)
    assert ours.tilings.groups
    gradients = (compiled(jax.grad(lambda p, f=f: 2.0**28 * f(p)), PARAMS)(PARAMS) for f in (ours, loss))
    assert_trees_close(*gradients, rtol=1e-2)
