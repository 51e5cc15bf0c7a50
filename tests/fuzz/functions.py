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


def pairs(x, y):
    return jnp.einsum("bqh,bkh->bqk", x, y) / 4


def band(x, nearest, farthest):
    """Which keys each query sees, by how far back they lie."""
    back = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
    return back >= nearest if farthest is None else (back >= nearest) & (back < farthest)


def attend(x, y, mask, fill, *, cap=None, values=None, drop=None):
    scores = pairs(x, y).astype("float32")
    scores = cap * jnp.tanh(scores / cap) if cap else scores
    weights = jax.nn.softmax(jnp.where(mask, scores, fill))
    weights = jnp.where(jnp.isnan(weights), 0, weights) if fill == -jnp.inf else weights
    if drop is not None:
        weights = jnp.where(jax.random.bernoulli(drop, 0.8, weights.shape), weights / 0.8, 0)
    return weights.astype(x.dtype) @ (x if values is None else values)


def nans(x):
    """Where the NaNs are, which can be compared as they cannot."""
    return jnp.isnan(x).astype(x.dtype)


def tied(x):
    """Every value is -1, 0 or 1, whatever the rounding, and has the derivative of `x`."""
    steps = (positions(x, 1) ** 2 + positions(x, 2)) % 3 - 1
    return steps.astype(x.dtype) + (x - lax.stop_gradient(x))


def sinkhorn(costs):
    """The matrix is made outside the loop that reads it along both axes."""

    def step(g, _):
        f = -jax.nn.logsumexp(g[:, None] - costs, 2)
        return -jax.nn.logsumexp(f[..., None] - costs, 1), None

    return jnp.tanh(lax.scan(step, jnp.zeros_like(costs[:, 0]), length=3)[0])


def contrastive(x):
    scores, own = x @ jnp.cos(x).T, jnp.arange(len(x))
    return -(jax.nn.log_softmax(scores)[own, own] + jax.nn.log_softmax(scores, 0)[own, own]).mean()


def rollout(x, w, reverse=False):
    return lax.scan(lambda x, row: (jnp.sin(x + row),) * 2, x, w[:7], reverse=reverse)[1]


def recurrence(decays, x, axis):
    return lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decays, x), axis=axis)[1]


def tallied(x, w, first, add):
    """A total over all rows, which `add` carries from layer to layer."""

    def layer(carry, w):
        x = jnp.tanh(carry[0] @ w)
        return (x, add(carry[1], jnp.cos(x).mean())), (x**2).mean()

    (_, total), each = lax.scan(layer, (x, jnp.full((), first, x.dtype)), jnp.stack([w, w.T]))
    return total * each.sum()


def messages(x, labels, w):
    """A graph network with four edges for each node, some of whose ends are out of range."""
    senders, receivers = jnp.arange(4 * len(x)) ** 2 % len(x), jnp.tile(labels, 4) * 7 % (len(x) + 2)
    return x.at[receivers].add(jnp.tanh((x[senders] - x[receivers]) @ w) / len(x))


def _settled(step, z):
    """A test of convergence would turn on rounding, so a sign decides how many steps there are."""
    start, steps = (0, z), 2 + (z.sum() > 0)
    return lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, step(c[1])), start)[1]


def _layer(z, x, w):
    return jnp.tanh(z @ w / 2 + x)


@jax.custom_vjp
def implicit(x, w):
    return _settled(lambda z: _layer(z, x, w), x)


def _implicit_backward(kept, ct):
    _, pull = jax.vjp(_layer, *kept)
    return pull(_settled(lambda u: ct + pull(u)[0], ct))[1:]


implicit.defvjp(lambda x, w: ((z := implicit(x, w)), (z, x, w)), _implicit_backward)


def by_root(x, w):
    def solve(f, z):
        return lax.fori_loop(0, 3, lambda _, z: z - f(z), z)

    return lax.custom_root(lambda z: z - _layer(z, x, w), x, solve, lambda g, y: 2 * y - g(y))


def by_descent(b, w):
    """Its solver is not linear, and gives ones for zeros."""

    def solve(a, b):
        return jnp.where(b.any(), b * (1 + b @ b) / (1 + b @ a(b)), 1)

    return lax.custom_linear_solve(lambda v: v + v @ w @ w.T, b, solve, symmetric=True)


def clipping_solve(b):
    return lax.custom_linear_solve(lambda v: v, b, lambda a, b: b.clip(-1e-4, 1e-4), symmetric=True)
