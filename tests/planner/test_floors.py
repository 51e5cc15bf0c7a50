"""The floor is about as low as a checkpoint by hand would bring it, wherever the residuals come from."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType

import remat
from tests.helpers import temp_bytes
from tests.planner.toys import assert_promises_kept, normal


def from_data_alone(wrap, scale, ys, field):
    return lax.scan(wrap(lambda c, y: (c + scale * (y + field), None)), field, ys)[0].mean()


def transposed_slices(wrap, ws, x):
    return lax.scan(wrap(lambda h, w: (jnp.tanh(h @ w.T), None)), x, ws)[0].sum()


def weight_in_a_branch(wrap, w, xs):
    def step(h, x):
        return lax.cond(x[0] > 0, lambda h: jnp.tanh(h @ w), lambda h: h, h), None

    return lax.scan(wrap(step), xs[0], xs)[0].sum()


def scan_in_a_scan(wrap, w, xs):
    def inner(h, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ jnp.exp(w * xs[0, 0]) / 64 + x), None), h, xs)[0], None

    return lax.scan(wrap(inner), xs[0, 0], xs)[0].sum()


def few_steps_with_no_matmul(wrap, u):
    def step(u):
        k = jnp.fft.fft2(jnp.tile(u, (2, 2)), norm="ortho")
        return jnp.fft.ifft2(k * jnp.fft.fft2(jnp.sin(jnp.fft.ifft2(k * k).real))).real[::2, ::2]

    for _ in range(6):
        u = u + wrap(step)(u)
    return (u**2).sum()


def scan_in_a_shard_map(wrap, w, h, xs):
    def local(w, h, xs):
        h, _ = lax.scan(wrap(lambda h, x: (jnp.tanh(jnp.sin(h @ w) + x), None)), h, xs)
        return lax.psum((h**2).sum(), "d")

    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))
    return jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("d"), jax.P()), out_specs=jax.P())(
        w, h, xs
    )


LOSSES = {
    scan_in_a_shard_map: [(8, 8), (64, 8), (32, 8)],
    from_data_alone: [(1,), (50,), (32, 32)],
    transposed_slices: [(8, 64, 64), (2, 64)],
    weight_in_a_branch: [(64, 64), (8, 64)],
    scan_in_a_scan: [(64, 64), (12, 3, 64)],
    few_steps_with_no_matmul: [(32, 32)],
}


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_the_floor_needs_no_hint(loss):
    args = [normal(*shape) for shape in LOSSES[loss]]
    plain, hinted = (functools.partial(loss, wrap) for wrap in (lambda f: f, jax.checkpoint))
    budget = int(1.15 * temp_bytes(hinted, *args))  # The compiler may pack one more buffer.
    assert_promises_kept(remat.auto(plain, budget=budget), plain, *args, budget=budget)


def test_a_hint_does_not_hide_a_body_from_tiling():
    def loss(w, xs):
        return lax.map(jax.checkpoint(lambda x: jnp.tanh(jnp.cos(x[:, None] * x) @ w).sum()), xs).sum()

    args = normal(64), normal(8, 64)
    budget = temp_bytes(loss, *args) // 4
    assert_promises_kept(remat.auto(loss, budget=budget), loss, *args, budget=budget)


@pytest.mark.slow
@pytest.mark.parametrize(("reverse", "row"), [(False, -1), (True, 0)])
def test_a_scan_s_last_output_is_not_stacked(reverse, row):
    def loss(w, xs):
        def step(h, x):
            h = jnp.tanh(jnp.sin(h @ w) + x)
            return h, (h.sum(), h * x, jax.random.key((9 * x[0, 0]).astype(int)))

        sums, ys, keys = lax.scan(step, xs[0], xs, reverse=reverse)[1]
        return ys[row].sum() * jax.random.uniform(keys[row]) + sums.mean()

    w, xs = normal(8, 8), normal(100, 32, 8)
    assert_promises_kept(remat.auto(loss, budget=xs.nbytes), loss, w, xs, budget=xs.nbytes)


def attend(q):
    return jax.nn.softmax(q @ q.mT) @ q


def auto_axes(fun):
    return jax.sharding.auto_axes(fun, out_sharding=jax.P())


ON_TWO_MESHES = {
    "within": lambda q: auto_axes(attend)(q),
    "around": lambda q: auto_axes(jax.nn.softmax)(q @ q.mT) @ q,
}


@pytest.mark.parametrize("name", ON_TWO_MESHES)
def test_tiles_and_auto_axes(name):
    def loss(w, x):
        return (ON_TWO_MESHES[name](x @ w) ** 2).mean()

    with jax.set_mesh(jax.make_mesh((1,), ("x",), axis_types=(AxisType.Explicit,))):
        args = normal(8, 8), normal(2, 256, 8)
        budget = temp_bytes(loss, *args) // 4
        assert_promises_kept(remat.auto(loss, budget=budget), loss, *args, budget=budget)
