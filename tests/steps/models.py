import jax
import jax.numpy as jnp
import numpy as np
import optax

ADAM = optax.adam(1e-2, eps=1e-3)


def normal(seed, *shape, scale=1.0):
    return scale * np.random.default_rng(seed).standard_normal(shape, np.float32)


WS, X = [normal(n, 8, 64, scale=0.2) for n in range(3)], normal(9, 512, 8)


def loss(ws, x):
    for w in ws:
        x = x + jnp.tanh(x @ w) @ w.T
    return (x**2).mean()


def training(loss, tx=ADAM):
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def total_bytes(jitted, *args):
    found = jitted.lower(*args).compile().memory_analysis()
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + results + found.temp_size_in_bytes


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(np.asarray(b)).max())
