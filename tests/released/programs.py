"""The losses and schedules behind the sample files. The files know them by their ops, so do not edit them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import remat


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32) / np.float32(shape[-2] ** 0.5)


def layer(x, w):
    return x + jnp.tanh(x @ w) @ w.T


def unrolled(ws, x, layer=layer):
    for w in ws:
        x = layer(x, w)
    return jnp.mean(x**2)


def scanned(ws, x):
    return jnp.mean(lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0] ** 2)


def classifier(w, x, labels):
    log_probs = jax.nn.log_softmax(x @ w)
    return -jnp.take_along_axis(log_probs, labels[:, None], 1).mean(), log_probs.argmax(1)


def named_layer(x, w):
    return x + jnp.tanh(remat.name(x @ w, "hidden")) @ w.T


def offloading(ws, x):
    x = remat.checkpoint(named_layer, policy=remat.policies.offload_names("hidden"))(x, ws[0])
    return unrolled(ws[1:], x)


def layers(rows=256):
    return [normal(8, 32, seed=seed) for seed in range(6)], normal(rows, 8)


def stacked(rows=256):
    return normal(12, 8, 32), normal(rows, 8)


def sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    return jax.device_put(
        layers(1024), (jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data")))
    )


def labelled():
    return normal(8, 512), normal(256, 8), np.arange(256, dtype=np.int32)


# The loss, a function that makes its arguments, and the options that `remat.plan` was given.
PLANS = {
    "unchanged": (unrolled, layers, {"budget": "1MiB"}),
    "plain": (unrolled, layers, {"budget": 0.6, "tile": False}),
    "tiled": (classifier, labelled, {"budget": 0.3, "has_aux": True}),
    "scanned": (scanned, stacked, {"budget": 0.2, "tile": False}),
    "sharded": (unrolled, sharded, {"budget": 0.6, "tile": False}),
    "offloaded": (offloading, layers, {"budget": 0.7, "tile": False}),
}
# The same for a plan that the CUDA compiler measured for an H100, at the floor that offloading reaches.
ON_H100 = scanned, lambda: stacked(2**14), {"offload": True, "tile": False}

SCHEDULES = {
    "1f1b": {"ranks": 3, "microbatches": 4},
    "zb-h1": {"ranks": 2, "microbatches": 4},
    "interleaved": {"ranks": 2, "microbatches": 4, "chunks": 2},
    "dualpipe-v": {"ranks": 2, "microbatches": 4},
}
