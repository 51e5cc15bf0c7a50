import jax
import jax.numpy as jnp
import pytest

import remat
from remat import Pipeline
from tests.pipeline.meters import peak_bytes
from tests.pipeline.models import batch, layer, layer_params, normal, squared_error

ROWS, WIDTH = 512, 8
ACTIVATION = ROWS * WIDTH * 4


def deep(params, x):
    for _ in range(4):
        x = layer(params, x)
    return x


def peaks(monkeypatch, stage, params, microbatches, rows=ROWS, width=WIDTH, **options):
    pipe = Pipeline([stage] * 2, squared_error, microbatches=microbatches, **options)
    params, (x, labels) = pipe.place(params), pipe.place(batch(rows * microbatches, width))
    return peak_bytes(lambda: pipe.value_and_grad(params, x, labels), monkeypatch)


@pytest.mark.slow
def test_memory_follows_the_schedule(monkeypatch):
    params = layer_params(2, WIDTH)
    few, many = (peaks(monkeypatch, deep, params, microbatches) for microbatches in (4, 12))
    assert all(abs(many[device] - few[device]) < ACTIVATION / 10 for device in range(2))
    gpipe = peaks(monkeypatch, deep, params, 12, schedule="gpipe")
    assert gpipe[0] > many[0] + 10 * 4 * ACTIVATION
    assert peaks(monkeypatch, remat.checkpoint(deep), params, 12, schedule="gpipe")[0] < gpipe[0] / 3


@pytest.mark.slow
def test_no_microbatch_holds_the_weights_or_their_casts(monkeypatch):
    def stage(ws, x):
        def step(x, w):
            return jnp.tanh(x @ w.astype(jnp.bfloat16).T), None

        return jax.lax.scan(step, step(x.astype(jnp.bfloat16), ws[0])[0], ws[1:])[0]

    ws = normal(0, 3, 256, 256)
    one, many = (peaks(monkeypatch, stage, [ws, ws], count, 1, 256, schedule="zb-h2") for count in (1, 6))
    assert all(many[device] - one[device] < ws[0].nbytes / 4 for device in range(2))
