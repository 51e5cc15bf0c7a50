import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from remat.graph.axes import Cut, Mixing, Separation, Tile, separate_batch
from remat.graph.ir import flatten
from tests.helpers import assert_trees_close

ROWS = 6
X = np.random.default_rng(0).normal(size=(ROWS, ROWS, 4)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(4, 4)).astype(np.float32)
LABELS = np.array([3, 0, 5, 1, 1, 2])


def with_rule(rule):
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvp(lambda primals, tangents: (jnp.sin(primals[0]), rule(*primals, *tangents)))
    return function


centred_tangent = with_rule(lambda x, dx: dx - dx.mean(0))


def with_backward(backward, forward=jnp.sin):
    function = jax.custom_vjp(lambda x, scale: jnp.sin(x))
    function.defvjp(lambda x, scale: (forward(x), x), backward)
    return lambda x: function(x, 2.0)


def layers(step):
    return lambda x: lax.scan(lambda h, w: (step(h, w), h.sum(-1)), x, jnp.stack([W, W.T]))[0]


def noisy(x):
    def step(h, key):
        return h * jax.random.bernoulli(key, 0.5, h.shape), None

    return lax.scan(step, x, jax.random.split(jax.random.key(0), 2))[0]


SEPARABLE = {
    "dot": lambda x: jnp.tanh(x @ W),
    "attention": lambda x: jax.nn.softmax(jnp.einsum("btd,bsd->bts", x, x)) @ x,
    "merged rows": lambda x: (x.reshape(-1, 4) @ W).reshape(x.shape),
    "rows in the middle": lambda x: jnp.exp(x.transpose(1, 0, 2).reshape(-1)).reshape(x.shape).swapaxes(0, 1),
    "positions": lambda x: x * lax.broadcasted_iota(x.dtype, x.shape, 0) + jnp.tri(ROWS)[..., None],
    "arange index": lambda x: x[jnp.arange(ROWS), LABELS],
    "numpy index": lambda x: x[np.arange(ROWS), LABELS],
    "take along": lambda x: jnp.take_along_axis(x, LABELS[:, None, None], 1),
    "updated columns": lambda x: x.at[..., 0].set(-9.0).at[:, 2:4].add(x[:, :2] ** 2),
    "updated in each row": lambda x: jax.vmap(lambda row, i: row.at[i].add(row[0]))(x, LABELS),
    "arange update": lambda x: x.at[jnp.arange(ROWS), LABELS].add(x[:, 0] ** 2),
    "diagonal update": lambda x: x.at[jnp.arange(ROWS), jnp.arange(ROWS)].set(x[:, 1]),
    "update out of range": lambda x: x.at[np.arange(ROWS), 2 * LABELS].set(x[:, 1]),
    "put along": lambda x: jnp.put_along_axis(x, x.argmax(2, keepdims=True), x[..., :1], 2, inplace=False),
    "indices": lambda x: x[(*jnp.indices((ROWS, ROWS)), LABELS % 4)],
    "arange less one": lambda x: x[jnp.arange(1, ROWS + 1) - 1, LABELS],
    "other axes": lambda x: jnp.pad(jnp.sort(x[:, ::-2], 2).cumsum(1), ((0, 0), (1, 1), (0, 0))),
    "pieces": lambda x: jnp.stack(jnp.split(jnp.tile(lax.top_k(x, 2)[0], (1, 2, 1)), 2, 2), 1),
    "joined": lambda x: jnp.stack(jnp.unstack(jnp.concatenate([x, jnp.ones_like(x)], 1), axis=2), 1),
    "windows": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice_in_dim(x, LABELS[3], 2, 1), (2, 3, 0)),
    "convolution": lambda x: lax.conv(x, jnp.ones((2, ROWS, 3)), (1,), "SAME"),
    "pooling": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID"),
    "rule with a shape": with_rule(lambda x, dx: dx * jnp.arange(len(x))[:, None, None] / len(x)),
    "relu": jax.nn.relu,
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x) @ W),
    "cond": lambda x: lax.cond(jnp.asarray(W).sum() > 0, jnp.sin, jnp.ones_like, x),
    "scan over layers": layers(lambda h, w: jnp.tanh(h @ w)),
    "scan over time": lambda x: lax.scan(lambda h, t: (h + t, h * t), x[:, 0] * 0, x.swapaxes(0, 1))[0],
    "dropout in a scan": noisy,
}

