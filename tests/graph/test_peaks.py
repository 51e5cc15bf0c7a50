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
