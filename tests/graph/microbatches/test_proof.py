"""What the proof accepts and refuses. Nothing here compiles; the pipelines' tests check the numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import remat
from remat.graph.ir import flatten
from remat.graph.microbatches import Claim, Proof, prove, refusals, tracing_for_proof

ROWS = 6
SCALES = {rows: np.full(4, rows, "float32") for rows in (3, ROWS)}


def proved(loss, sizes, assumes=False):
    """`loss(y, w, ids)`, where `y` has a row for each id and depends on the weights `w`."""

    def graph(rows):
        shapes = [((4, 4), "float32"), ((rows, 4), "float32"), ((rows,), "int32")]
        with tracing_for_proof():
            whole = jax.make_jaxpr(lambda w, x, ids: loss(x @ w, w, ids))
            return flatten(whole(*(jax.ShapeDtypeStruct(*each) for each in shapes)))

    whole = graph(ROWS)
    w, *batch = whole.inputs
    claim = Claim(ROWS, dict.fromkeys(batch, 0), [w], (), batch, losses=1, assumes=assumes)
    return prove(whole, {size: graph(size) for size in sizes}, claim)


def backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return identity


def dense(of_weights):
    layer = jax.custom_vjp(lambda x, w: x @ w)
    layer.defvjp(lambda x, w: (x @ w, (x, w)), lambda xw, g: (g @ xw[1].T, of_weights(xw[0].T @ g, xw[1])))
    return layer


def tangent(rule):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda xs, dots: (xs[0], rule(dots[0])))
    return identity


def scanned(step, y):
    return lax.scan(lambda y, _: (step(y), None), y, length=2)[0]


def attention(y):
    q = y.reshape(len(y), 2, 1, 2)
    return jax.nn.dot_product_attention(q, q, q, is_causal=True) + jax.nn.softmax(q @ q.mT) @ q


def opaque(y):
    return y + jax.pure_callback(np.sin, jax.typeof(y), lax.stop_gradient(y))


ACCEPTED = {
    "cross entropy": lambda y, w, ids: optax.softmax_cross_entropy_with_integer_labels(y, ids).mean(),
    "labels by arange": lambda y, w, ids: jax.nn.log_softmax(y)[jnp.arange(len(y)), ids].mean(),
    "lookup": lambda y, w, ids: (w[ids] * y).sum() + jnp.take(w, ids, axis=0).mean(),
    "attention": lambda y, w, ids: attention(y).mean(),
    "edge padding": lambda y, w, ids: jnp.pad(y, ((0, 0), (1, 1)), "edge").mean(),
    "class token": lambda y, w, ids: jnp.concatenate([jnp.tile(w[:1], (len(y), 1, 1)), y[:, None]], 1).mean(),
    "tiled positions": lambda y, w, ids: y.ravel() @ jnp.tile(jnp.arange(4.0), len(y)),
    "copies of each row": lambda y, w, ids: jnp.sin(jnp.tile(y, (2, 1))).mean(),
    "weights as long as the batch": lambda y, w, ids: (
        jax.nn.softplus(y).sum() + jax.nn.softplus(jnp.concatenate([w, w[:2]])).sum()
    ),
    "positions from NumPy": lambda y, w, ids: (y * np.tile(np.arange(4.0), (len(y), 1))).mean(),
    "two views in one pass": lambda y, w, ids: jnp.vdot(*jnp.split(jnp.concatenate([y, w[ids]]) @ w, 2)),
    "three operands": lambda y, w, ids: jnp.einsum("bi,ij,jk->bk", y, w, w).mean(),
    "an update": lambda y, w, ids: (
        y * lax.stop_gradient(y).at[:, 0].apply(lambda v: v * jnp.ones(()))
    ).sum(),
    "layer norm": lambda y, w, ids: jax.nn.gelu(jax.nn.standardize(y)).reshape(-1, 2).sum(1).mean(),
    "sort and top k": lambda y, w, ids: (jnp.sort(y)[:, -2:] * lax.top_k(y, 2)[0]).mean(),
    "convolution": lambda y, w, ids: lax.conv(y[:, None], w[:1, None, :3], (1,), "SAME").mean(),
    "recurrence": lambda y, w, ids: lax.scan(lambda h, x: (h + x, h), jnp.zeros(len(y)), y.T)[1].mean(),
    "map over rows": lambda y, w, ids: lax.map(lambda row: row @ w, y).mean(),
    "branch": lambda y, w, ids: lax.cond(w[0, 0] > 0, jnp.sin, jnp.zeros_like, y).mean(),
    "an operand that no branch reads": lambda y, w, ids: lax.cond(
        w[0, 0] > 0, lambda y, _: jnp.sin(y), lambda y, _: y, y, ids
    ).mean(),
    "inner gradient": lambda y, w, ids: jax.grad(lambda y: jax.nn.relu(y @ w).sum())(y).mean(),
    "weight decay": lambda y, w, ids: y.mean() + (w**2).sum() / len(y),
    "histogram": lambda y, w, ids: (jax.ops.segment_sum(y, ids, 3) ** 2).sum(),
    "uniform weights": lambda y, w, ids: (y * np.ones((len(y), 1))).mean(),
    "print": lambda y, w, ids: scanned(lambda y: jax.debug.print("{}", y.max()) or y * 2, y).mean(),
    "clipped entry by entry": lambda y, w, ids: backward(lambda x, g: g.clip(-1, 1))(y).mean(),
    "a rule with a weight": lambda y, w, ids: dense(lambda dw, w: 2 * dw)(y, w).mean(),
    "a linear rule on a weight": lambda y, w, ids: (y @ backward(lambda x, g: g * (x > 0))(w)).mean(),
    "chunked": lambda y, w, ids: remat.chunked(lambda z: (z * w[0, 0]).sum(), size=5, reduce="sum")(
        y.ravel()
    ),
    "chunked in a scan": lambda y, w, ids: scanned(remat.chunked(lambda z: z @ w, size=2), y).mean(),
    "our own scan": lambda y, w, ids: remat.scan(lambda h, v: (h * v, None), y, w, checkpoints=2)[0].mean(),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_ordinary_models_are_proved_down_to_one_row(name):
    assert isinstance(found := proved(ACCEPTED[name], (2, 1)), Proof), (found.op.name, found.cause)


REFUSED = {
    "batch statistics": (lambda y, w, ids: jax.nn.standardize(y, 0).sum(), refusals.READS_TOTAL),
    "contrastive": (lambda y, w, ids: jax.nn.logsumexp(y @ y.T, 1).mean(), refusals.MIXES),
    "neighbours": (lambda y, w, ids: (y * y[::-1]).mean(), refusals.MIXES),
    "running total": (lambda y, w, ids: y.cumsum(0).mean(), refusals.MIXES),
    "scrambled": (lambda y, w, ids: (y.ravel() * y.T.ravel()).mean(), refusals.MIXES),
    "maximum": (lambda y, w, ids: y.max(), refusals.NOT_A_SUM),
    "arange": (lambda y, w, ids: (y[:, 0] * (jnp.arange(len(y)) % 2 == ids)).mean(), refusals.POSITION),
    "linspace": (lambda y, w, ids: y[:, 0] @ np.linspace(0, 1, len(y)), refusals.POSITION),
    "one row masked": (lambda y, w, ids: y[:, 0] @ jnp.ones(len(y)).at[0].set(0), refusals.POSITION),
    "a row of weights each": (lambda y, w, ids: (y * jnp.tile(w, (2, 1))[: len(y)]).sum(), refusals.MIXES),
    "size in a scan": (lambda y, w, ids: scanned(lambda y: y / len(y), y).sum(), refusals.SIZE_INSIDE),
    "count in a scan": (
        lambda y, w, ids: scanned(lambda y: y / jnp.ones(len(y)).sum(), y).sum(),
        refusals.POSITION,
    ),
    "size in a solve": (
        lambda y, w, ids: lax.custom_linear_solve(lambda v: v * len(v), y, lambda _, b: b / len(b)).sum(),
        refusals.SIZE_INSIDE,
    ),
    "size in an update": (
        lambda y, w, ids: (y * lax.stop_gradient(y).at[:, 0].apply(lambda v: v / len(y))).sum(),
        refusals.POSITION,
    ),
    "size in a reducer": (
        lambda y, w, ids: lax.reduce(y, 0.0, lambda a, b: jnp.maximum(a, b) + len(y), (1,)).sum(),
        refusals.POSITION,
    ),
    "size as a fill": (
        lambda y, w, ids: jnp.take(y, jnp.array([0, 9]), axis=1, fill_value=len(y)).sum(),
        refusals.OTHER_CODE,
    ),
    "one array for a size and a scale": (
        lambda y, w, ids: (y * SCALES[3] / SCALES[len(y)]).sum(),
        refusals.POSITION,
    ),
    "a weight for each third": (
        lambda y, w, ids: y[:, 0] @ jnp.repeat(w[0, :3], len(y) // 3),
        refusals.POSITION,
    ),
    "transposed if small": (lambda y, w, ids: (y @ (w if len(y) > 4 else w.T)).sum(), refusals.POSITION),
    "halves": (lambda y, w, ids: jnp.vdot(*jnp.split(y.ravel(), 2)), refusals.MIXES),
    "astride two views": (
        lambda y, w, ids: (jnp.concatenate([y, -y])[len(y) // 3 :][: len(y)] * y).sum(),
        refusals.MIXES,
    ),
    "size as a power": (lambda y, w, ids: (y ** len(y)).sum(), refusals.OTHER_CODE),
    "other code": (lambda y, w, ids: (jnp.sin(y) if len(y) > 4 else jnp.cos(y)).sum(), refusals.OTHER_CODE),
    "fixed key": (
        lambda y, w, ids: (y * jax.random.normal(jax.random.key(0), y.shape)).sum(),
        refusals.SAME_DRAWS,
    ),
    "clipped by norm": (lambda y, w, ids: backward(lambda x, g: g / (g**2).sum())(y).sum(), refusals.RULE),
    "clipped weights": (lambda y, w, ids: (y @ backward(lambda x, g: g.clip(-1, 1))(w)).sum(), refusals.RULE),
    "penalty on weights": (lambda y, w, ids: (y @ backward(lambda x, g: g + x)(w)).sum(), refusals.RULE),
    "penalty in a layer": (lambda y, w, ids: dense(lambda dw, w: dw + w)(y, w).sum(), refusals.RULE),
    "penalty in a scan": (
        lambda y, w, ids: scanned(lambda y: y @ backward(lambda x, g: g + x)(w), y).sum(),
        refusals.RULE,
    ),
    "size in a rule": (
        lambda y, w, ids: backward(lambda x, g: g + x / len(x))(y).sum(),
        refusals.SIZE_INSIDE,
    ),
    "centred tangents": (lambda y, w, ids: tangent(lambda t: t - t.mean(0))(y).sum(), refusals.RULE),
    "no rule": (lambda y, w, ids: opaque(y).sum(), refusals.NO_RULE),
    "no rule in a scan": (lambda y, w, ids: scanned(opaque, y).sum(), refusals.NO_RULE),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_parts_would_change_is_refused_at_its_line(name):
    loss, cause = REFUSED[name]
    refusal = proved(loss, (3,))
    assert refusal.cause == cause
    assert "test_proof.py:" in str(refusal.error(part="slice", parts="slices", row="row"))


def test_an_axis_must_be_the_same_one_after_a_lone_row_is_squeezed_away():
    def along(axis):
        return lambda y, w, ids: (y.reshape(len(y), 2, 2).squeeze().cumsum(axis) ** 2).sum()

    assert proved(along(1), (1,)).cause == refusals.OTHER_AXES
    assert isinstance(proved(along(-2), (1,)), Proof)


def test_a_mean_by_a_mask_of_ones_is_no_sum_over_slices():
    mean = remat.chunked(lambda x: jnp.average(x, weights=jnp.ones(len(x))), size=2, reduce="sum")
    with pytest.raises(ValueError, match="not a plain sum"):
        jax.eval_shape(mean, np.ones(ROWS, "float32"))


def test_vouching_covers_only_ops_with_no_rule():
    assert isinstance(proved(REFUSED["no rule in a scan"][0], (3,), assumes=True), Proof)
    assert proved(lambda y, w, ids: opaque(y).cumsum(0).sum(), (3,), assumes=True).cause == refusals.MIXES


def test_a_shard_map_may_add_over_any_axis_but_that_of_the_rows():
    mesh = jax.make_mesh((1, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

    def loss(axis):
        def body(y, w):
            return lax.psum(y @ w, ("model", *axis))

        specs = {"in_specs": (jax.P("data", "model"), jax.P("model")), "out_specs": jax.P("data")}
        return lambda y, w, ids: jax.shard_map(body, mesh=mesh, **specs)(y, w).mean()

    assert isinstance(proved(loss(()), (2,)), Proof)
    assert proved(loss(("data",)), (2,)).cause == refusals.MIXES


@pytest.mark.parametrize(
    ("spec", "body", "is_exact"),
    [
        (jax.P(None, "d"), lambda y: lax.all_to_all(y, "d", 0, 0, tiled=True), False),
        (jax.P(None, "d"), lambda y: lax.all_to_all(y, "d", 1, 1, tiled=True), True),
        (jax.P(None, "d"), lambda y: lax.all_gather(y, "d", tiled=True)[::2], False),
        (jax.P(None, "d"), lambda y: lax.all_gather(y, "d").prod(0) * y, True),
        (jax.P(None, "d"), lambda y: lax.psum_scatter(jnp.stack([y, y**2]), "d"), True),
        (jax.P("d"), lambda y: y * lax.ppermute(y, "d", [(0, 1), (1, 0)]), False),
        (jax.P("d"), lambda y: y + lax.axis_index("d"), False),
    ],
)
def test_a_collective_may_not_move_rows_whoever_vouches(spec, body, is_exact):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
    found = proved(lambda y, w, ids: (mapped(y) * y).sum(), (2,), assumes=True)
    assert isinstance(found, Proof) == is_exact


@pytest.mark.parametrize(
    ("layer", "is_exact"),
    [
        (lambda y: lax.ragged_dot(y, jnp.ones((2, 4, 4)), jnp.array([2, 4])), False),
        (lax.composite(lambda y: jax.nn.softmax(y, 0), "my.softmax"), False),
        (lax.composite(lambda y: jax.nn.softmax(y, 1), "my.softmax"), True),
        (jax.custom_batching.sequential_vmap(lambda y: y.cumsum(0)), False),
        (jax.custom_batching.sequential_vmap(lambda y: y.cumsum(1)), True),
    ],
)
@pytest.mark.parametrize("assumes", [False, True])
def test_vouching_does_not_cover_what_can_be_seen(layer, is_exact, assumes):
    found = proved(lambda y, w, ids: (layer(y) * y).sum(), (3,), assumes=assumes)
    assert isinstance(found, Proof) == is_exact


def test_a_derivative_rule_is_read_inside_a_shard_map():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    def loss(body):
        specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        return lambda y, w, ids: jax.shard_map(body, mesh=mesh, **specs)(y).mean()

    assert isinstance(proved(loss(lambda y: jax.nn.relu(jax.nn.softplus(y))), (2,)), Proof)
    assert proved(loss(backward(lambda x, g: g + lax.psum(g, "data"))), (2,)).cause == refusals.RULE
