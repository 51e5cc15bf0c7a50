import jax
import jax.numpy as jnp
import pytest

from remat.graph.peaks import estimated_temp_bytes
from tests.helpers import temp_bytes

WS, X = jax.ShapeDtypeStruct((8, 16, 128), "f"), jax.ShapeDtypeStruct((1024, 16), "f")


def layer(x, w):
    return x + jnp.tanh(x @ w) @ w.T, None


def scanned(layer):
    return lambda ws, x: jnp.mean(jax.lax.scan(layer, x, ws)[0] ** 2)


def unrolled(ws, x):
    for w in ws:
        x, _ = layer(x, w)
    return jnp.mean(x**2)


def estimate(loss, rows_split=()):
    return estimated_temp_bytes(
        jax.make_jaxpr(jax.value_and_grad(loss))(WS, X), [((),) * 3, (rows_split, ())]
    )


@pytest.mark.parametrize("loss", [unrolled, scanned(layer), scanned(jax.checkpoint(layer))])
def test_the_estimate_is_near_the_compilers_figure(loss):
    assert 0.5 < estimate(loss) / temp_bytes(loss, WS, X) < 1.5


@pytest.mark.parametrize("loss", [unrolled, scanned(jax.checkpoint(layer))])
def test_the_estimate_is_per_device(loss):
    assert estimate(loss, (("data", 4),)) == pytest.approx(estimate(loss) / 4, rel=0.2)


def test_what_fuses_into_a_reduction_takes_no_memory():
    distances = jax.make_jaxpr(lambda x: jnp.exp(-((x[:, None] - x) ** 2)).sum())(X)
    assert estimated_temp_bytes(distances, [((), ())]) == 0


TABLE, IDS = jax.ShapeDtypeStruct((512, 64), "f"), jax.ShapeDtypeStruct((2**16,), "int32")


@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, ids: jax.ops.segment_sum(table[ids], ids, 512),
        lambda table, ids: table[ids.reshape(512, -1)].sum(1),
        lambda table, ids: jax.nn.one_hot(ids[:512], 2**16) @ jnp.tile(table[:, :1], (128, 1)),
    ],
    ids=["messages over edges", "embedding bags", "one-hot"],
)
def test_what_a_gpu_fuses_into_lookups_takes_no_memory(lookup):
    step = jax.make_jaxpr(jax.grad(lambda *args: jnp.tanh(lookup(*args)).sum()))(TABLE, IDS)
    assert estimated_temp_bytes(step, [((), ()), ((),)]) < 2**16 * 64 * 4 / 8


def test_a_batch_stays_split_through_a_scatter():
    route = jax.vmap(lambda x, ids: jnp.zeros((64, 16)).at[ids].add(x) @ jnp.ones((16, 16)))
    jaxpr = jax.make_jaxpr(route)(jnp.zeros((8, 4, 16)), jnp.zeros((8, 4), int))
    whole, split = (
        estimated_temp_bytes(jaxpr, [(rows, (), ()), (rows, ())]) for rows in ((), (("data", 8),))
    )
    assert split < whole / 4
