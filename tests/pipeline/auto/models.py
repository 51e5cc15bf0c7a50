"""Tiny models, and the comparison with the unsplit loss that most tests make."""

import jax
import jax.numpy as jnp
import numpy as np

import remat
from tests.helpers import assert_trees_close

WIDTH, VOCAB, TOKENS = 8, 11, 5


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


def mlp_params(layers=2):
    return [normal(layer, WIDTH, WIDTH) for layer in range(layers)]


def mlp(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x


def masked_batch(rows=6):
    """The first two examples are all padding, and the rest have different amounts of it."""
    return {"x": normal(9, rows, WIDTH), "mask": np.arange(WIDTH) < np.arange(rows)[:, None] * 2 - 2}


def lm_params(layers):
    return {
        "embed": normal(0, VOCAB, WIDTH),
        "blocks": {"w": normal(1, layers, WIDTH, WIDTH), "b": normal(2, layers, WIDTH)},
    }


def tokens(rows=4, length=TOKENS):
    return np.random.default_rng(rows).integers(VOCAB, size=(rows, length), dtype=np.int32)


def block(p, x):
    return x + jnp.tanh(x @ p["w"] + p["b"])


def scanned(blocks, x, block=block, **options):
    return jax.lax.scan(lambda x, p: (block(p, x), None), x, blocks, **options)[0]


def indexed(blocks, x, block=block):
    for layer in range(len(blocks["w"])):
        x = block({name: stack[layer] for name, stack in blocks.items()}, x)
    return x


def lm_loss(body=scanned):
    """The embedding is tied to the head."""

    def loss(params, ids):
        x = body(params["blocks"], params["embed"][ids])
        return ((x @ params["embed"].T - ids[..., None]) ** 2).mean()

    return loss


def pipeline(loss, ranks=2, microbatches=2, **options):
    return remat.auto_pipeline(loss, devices=jax.devices()[:ranks], microbatches=microbatches, **options)


def check(loss, params, batch, *, rtol=1e-5, **options):
    """The pipeline gives the unsplit loss's results and gradients. Returns it and its placed parameters."""
    pipe = pipeline(loss, **options)
    placed = pipe.place(params, batch)
    result, gradients = pipe.value_and_grad(placed, batch)
    expected = jax.jit(jax.value_and_grad(loss, has_aux=options.get("has_aux", False)))(params, batch)
    assert_trees_close((result, pipe.gather(gradients)), expected, rtol)
    return pipe, placed
