import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg

from remat.graph.axes import Cut, Mixing, Separation, Tile
from remat.graph.ir import flatten
from tests.graph.axes.helpers import separate_batch
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled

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


def noise_in_a_scan(key, row):
    def step(key, x):
        key, own = jax.random.split(key)
        return key, x * jax.random.bernoulli(own, 0.5, x.shape)

    return lax.scan(step, key, row)[1]


def repeated(step, x):
    return lax.fori_loop(0, 2, lambda _, h: step(h), x)


def gram(x):
    return x.mT @ x + jnp.eye(4)


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")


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
    "copies of the rows": lambda x: jnp.tile(x, (2, 1, 1)).reshape(2, *x.shape).sum(0),
    "copies for each row": lambda x: x * jnp.tile(jnp.arange(float(x.shape[2])), (len(x), 1, 1)),
    "pieces": lambda x: jnp.stack(jnp.split(jnp.tile(lax.top_k(x, 2)[0], (1, 2, 1)), 2, 2), 1),
    "joined": lambda x: jnp.stack(jnp.unstack(jnp.concatenate([x, jnp.ones_like(x)], 1), axis=2), 1),
    "windows": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice_in_dim(x, LABELS[3], 2, 1), (2, 3, 0)),
    "convolution": lambda x: lax.conv(x, jnp.ones((2, ROWS, 3)), (1,), "SAME"),
    "pooling": max_pool,
    "rule with a shape": with_rule(lambda x, dx: dx * jnp.arange(len(x))[:, None, None] / len(x)),
    "relu": jax.nn.relu,
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x) @ W),
    "cond": lambda x: lax.cond(jnp.asarray(W).sum() > 0, jnp.sin, jnp.ones_like, x),
    "scan over layers": layers(lambda h, w: jnp.tanh(h @ w)),
    "scan over time": lambda x: lax.scan(lambda h, t: (h + t, h * t), x[:, 0] * 0, x.swapaxes(0, 1))[0],
    "dropout in a scan": noisy,
    "FFTs": lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) ** 2) + jnp.fft.fft(x, axis=1).imag,
    "a solve for each row": lambda x: jnp.linalg.solve(gram(x), x[:, :4]),
    "rows as right-hand sides": lambda x: jnp.linalg.solve(W, solve_triangular(W, x[:, 0].T)).T,
    "decompositions": lambda x: jnp.linalg.cholesky(gram(x)) * jnp.linalg.eigvalsh(gram(x))[:, None],
    "iterative solves": jax.vmap(lambda x: cg(lambda v: gram(x) @ v, x[0], maxiter=2)[0]),
    "while for each row": jax.vmap(lambda x: lax.while_loop(lambda h: h.max() < 9, lambda h: 2 * h, x)),
    "while for all rows": lambda x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(c[1]) * jnp.arange(ROWS)[:, None, None]), (0, x)
    )[1],
    "map over rows": lambda x: lax.map(lambda row: row - row.mean(0), x),
    "platforms": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    "inner gradient": jax.grad(lambda x: (max_pool(x)[jnp.arange(ROWS), LABELS // 2] ** 2).mean()),
    "a kernel for each row": jax.vmap(lambda x: jnp.convolve(x[0], x[1])),
    "a kernel's gradient for each row": jax.vmap(
        lambda x: jax.grad(lambda k: jnp.sin(lax.conv(x[None, :4], k, (1,), "SAME")).sum())(W[..., None])
    ),
    "padded with edges": lambda x: jnp.pad(x, ((0, 0), (1, 1), (0, 0)), "edge"),
    "searched": jax.vmap(lambda x: jnp.interp(x[0], jnp.sort(x[1]), x[2])),
    "unrelated pair": lambda x: jnp.add(*jax.checkpoint(lambda a, b: (jnp.sin(a), b @ W))(x, x**2)),
    "barrier": lambda x: jnp.matmul(*lax.optimization_barrier((x, W))),
    "a whole result": lambda x: jnp.multiply(*jax.checkpoint(lambda x: (jnp.sin(x), jnp.sin(X)))(x)),
    "a key for each row": lambda x: jax.vmap(noise_in_a_scan)(jax.vmap(jax.random.key)(x[:, 0].argmax(1)), x),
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
    "2-D FFT over rows": (lambda x: jnp.fft.fft2(x[..., 0]).real, "fft"),
    "solve over rows": (lambda x: jnp.linalg.solve(X[..., 0], x[:, 0]), "custom_linear_solve"),
    "triangular solve over rows": (lambda x: solve_triangular(X[..., 0], x[:, 0]), "triangular_solve"),
    "rows as a matrix": (lambda x: jnp.linalg.qr(x[:, 0]), "qr"),
    "one iterative solve": (lambda x: cg(lambda v: 2 * v, x)[0], "custom_linear_solve"),
    "transposed solver": (
        lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: b, lambda _, b: b[::-1]),
        "custom_linear_solve",
    ),
    "while any row": (lambda x: lax.while_loop(lambda h: (h < 9).any(), jnp.exp, x), "while"),
    "while the total": (lambda x: lax.while_loop(lambda h: h.sum() < 9, jnp.exp, x), "while"),
    "while the first row": (lambda x: lax.while_loop(lambda h: h[0, 0, 0] < 9, jnp.exp, x), "while"),
    "inside a while": (
        lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1][::-1]), (0, x)),
        "while",
    ),
    "while for each column": (
        jax.vmap(lambda x: lax.while_loop(lambda h: h.max() < 9, jnp.exp, x), 1),
        "while",
    ),
    "map that reads all rows": (lambda x: lax.map(lambda row: row * x, x), "scan"),
    "one platform": (lambda x: lax.platform_dependent(x, tpu=lambda x: x[::-1], default=jnp.cos), "cond"),
    "rows as channels of a group": (
        lambda x: lax.conv_general_dilated(x[None, :, 0], X[:2, :3], (1,), "SAME", feature_group_count=2),
        "conv",
    ),
    "padded rows": (lambda x: jnp.pad(x, ((1, 0), (0, 0), (0, 0)), "edge"), "slice"),
    "searched rows": (lambda x: jnp.searchsorted(x[:, 0, 0], 0.5), ("scan", "SearchSorted")),
    "added to ones": (lambda x: jnp.ones((3, ROWS, 4)).at[LABELS].add(x), "scatter-add"),
    "largest of each segment": (lambda x: jax.ops.segment_max(x, LABELS, ROWS), "scatter-max"),
    "a tally read again": (lambda x: x * jax.ops.segment_sum(x, LABELS, ROWS)[LABELS], "scatter-add"),
    "crossed pair": (lambda x: jax.checkpoint(lambda a, b: (a, b[::-1]))(x, x**2), "checkpoint"),
    "side effect": (lambda x: (jax.debug.callback(len, x), x)[1], "debug_callback"),
    "jvp rule": (centred_tangent, "custom_jvp_call"),
    "second jvp rule": (with_rule(lambda x, dx: dx * centred_tangent(x)), "custom_jvp_call"),
    "vjp rule": (with_backward(lambda x, g: (g - g.mean(0), None)), "custom_vjp_call"),
    "forward rule": (with_backward(lambda x, g: (g, None), lambda x: x[::-1]), "custom_vjp_call"),
    "squared total": (with_backward(lambda x, g: (g, g.sum() ** 2)), "custom_vjp_call"),
    "product of totals": (with_backward(lambda x, g: (g, g.sum() * x.sum())), "custom_vjp_call"),
    "constant gradient": (with_backward(lambda x, g: (g, 1.0)), "custom_vjp_call"),
    "scan over rows": (lambda x: lax.scan(lambda h, row: (h + row, h), x[:, 0, :], x)[1], "scan"),
    "inside a scan": (layers(lambda h, w: (h - h.mean(0)) @ w), "scan"),
    "carry turns over": (layers(lambda h, w: h.swapaxes(0, 1)), "scan"),
    "one branch": (lambda x: lax.cond(jnp.asarray(W).sum() > 0, jnp.sin, lambda x: x[::-1], x), "cond"),
}

