import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import remat
from remat import ProcessMesh, Shard, dist_attr, shard_tensor
from tests.helpers import assert_trees_close
from tests.loops.helpers import run_in_own_thread

H = np.linspace(0.1, 0.9, 32, dtype="float32").reshape(8, 4)
W = np.linspace(1, 2, 4, dtype="float32")


def step(w, h):
    return jnp.sin(w * h)


def scanned(w, h, checkpoints):
    xs = jnp.stack([h] * 5)
    carry, ys = remat.scan(lambda h, x: (step(w, h + x), h), h, xs, checkpoints=checkpoints)
    return carry + ys[2]


def scanned_plainly(w, h):
    hs = [h]
    for _ in range(5):
        hs.append(step(w, hs[-1] + h))
    return hs[5] + hs[2]


def repeated(w, h, checkpoints):
    def body(carry):
        return carry[0] + 1, step(w, carry[1])

    return remat.while_loop(lambda carry: carry[0] < 2, body, (0, h), max_steps=5, checkpoints=checkpoints)[1]


LOOPS = {
    "nested scan": (functools.partial(scanned, checkpoints=None), scanned_plainly),
    "binomial scan": (functools.partial(scanned, checkpoints=2), scanned_plainly),
    "nested while": (functools.partial(repeated, checkpoints=None), lambda w, h: step(w, step(w, h))),
    "binomial while": (functools.partial(repeated, checkpoints=2), lambda w, h: step(w, step(w, h))),
    "chunks of the sharded axis": (remat.chunked(step, size=6, in_axes=(None, 0)), step),
    "sums over another axis": (
        lambda w, h: (
            h
            * remat.chunked(lambda w, h: step(w, h).sum(1, keepdims=True), size=3, in_axes=-1, reduce="sum")(
                w, h
            )
        ),
        lambda w, h: h * step(w, h).sum(1, keepdims=True),
    ),
}


def with_gradients(fun):
    def run(w, h):
        y, pull_back = jax.vjp(fun, w, h)
        return y, *pull_back(y)

    return jax.jit(run)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", LOOPS)
def test_results_and_gradients_stay_sharded(name, mode):
    loop, plain = LOOPS[name]
    mesh = ProcessMesh([0, 1], ["x"], axis_types=AxisType.Explicit if mode == "explicit" else None)
    if mode == "shard_map":
        loop = jax.shard_map(loop, mesh=mesh.jax_mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    w, h = shard_tensor(W, mesh, []), shard_tensor(H, mesh, [Shard(0)])
    y, d_w, d_h = with_gradients(loop)(w, h)
    assert_trees_close((y, d_w, d_h), with_gradients(plain)(W, H))
    assert [dist_attr(x) for x in (y, d_w, d_h)] == [dist_attr(x) for x in (h, w, h)]


@pytest.mark.parametrize("checkpoints", [None, 2])
def test_shards_of_a_while_loop_stop_separately(checkpoints):
    def grow(w, h):
        def body(carry):
            return w * carry[0], carry[1] + 1

        h, steps = remat.while_loop(lambda c: c[0][0] < 8, body, (h, 0), max_steps=5, checkpoints=checkpoints)
        return h + steps

    mesh = ProcessMesh([0, 1], ["x"]).jax_mesh
    loop = jax.shard_map(grow, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    assert jax.jit(jax.value_and_grad(lambda w: loop(w, jnp.array([1.0, 4.0])).sum()))(2.0) == (
        16 + 3 + 1,
        12 + 4,
    )


@pytest.mark.parametrize(
    ("name", "ids"), [("binomial scan", [0, 1]), ("nested while", [0, 1]), ("nested while", [[0, 1], [2, 3]])]
)
def test_vmap_over_an_explicit_axis(name, ids):
    mesh = ProcessMesh(ids, axis_types=AxisType.Explicit)
    w, h = shard_tensor(W, mesh, []), shard_tensor(H, mesh, [Shard(0)])
    loop, plain = (with_gradients(jax.vmap(fun, (None, 0))) for fun in LOOPS[name])
    assert_trees_close(loop(w, h), plain(W, H))


def test_gradients_of_xs_under_vmap_over_an_explicit_axis():
    def gradients(scan, h):
        def loss(h, xs):
            return scan(lambda h, x: (step(x, h), None), h, xs)[0].sum()

        return jax.jit(jax.vmap(jax.grad(loss, 1), (0, None)))(h, np.stack([W] * 9))

    h = shard_tensor(H, ProcessMesh([0, 1], axis_types=AxisType.Explicit), [Shard(0)])
    assert_trees_close(gradients(remat.scan, h), gradients(jax.lax.scan, H))


@pytest.mark.parametrize("mode", ["auto", "explicit", "explicit vmap", "shard_map"])
def test_running_out_of_steps_fails_on_every_device(mode):
    def forever(h):
        return remat.while_loop(lambda h: h.sum() > 0, jnp.abs, h, max_steps=2)

    mesh = ProcessMesh([[0, 1], [2, 3]], axis_types=AxisType.Explicit if "explicit" in mode else None)
    loop = jax.vmap(forever) if "vmap" in mode else forever
    if mode == "shard_map":
        loop = jax.shard_map(loop, mesh=mesh.jax_mesh, in_specs=P("d0"), out_specs=P("d0"))
    with pytest.raises(RuntimeError, match="max_steps=2"):
        run_in_own_thread(jax.jit(lambda h: loop(h).sum()), shard_tensor(H, mesh, [Shard(0)]))
