import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from remat.graph.axes import Cut, Mixing, Separation, Tile
from remat.graph.ir import flatten
from tests.graph.axes.helpers import separate_batch

BATCH, TIME, HEADS, WIDTH = 3, 128, 2, 128
attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *args, **options: None)


def prove(function, shape, axis=0, dtype="bfloat16"):
    graph = flatten(jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, dtype)))
    return graph, separate_batch(graph, {graph.inputs[0]: axis})


def assert_keeps_the_batch_but_stays_whole(graph, found):
    assert isinstance(found, Separation), found
    assert found.cuts[graph.outputs[0]] == Cut(0)
    assert any(split.drawback for split in found.splits.values())


CUDNN = {
    "causal": lambda x: attend(x, x, x, is_causal=True),
    "shared bias": lambda x: attend(x, x, x, jnp.ones((1, HEADS, TIME, TIME), x.dtype)),
    "a mask for each example": lambda x: attend(x, x, x, mask=x.swapaxes(1, 2) > 0),
    "lengths": lambda x: attend(x, x, x, query_seq_lengths=x[:, :, 0, 0].argmax(1)),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", CUDNN)
def test_cudnn_attention_keeps_examples_apart(name, dtype):
    assert_keeps_the_batch_but_stays_whole(*prove(CUDNN[name], (BATCH, TIME, HEADS, WIDTH), dtype=dtype))


def test_cudnn_attention_mixes_tokens_and_shares_its_dropout_seed():
    shape = BATCH, TIME, HEADS, WIDTH
    assert isinstance(prove(CUDNN["causal"], shape, axis=1)[1], Mixing)
    assert isinstance(
        prove(lambda x: cudnn.dot_product_attention(x, x, x, dropout_rate=0.1), shape)[1], Mixing
    )


def test_splash_attention_keeps_examples_apart_but_not_tokens():
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((TIME, TIME))] * HEADS)
    )
    function, shape = jax.vmap(lambda x: kernel(x, x, x)), (BATCH, HEADS, TIME, WIDTH)
    assert_keeps_the_batch_but_stays_whole(*prove(function, shape))
    assert isinstance(prove(function, shape, axis=2)[1], Mixing)


def test_a_pallas_kernel_separates_only_along_the_axis_of_a_vmap():
    def kernel(x, w, out):
        out[...] = x[...] * w[...] - x[...].sum()

    def centred(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(
            x, jnp.arange(4.0)
        )

    x, tile = np.arange(12, dtype="f").reshape(4, 3), Tile(1, 2)
    graph, found = prove(jax.vmap(centred, 1), x.shape, axis=1, dtype=x.dtype)
    found.run(graph.ops, env := graph.environment([x[:, 1:]]), tile)
    np.testing.assert_array_equal(env[graph.outputs[0]], (x.T * np.arange(4) - x.sum(0)[:, None])[1:])
    assert prove(jax.vmap(centred, 1), x.shape, axis=0, dtype=x.dtype)[1].reason == "has no axis rule"