NONLINEAR = {
    "clipped": lambda x, g: g.clip(-1, 1),
    "squared": lambda x, g: g * g,
    "chosen": lambda x, g: jnp.where(g > 0, g, 0),
    "rounded": lambda x, g: g.astype("e").astype("f"),
    "clipped in a loop": lambda x, g: repeated(jnp.tanh, g),
    "added in a loop": lambda x, g: repeated(lambda h: h + x, g),
    "as an index": lambda x, g: jnp.take_along_axis(g, g.argsort(), 2),
    "added to": lambda x, g: g + x,
}


def prove(function):
    graph = flatten(jax.make_jaxpr(function)(X))
    return graph, separate_batch(graph, {graph.inputs[0]: 0})


def in_tiles(graph, found):
    def function(x, *wholes):
        parts = []
        for tile in (Tile(0, 4), Tile(4, 2)):
            env = graph.environment([Cut(0).take(x, tile), *wholes])
            found.run(graph.ops, env, tile)
            parts.append(env[graph.outputs[0]])
        return jnp.concatenate(parts, found.cuts[graph.outputs[0]].axis)

    return function


@pytest.mark.parametrize("name", SEPARABLE)
def test_tiles_give_the_same_values_and_tangents(name):
    graph, found = prove(SEPARABLE[name])
    assert isinstance(found, Separation), found
    functions = in_tiles(graph, found), SEPARABLE[name]
    ours, theirs = compiled(lambda x: [jax.jvp(f, (x,), (x[::-1],)) for f in functions], X)(X)
    assert_trees_close(ours, theirs)


