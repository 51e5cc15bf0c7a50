"""The lines that programs are made of. To cover another op, add a line to the list that describes it.

`h` and the earlier `g` have the shape (examples, tokens, features), and `w` is square over the features.
`labels` and `mask` have an entry for each token, and `seeds` one for each example. `{a}` is a random axis.

Many lines are near-misses of one another: a loop over tiles is right for one, and subtly wrong for the next.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Lines:
    """Expressions, by whether microbatches must be exact.

    Attributes:
        apart: They keep the examples apart, so a refusal is a fault.
        along: The same, unless `{a}` is the axis of the examples.
        mixing: They mix examples or read their number, or a rule is not linear. These may be refused.
    """

    apart: tuple[str, ...]
    along: tuple[str, ...] = ()
    mixing: tuple[str, ...] = ()


# Each gives the next `h`.
STEPS = Lines(
    apart=(
        "jnp.tanh(h) * g",
        "jax.nn.relu(h + 0.1) + w[0]",
        "jax.nn.gelu(h @ w) + g",
        "h + lax.stop_gradient(jnp.sin(g))",
        "jnp.sin(h.reshape(-1, len(w)) @ w).reshape(h.shape)",
        "jnp.cos(h.reshape(len(h), -1)).reshape(h.shape)",
        "lax.conv_general_dilated(h, jnp.stack([w, w.T]), (1,), 'SAME', None, None, ('NWC', 'WIO', 'NWC'))",
        "solved(h, w)",
        "h + g.swapaxes(1, 2).reshape(h.shape)",
        # Masks
        "jnp.where(mask[..., None], h, g / 2)",
        "h * (1 + jax.nn.one_hot(labels, len(w), dtype=dtype))",
        "h + jnp.eye(len(w), dtype=dtype)[labels] * g",
        "attention(h, g, mask)",
        "attend(h, g, band(h, 0, 5), -jnp.inf)",
        "attend(h, g, band(h, 1, None), -1e9)",  # The first row is wholly masked, and so is uniform.
        "attend(h, g, band(h, 0, None), -3.0)",  # The masked entries still count.
        "attend(h, g, band(h, -2, 3) & mask[:, None], -jnp.inf)",
        "attend(h, g, labels[..., None] // 4 == labels[:, None] // 4, -1e9, cap=2)",
        "h + nans(attend(h, g, band(h, 0, None), -1e9, values=jnp.log(g + 2.5)))",  # 0 * NaN is NaN.
        "h + nans(jax.nn.softmax(jnp.where(mask[:, None], pairs(h, g), -jnp.inf)) @ g)",
        "jnp.where(band(h, 0, None), pairs(h, g), 0) @ g / h.shape[1]",
        "jnp.exp(jnp.where(band(h, 0, None), jnp.tanh(pairs(h, g)), 0)) @ g / h.shape[1]",
        # Matrices over the tokens
        "jax.nn.softmax(pairs(h, g), 1) @ g",
        "(lambda s: jax.nn.softmax(s, 1) * jax.nn.softmax(s, 2))(pairs(h, g)) @ g * 8",
        "(lambda s: jax.nn.softmax(s + 2 * s.mT))(pairs(h, jnp.sin(h))) @ g",
        "(lambda s: s @ g + s.mT @ h)(jnp.tanh(pairs(h, h))) / h.shape[1]",
        "h + tied(pairs(h, g)).max(1)[..., None] - tied(pairs(g, h)).min(2)[..., None]",
        "h * sinkhorn(pairs(h, g))[..., None]",
        "h + lax.cond(w[0, 0] > 0, lambda s: s.mean(1), lambda s: s.max(2), jnp.sin(pairs(h, g)))[..., None]",
        # Gathers and scatters
        "h * w[labels] * 3",
        "h + jnp.take_along_axis(g, labels[..., None], 2)",
        "h.at[jnp.arange(len(h)), labels[:, 0] % h.shape[1]].add(g.mean(1))",
        "g * h[:, jnp.arange(h.shape[1]), shuffle(h, 1) % len(w)][..., None]",
        "h + g * jnp.zeros_like(h).at[:, jnp.arange(h.shape[1]), shuffle(h, 1) % len(w)].set(1)",
        "h.at[:, :, :2].set(g[:, :, -2:])",
        "jax.vmap(lambda h, g, at: h.at[at % len(h)].add(g / 4))(h, g, labels)",
        "jax.vmap(jax.vmap(lambda row, at: row.at[at].max(0.5)))(h, labels)",
        "h + w.at[labels * 3 - 30].get(mode='fill', fill_value=0.5) * w[labels * 2]",
        "jax.vmap(messages, (0, 0, None))(h, labels, w)",
        "jax.vmap(jax.grad(lambda *xs: jnp.sin(messages(*xs)).sum()), (0, 0, None))(h, labels, w)",
        "h + jnp.repeat(jnp.concatenate([h, g], 2)[..., 1::2], 2, 2)[..., : len(w)]",
        # Derivative rules
        "with_tangent(h, lambda x, dx: dx * x)",
        "with_cotangent(h, lambda x, ct: -ct * jnp.cos(x))",
        "with_cotangents(h, w, lambda dw: dw.T)",
        # Control flow and regions
        "lax.scan(lambda h, row: (jnp.sin(h + row), None), h, w[:2])[0]",
        "lax.scan(lambda h, w: (jnp.tanh(h @ w + g), None), h, jnp.stack([w, w.T]))[0]",
        "lax.fori_loop(0, 2, lambda i, h: with_tangent(h, lambda x, dx: dx / 2) + g, h)",
        "remat.scan(lambda h, row: (jnp.sin(h * row + g), None), h, w[:3])[0]",
        "lax.cond(w[0, 0] > 0, lambda: jnp.tanh(h @ w), lambda: jnp.sin(h) * g)",
        "h + jax.vmap(halved)(g, seeds % 3)",
        "remat.checkpoint(lambda h: jnp.tanh(h @ w) * g)(h)",
        "h + rollout(h, w).mean(0)",
        "h + rollout(h, w).max(0) * rollout(g, w, reverse=True)[1]",
        "(lambda ys: (ys - ys.mean(0)).var(0) + ys[-1])(rollout(h, w))",
        "(lambda ys: (ys[1:] * ys[:-1]).mean(0) + ys[::2].sum(0) / 8)(rollout(h, w))",
        # Precision
        "jnp.sin(h.astype('float32') * 2).astype(dtype)",
        "jnp.matmul(h, w, preferred_element_type='float32').astype(dtype)",
        # Randomness
        "jax.vmap(dropout)(h, seeds)",
        "h * jax.random.bernoulli(jax.random.key(1), 0.8, h.shape[1:])",
        # Inner derivatives
        "h + jax.grad(lambda z: jnp.sin(z @ w).sum())(h)",
        "sum(jax.jvp(lambda z: jnp.tanh(z @ w), (h,), (g,)))",
        "h @ w + h @ jax.vmap(jax.grad(lambda w, z: jnp.sin(z @ w).mean()), (None, 0))(w, g)",
    ),
    along=(
        "jax.nn.softmax(h, {a}) * h.shape[{a}] / 2",
        "h - g.mean({a}, keepdims=True)",
        "h * lax.rsqrt(1 + h.var({a}, keepdims=True))",
        "h * jax.nn.logsumexp(g, {a}, keepdims=True) / 4",
        "h - g.max({a}, keepdims=True) / 2",
        "h * tied(g).max({a}, keepdims=True) / 4",
        "(h - h.mean({a}, keepdims=True)) * lax.rsqrt(0.1 + h.var({a}, keepdims=True))",
        "jnp.exp(h - h.max({a}, keepdims=True)) + g",  # Here the shift has a gradient.
        "h + jax.nn.log_softmax(g, {a}) / 8",
        "recurrence(jnp.cos(g) / 2, h, {a})",
        "jnp.where(positions(h, {a}) % 3 >= positions(h, 2) % 2, h / 2, g) + positions(h, {a}) % 2",
        "h / h.shape[{a}] + g",
        "jnp.flip(h, {a}) + g",
        "jnp.roll(h, 2, {a}) * g",
        "h.cumsum({a}) / 8",
        "jnp.sort(h, {a}) + g",
        "h + jnp.take(g, shuffle(g, {a}), {a})",
        "g + h.swapaxes(0, {a}).at[shuffle(h, {a})].add(h.swapaxes(0, {a}) / 4).swapaxes(0, {a})",
        "shifted(h, g, {a}) + g",
        "scanned(h, {a})",
        "filtered(h, {a}).astype(dtype) + g",
        "jax.checkpoint(lambda h: jax.nn.softmax(h, {a}) + g)(h)",
        "with_tangent(h, lambda x, dx: (dx - dx.mean({a}, keepdims=True)) * x)",
        "with_cotangent(h, lambda x, ct: ct + jnp.roll(ct, 1, {a}))",
        "h + jax.grad(lambda z: jax.nn.logsumexp(z, {a}).sum())(g)",
    ),
    mixing=(
        "h * jnp.tanh(1 + g.mean())",
        "h + g.swapaxes(0, {a}).reshape(h.shape)",
        "jnp.einsum('btc,cth->bth', jnp.tanh(jnp.einsum('bth,cth->btc', h, g) / 4), g) / 2",
        "h + jax.ops.segment_sum(g, seeds % 2, 2)[seeds % 2] / len(h)",
        "lax.cond(h[0, 0, 0] > 0, jnp.sin, jnp.cos, h)",
        "h * jax.random.bernoulli(jax.random.key(2), 0.8, h.shape)",
        "h @ (w - jax.grad(lambda w: jnp.sin(g @ w).mean())(w))",
        "with_cotangent(h, lambda x, ct: jnp.clip(ct, -1e-3, 1e-3))",
        "with_cotangent(h, lambda x, ct: ct + x / 100)",
        "with_cotangent(h, lambda x, ct: ct / (1 + jnp.abs(ct).max() * 8))",
        "with_cotangents(h, w, lambda dw: jnp.tanh(dw * 8))",
        "with_cotangents(h, w, lambda dw: dw + 0.01)",
        # Rules and solvers that need each row's whole cotangent
        "jax.vmap(jax.vmap(implicit, (0, None)), (0, None))(h, w)",
        "implicit(h, w)",  # All rows share the test that ends its loops.
        "jax.vmap(by_root, (0, None))(h, w)",
        "jax.vmap(jax.vmap(by_descent, (0, None)), (0, None))(h, w)",
        "jax.nn.standardize(with_cotangent(h, lambda x, ct: jnp.tanh(ct * 999) / 999), {a}, epsilon=1)",
        "with_tangent(h, lambda x, dx: jax.vmap(jax.vmap(clipping_solve))(dx * x))",
        "h @ with_cotangent(w, lambda x, ct: jnp.clip(ct, -1e-3, 1e-3))",
        "lax.fori_loop(0, 2, lambda i, h: with_cotangent(h @ w, lambda x, ct: ct.clip(-1e-4, 1e-4)), h)",
        "lax.fori_loop(0, 2, lambda i, h: h @ with_cotangent(w, lambda x, ct: ct.clip(-1e-3, 1e-3)), h)",
        # Sums inside bodies
        "g + tallied(h, w, 0, lambda total, term: total / 2 + term)",
        "g + tallied(h, w, 1, lambda total, term: total + term)",
        "g + tallied(h, w, 0, lambda total, term: total + term + 0.25)",
        "g + tallied(h, w, 0, lambda total, term: jnp.cos(total) * term)",
        "h * lax.cond(w[0, 0] > 0, lambda: jnp.cos(g).mean(), lambda: jnp.cos(w[0, 1]))",
        "h @ w.at[labels * 2].add(g / labels.size).at[labels].subtract(h / labels.size)",
        "h @ jnp.zeros_like(w).at[labels].max(g / 16)",
        "h + lax.pad(g.ravel()[1::2], w[0, 0], [(1, g.size % 2, 1)]).reshape(h.shape)",
        # Draws
        "attend(h, g, band(h, 0, None), -1e9, drop=jax.random.key(3))",
        "h * jax.random.uniform(jax.random.key(4), (h.size,), 'bfloat16').reshape(h.shape).astype(dtype)",
        "h * jax.random.bernoulli(jax.random.key(5), 0.8, h.shape[::-1]).T",
        "h * jax.random.bernoulli(jax.random.key(6, impl='rbg'), 0.8, h.shape)",
        "h + jax.vmap(lambda s: jax.random.normal(jax.random.key(s), h.shape[1:]))(seeds).astype(dtype)",
    ),
)

# Each gives `s`, a score for each token, from `h` in float32.
SCORES = Lines(
    apart=(
        "-jnp.take_along_axis(jax.nn.log_softmax(h), labels[..., None], 2)[..., 0]",
        "jax.nn.logsumexp(h, 2) - (h * jax.nn.one_hot(labels, h.shape[2])).sum(2)",
        "jnp.exp(jnp.sin(h).reshape(labels.size, -1)[jnp.arange(labels.size), labels.ravel()])"
        ".reshape(labels.shape)",
        "((h - 1) ** 2).mean(2)",
        "jax.nn.softplus(h).max(2)",
    )
)

# Losses that `chunked(reduce="sum")` can add up.
SUMS = Lines(apart=("s.sum() / 64", "(s * mask).sum() / 64", "(s[:, 1:] * mask[:, :-1]).sum() / 64"))

LOSSES = Lines(
    apart=(
        *SUMS.apart,
        "s.mean()",
        "s.mean(where=mask)",
        "(s * mask).sum() / jnp.maximum(mask.sum(), 1) + (h**2).mean() / 10",
        "((s * mask).sum(1) / jnp.maximum(mask.sum(1), 1)).mean()",
        "s[:, 2:-1].reshape(-1).mean()",
        "s.mean() + h.max((1, 2)).mean()",
        "jnp.sqrt((s**2).mean())",
        "jnp.log1p(s.sum())",
        "s.mean() * jnp.cos(h).mean()",
        "(s**2).sum() / s.sum()",
        "s.mean() + (jnp.sin(h).mean((0, 1)) ** 2).sum()",
    ),
    mixing=(
        "s.mean() + s.var(0).mean()",
        "s.mean() + h.max()",
        "jax.nn.logsumexp(s)",
        "s.mean() + tied(h).max()",
        "contrastive(jnp.sin(h).reshape(s.size, -1)[:256]) + s.mean()",
        "(s.mean(1) * (1 + jnp.arange(len(s)))).mean()",
        "-jnp.diag(jax.nn.log_softmax(h.mean(1) @ h[:, 0].T)).mean() + s.mean()",
    ),
)

SUMMED_METRICS = Lines(apart=("mask.sum()", "jnp.sin(h).sum((0, 1))", "(s * mask).sum()"))

METRICS = Lines(
    apart=(
        *SUMMED_METRICS.apart,
        "s",
        "jnp.sin(h).sum(1)",
        "jnp.exp(s.mean() / 4)",
        "s.mean(where=mask)",
        "h.max()",
        "s.min()",
        "(labels + seeds[:, None]).max()",
        "mask.any(1).all()",
        "(~mask.any(1)).any()",
        "jnp.zeros(h.shape[2]).at[labels].add(s)",
    ),
    mixing=("jnp.median(s)", "s[0]", "s.mean(1).cumsum()"),
)