MIXING = {
    "batch statistics": (lambda x: x - x.mean(0), "reduce_sum"),
    "maximum": (lambda x: x.max(0), "reduce_max"),
    "transposed": (lambda x: x + x.swapaxes(0, 1), "add"),
    "pairs": (lambda x: x[:, 0] @ x[:, 0].T, "dot_general"),
    "shifted": (lambda x: x[1:] - x[:-1], "sub"),
    "some rows": (lambda x: x[1:], "slice"),
    "running sum": (lambda x: x.cumsum(0), "cumsum"),
    "reversed": (lambda x: x[::-1], "rev"),
    "rows in pairs": (lambda x: x.reshape(3, 2, -1), "reshape"),
    "permuted": (lambda x: x[LABELS, jnp.arange(ROWS)], "gather"),
    "nearly arange": (lambda x: x[np.array([0, 1, 2, 3, 5, 4]), LABELS], "gather"),
    "updated rows": (lambda x: x.at[LABELS].add(1.0), "scatter-add"),
    "permuted update": (lambda x: x.at[LABELS, jnp.arange(ROWS)].add(1.0), "scatter-add"),
    "shifted update": (lambda x: x.at[jnp.arange(1, ROWS + 1), LABELS].set(1.0), "scatter"),
    "partial update": (lambda x: x.at[jnp.arange(ROWS - 1), LABELS[1:]].set(1.0), "scatter"),
    "crossed update": (lambda x: x.at[jnp.arange(ROWS), jnp.arange(ROWS)[:, None]].set(x), "scatter"),
    "crossed indices": (lambda x: x + x[(*jnp.indices((ROWS, ROWS))[::-1],)], ("add", "gather")),
    "pooled rows": (lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1, 1), (1, 1, 1), "SAME"), "reduce_w"),
    "FFT over rows": (lambda x: jnp.fft.fft(x, axis=0).real, "fft"),
    "side effect": (lambda x: (jax.debug.callback(len, x), x)[1], "debug_callback"),
    "jvp rule": (centred_tangent, "custom_jvp_call"),
    "second jvp rule": (with_rule(lambda x, dx: dx * centred_tangent(x)), "custom_jvp_call"),
    "vjp rule": (with_backward(lambda x, g: (g - g.mean(0), None)), "custom_vjp_call"),
    "forward rule": (with_backward(lambda x, g: (g, None), lambda x: x[::-1]), "custom_vjp_call"),
    "clipped cotangent": (with_backward(lambda x, g: (g.clip(-1, 1), None)), "custom_vjp_call"),
    "squared cotangent": (with_backward(lambda x, g: (g * g, None)), "custom_vjp_call"),
    "chosen cotangent": (with_backward(lambda x, g: (jnp.where(g > 0, g, 0), None)), "custom_vjp_call"),
    "rounded cotangent": (with_backward(lambda x, g: (g.astype("e").astype("f"), None)), "custom_vjp_call"),
    "added gradient": (with_backward(lambda x, g: (g + x, None)), "custom_vjp_call"),
    "constant gradient": (with_backward(lambda x, g: (g, 1.0)), "custom_vjp_call"),
    "scan over rows": (lambda x: lax.scan(lambda h, row: (h + row, h), x[:, 0, :], x)[1], "scan"),
    "inside a scan": (layers(lambda h, w: (h - h.mean(0)) @ w), "scan"),
    "carry turns over": (layers(lambda h, w: h.swapaxes(0, 1)), "scan"),
    "one branch": (lambda x: lax.cond(jnp.asarray(W).sum() > 0, jnp.sin, lambda x: x[::-1], x), "cond"),
}


def prove(function):
    graph = flatten(jax.make_jaxpr(function)(X))
    return graph, separate_batch(graph, {graph.inputs[0]: 0})


def in_tiles(graph, found):
    def function(x):
        parts = []
        for tile in (Tile(0, 4), Tile(4, 2)):
            env = graph.environment([Cut(0).take(x, tile)])
            found.run(graph.ops, env, tile)
            parts.append(env[graph.outputs[0]])
        return jnp.concatenate(parts, found.cuts[graph.outputs[0]].axis)

    return function


@pytest.mark.parametrize("name", SEPARABLE)
def test_tiles_give_the_same_values_and_tangents(name):
    graph, found = prove(SEPARABLE[name])
    assert isinstance(found, Separation), found
    functions = in_tiles(graph, found), SEPARABLE[name]
    ours, theirs = jax.jit(lambda x: [jax.jvp(f, (x,), (x[::-1],)) for f in functions])(X)
    assert_trees_close(ours, theirs)


def test_tiles_follow_a_backward_rule_that_is_not_the_derivative():
    function = with_backward(lambda x, g: (jnp.where(x > 0, g * x - g.mean(1, keepdims=True), 0), 0.0))
    functions = in_tiles(*prove(function)), function
    assert_trees_close(*jax.jit(lambda x: [jax.vjp(f, x)[1](x[::-1]) for f in functions])(X))


@pytest.mark.parametrize("name", MIXING)
def test_the_op_that_mixes_is_named(name):
    function, culprit = MIXING[name]
    found = prove(function)[1]
    assert isinstance(found, Mixing)
    assert found.op.name.startswith(culprit)


def test_a_loss_separates_down_to_its_sums():
    graph, found = prove(lambda x: (x @ W).sum() / (x > 0).sum() + jnp.sum(W**2))
    assert [graph.avals[value].dtype for value in found.sums] == [jnp.float32, jnp.int32]
    assert [op.name for op in found.after] == ["convert_element_type", "div", "add"]


def test_random_bits_are_made_whole_and_sliced():
    graph, found = prove(lambda x: x * jax.random.normal(jax.random.key(0), x.shape))
    assert [graph.avals[value].shape for value in found.sliced_wholes()] == [X.shape]
    assert not any(op.name.startswith("random") for op in found.splits)


def test_a_rule_that_mixes_at_a_late_order_is_an_error_then():
    second = with_rule(lambda x, dx: dx * centred_tangent(x))
    graph, found = prove(with_rule(lambda x, dx: dx * second(x)))
    derivative = in_tiles(graph, found)
    for _ in range(2):
        derivative = jax.grad(lambda x, f=derivative: f(x).sum())
    jax.eval_shape(derivative, X)
    with pytest.raises(NotImplementedError, match="order 3"):
        jax.eval_shape(jax.grad(lambda x: derivative(x).sum()), X)