def test_tiles_follow_a_backward_rule_that_is_not_the_derivative():
    function = with_backward(lambda x, g: (jnp.where(x > 0, g * x - g.mean(1, keepdims=True), 0), 0.0))
    functions = in_tiles(*prove(function)), function
    assert_trees_close(*jax.jit(lambda x: [jax.vjp(f, x)[1](x[::-1]) for f in functions])(X))


def test_tiles_follow_a_backward_rule_that_loops_indexes_and_sums():
    def backward(x, g):
        spun = repeated(lambda h: g + x * jnp.fft.fft(h[:, ::-1]).real.cumsum(1), jnp.zeros_like(g))
        return jnp.take_along_axis(spun, x.argsort(), 2), 3 * (g * x).sum()

    function = jax.custom_vjp(lambda x, scale: scale * x)
    function.defvjp(lambda x, scale: (scale * x, x), backward)
    graph = flatten(jax.make_jaxpr(function)(X, 2.0))
    functions = in_tiles(graph, separate_batch(graph, {graph.inputs[0]: 0})), function
    assert_trees_close(*compiled(lambda x: [jax.vjp(f, x, 2.0)[1](x[::-1]) for f in functions], X)(X))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_rule_that_is_told_what_varies_is_never_asked(kind):
    def rule(*args):
        asked.append(args)

    asked, function = [], getattr(jax, f"custom_{kind}")(jnp.multiply)
    getattr(function, f"def{kind}")(*[rule] * (1 + (kind == "vjp")), symbolic_zeros=True)
    assert "symbolic_zeros" in prove(lambda x: function(x, X))[1].reason
    assert not asked


def test_a_tally_is_a_sum_over_the_rows():
    def tally(x):
        return jax.ops.segment_sum(x, LABELS // 2, 3)

    (graph, found), total = prove(tally), 0
    assert found.sums == graph.outputs
    for tile in (Tile(0, 4), Tile(2, 4, repeated=2)):
        found.run(graph.ops, env := graph.environment([Cut(0).take(X, tile)]), tile)
        total += env[graph.outputs[0]]
    assert_trees_close(total, tally(X))


def test_keys_that_draw_together_have_a_drawback():
    def noise(impl):
        keys = jax.vmap(lambda x: jax.random.key(x.argmax(), impl=impl))
        return prove(lambda x: jax.vmap(jax.random.bits)(keys(x)))[1].splits.values()

    assert any(split.drawback for split in noise("rbg"))
    assert not any(split.drawback for split in noise("threefry2x32"))


@pytest.mark.parametrize("name", MIXING)
def test_the_op_that_mixes_is_named(name):
    function, culprit = MIXING[name]
    found = prove(function)[1]
    assert isinstance(found, Mixing)
    assert found.op.name.startswith(culprit)


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_rule_that_is_not_linear_says_so(name):
    (split,) = prove(with_backward(lambda x, g: (NONLINEAR[name](x, g), None)))[1].splits.values()
    assert "not proved linear" in split.nonlinear


def test_a_loss_separates_down_to_its_sums():
    graph, found = prove(lambda x: (x @ W).sum() / (x > 0).sum() + jnp.sum(W**2))
    assert [graph.avals[value].dtype for value in found.sums] == [jnp.float32, jnp.int32]
    assert [op.name for op in found.after] == ["convert_element_type", "div", "add"]


def test_bits_that_depend_on_the_shape_are_made_whole_and_sliced():
    graph, found = prove(lambda x: x * jax.random.normal(jax.random.key(0, impl="rbg"), x.shape))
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
