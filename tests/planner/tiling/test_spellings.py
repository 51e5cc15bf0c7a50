"""The usual ways to write a language-model head, attention and an MLP: same gradients, less memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal, tiled

TOKENS, WIDTH, VOCAB = 125, 8, 512


def picked(log_probs, labels):
    return jnp.take_along_axis(log_probs, labels[..., None], -1)[..., 0]


def cross_entropy(logits, labels):
    return -picked(jax.nn.log_softmax(logits), labels)


def by_arange(logits, labels, arange=jnp.arange):
    log_probs = jax.nn.log_softmax(logits[:, :-1].reshape(-1, VOCAB))
    return -log_probs[arange(len(log_probs)), labels[:, 1:].reshape(-1)].mean()


def by_two_aranges(logits, labels):
    rows, columns = jnp.arange(len(labels))[:, None], jnp.arange(TOKENS - 1)
    return -jax.nn.log_softmax(logits)[rows, columns, labels[:, 1:]].mean()


def masked_with_z_loss(logits, labels):
    mask = labels % 3 > 0
    z = jax.nn.logsumexp(logits, -1) ** 2
    return ((cross_entropy(logits, labels) * mask).sum() + 1e-4 * z.sum()) / mask.sum()


def ignoring_labels(logits, labels):
    labels = jnp.where(labels % 3 > 0, labels, 2 * VOCAB)  # Out of range, so the lookup gives NaN.
    return (jnp.where(labels < VOCAB, cross_entropy(logits, labels), 0).sum(1) / TOKENS).mean()


def shifted_beside_unshifted(logits, labels):
    return cross_entropy(logits[:, 40:-1], labels[:, 41:]).mean() + (jax.nn.logsumexp(logits, -1) ** 2).mean()


def smoothed(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, VOCAB), 0.1)
    return optax.softmax_cross_entropy(30 * jnp.tanh(logits / 30), targets).mean()


def scattered(logits, labels):
    logits, labels = logits[:, :-1].reshape(-1, VOCAB), labels[:, 1:].reshape(-1)
    targets = jnp.zeros_like(logits).at[jnp.arange(len(labels)), labels].set(1)
    return optax.softmax_cross_entropy(logits, targets).mean()


@jax.custom_vjp
def with_z_loss(logits, targets, weight):
    return z_loss_forward(logits, targets, weight)[0]


def z_loss_forward(logits, targets, weight):
    log_z = jax.nn.logsumexp(logits, -1, keepdims=True)
    slope = (1 + 2 * weight * log_z) * jnp.exp(logits - log_z) - targets
    return (targets * (log_z - logits)).sum(-1) + weight * log_z[..., 0] ** 2, slope


with_z_loss.defvjp(z_loss_forward, lambda slope, g: (g[..., None] * slope, None, jnp.array(0.0)))

HEADS = {
    "take_along_axis": lambda z, y: cross_entropy(z, y).mean(),
    "one_hot": lambda z, y: -(jax.nn.one_hot(y, VOCAB) * jax.nn.log_softmax(z)).sum() / y.size,
    "optax": lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z[:, :-1], y[:, 1:]).mean(),
    "optax safe": lambda z, y: optax.safe_softmax_cross_entropy(z, jax.nn.one_hot(y, VOCAB)).mean(),
    "optax smoothed": smoothed,
    "reshape": lambda z, y: cross_entropy(z.reshape(-1, VOCAB), y.reshape(-1)).mean(),
    "late shift": lambda z, y: -picked(jax.nn.log_softmax(z)[:, 1:], y[:, :-1]).mean(),
    "arange": by_arange,
    "numpy arange": lambda z, y: by_arange(z, y, np.arange),
    "two aranges": by_two_aranges,
    "scatter": scattered,
    "eye": lambda z, y: optax.softmax_cross_entropy(z, jnp.eye(VOCAB)[y]).mean(),
    "custom_vjp": lambda z, y: with_z_loss(z, jax.nn.one_hot(y, VOCAB), 1e-2).mean(),
    "mask and z-loss": masked_with_z_loss,
    "ignored labels": ignoring_labels,
    "shifted beside unshifted": shifted_beside_unshifted,
}


def check(loss, *args, shrinks=3, **options):
    """The tiled loss, once its gradients and its saving are checked."""
    ours = tiled(loss, *args, tiles=8, min_bytes=100_000, **options)
    steps = [compiled(jax.value_and_grad(function), *args) for function in (ours, loss)]
    assert_trees_close(*(step(*args) for step in steps))
    small, large = (step.memory_analysis().temp_size_in_bytes for step in steps)
    assert small < large / shrinks
    return ours


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "batch"), [*((name, 1) for name in HEADS), ("arange", 3), ("two aranges", 2), ("reshape", 2)]
)
def test_heads(name, batch):
    def loss(params, labels):
        x, embed = params
        return HEADS[name](x @ embed.T, labels) + 1e-3 * jnp.sum(embed**2)

    labels = np.random.default_rng(0).integers(VOCAB, size=(batch, TOKENS))
    ours = check(loss, (normal(batch, TOKENS, WIDTH), normal(VOCAB, WIDTH)), labels, shrinks=2)
    (group,) = ours.tilings.groups
    assert group.ends_in_loss
    assert max(way.length for way in group.ways) >= TOKENS - 1


def by_einsum(q, k, v, bias=0.0, dropout=lambda weights: weights):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k) / 2 + bias
    scores = jnp.where(jnp.tril(jnp.ones((TOKENS, TOKENS), bool)), scores, -jnp.inf)
    return jnp.einsum("bhts,bshd->bthd", dropout(jax.nn.softmax(scores)), v)


def with_padding(q, k, v):
    real = k[..., 0, 0] > -2
    return jax.nn.dot_product_attention(q, k, v, mask=real[:, None, :, None] & real[:, None, None, :])


def with_distances(q, k, v):
    position = jnp.arange(TOKENS)
    return by_einsum(q, k, v, bias=-jnp.arange(8)[:, None, None] * abs(position[:, None] - position) / 100)


ATTENTIONS = {
    "einsum": by_einsum,
    "distances": with_distances,
    "dot_product_attention": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "window": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, local_window_size=(9, 0)),
    "padding": with_padding,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length"),
    [*((name, TOKENS) for name in ATTENTIONS), ("einsum", 8), ("dot_product_attention", 4)],
)
def test_attention_with_grouped_queries(name, length):
    def loss(qkv):
        return jnp.sin(ATTENTIONS[name](*qkv)).sum()

    def pick(group):
        return next(way for way in group.ways if way.length == length)

    qkv = normal(1, TOKENS, 8, 4), normal(1, TOKENS, 4, 4), normal(1, TOKENS, 4, 4)[:, ::-1]
    ours = check(loss, qkv, pick=pick, is_loss=False, shrinks=2)
    assert len(ours.tilings.groups) == 1
    assert not ours.tilings.refusals


def test_dropout_has_the_same_bits():
    def loss(qkv, key):
        def dropout(weights):
            return jnp.where(jax.random.bernoulli(key, 0.7, weights.shape), weights / 0.7, 0)

        return jnp.sin(by_einsum(*qkv, dropout=dropout)).sum()

    qkv = normal(3, 1, TOKENS, 8, 4)
    ours = check(loss, tuple(qkv), jax.random.key(0), is_loss=False)
    graph, (group,) = ours.tilings.graph, ours.tilings.groups
    assert any(op.name == "random_bits" for op in graph.ops[group.start : group.stop])
    assert not ours.tilings.refusals


MLPS = {
    "gelu": lambda h: jax.nn.gelu(h)[..., :512],
    "relu": lambda h: jax.nn.relu(h[..., 512:]),
    "gated": lambda h: jax.nn.silu(jnp.split(h, 2, -1)[0]) * jnp.split(h, 2, -1)[1],
}


@pytest.mark.parametrize("name", MLPS)
def test_mlps(name):
    def loss(params):
        x, up, bias, down = params
        return jnp.sin(x + MLPS[name](x @ up + bias) @ down / 100).sum()

    params = normal(2, TOKENS, WIDTH), normal(WIDTH, 1024), normal(1024), normal(512, WIDTH)
    ours = check(
        loss, params, pick=lambda group: group.ways[0 if group.ways[0].length > 2 else 1], is_loss=False
    )
    assert len(ours.tilings.groups) == 1
