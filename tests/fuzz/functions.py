"""What the programs call that takes more than a line. Most rules here are not the true derivative."""

import jax
import jax.numpy as jnp
from jax import lax


def with_tangent(x, rule):
    """`sin(x)`, whose tangent is `rule(x, tangent)`."""
    function = jax.custom_jvp(jnp.sin)
    function.defjvp(lambda xs, dxs: (function(*xs), rule(*xs, *dxs)))
    return function(x)


def with_cotangent(x, rule):
    """`tanh(x)`, whose backward rule is `rule(x, cotangent)`."""
    function = jax.custom_vjp(jnp.tanh)
    function.defvjp(lambda x: (jnp.tanh(x), x), lambda x, ct: (rule(x, ct),))
    return function(x)


def with_cotangents(x, w, rule):
    """`x @ w`, where `rule` changes the gradient of `w`."""
    function = jax.custom_vjp(jnp.matmul)
    function.defvjp(
        lambda x, w: (x @ w, (x, w)),
        lambda kept, ct: (ct @ kept[1].T / 2, rule(jnp.einsum("bti,btj->ij", kept[0], ct))),
    )
    return function(x, w)


def positions(x, axis):
    return lax.broadcasted_iota(jnp.int32, x.shape, axis)


def shuffle(x, axis):
    """Indices into the axis, out of order, and with repeats."""
    return jnp.arange(x.shape[axis]) ** 2 % x.shape[axis]


def window(x, axis, start, stop):
    return x[(*[slice(None)] * axis, slice(start, stop))]


def shifted(x, y, axis):
    product = window(x, axis, 1, None) * window(y, axis, 0, -1)
    return jnp.pad(product, [(int(each == axis), 0) for each in range(3)])


def scanned(x, axis):
    def step(carry, row):
        return (jnp.tanh(carry / 2 + row),) * 2

    rows = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(lax.scan(step, jnp.zeros(rows.shape[1:], x.dtype), rows)[1], 0, axis)


def halved(row, times):
    """A loop whose length is data, so that under `vmap` each row stops in its own time."""
    start = 0, lax.stop_gradient(row)
    return lax.while_loop(lambda c: c[0] < times, lambda c: (c[0] + 1, c[1] / 2), start)[1]


def solved(x, w):
    matrix = jnp.eye(len(w)) + jnp.tril(w.astype("float32"), -1) / 2
    columns = x.reshape(-1, len(w)).T.astype("float32")
    return jax.scipy.linalg.solve_triangular(matrix, columns, lower=True).T.reshape(x.shape).astype(x.dtype)


def filtered(x, axis):
    return jnp.fft.ifft(jnp.sin(jnp.fft.fft(x.astype("float32"), axis=axis).real / 4), axis=axis).real * 4


def attention(x, y, mask):
    causal = jnp.arange(x.shape[1])[:, None] >= jnp.arange(x.shape[1])
    scores = jnp.where(causal & mask[:, None], jnp.einsum("bqh,bkh->bqk", x, y) / 4, -1e4)
    return jax.nn.softmax(scores) @ x


def dropout(row, seed):
    return row * jax.random.bernoulli(jax.random.key(seed), 0.8, row.shape)
