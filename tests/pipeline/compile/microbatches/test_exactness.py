"""Both kinds of pipeline give the whole batch's loss, metrics and gradients, or refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from tests.helpers import assert_trees_close
from tests.pipeline.models import batch, layer, layer_params, normal, squared_error, whole_batch

X, Y = batch(4)
LABELS = {"y": Y, "mask": (Y > 0) & (np.arange(4) >= 2)[:, None]}  # The first microbatch has no weight.
both = pytest.mark.parametrize("automatic", [False, True], ids=["Pipeline", "auto_pipeline"])


def step(stages, loss_fn, x=X, labels=LABELS, params=None, automatic=False, **options):
    params = params or layer_params(len(stages))
    options = {"microbatches": 2, "devices": jax.devices()[:1]} | options
    if not automatic:
        pipe = remat.Pipeline(stages, loss_fn, **options)
        return pipe.value_and_grad(params, x, labels)

    def loss(params, batch):
        y = batch[0]
        for stage, own in zip(stages, params, strict=True):
            y = stage(own, y)
        return loss_fn(y, batch[1])

    pipe = remat.auto_pipeline(loss, **options)
    result, gradients = pipe.value_and_grad(pipe.place(params, (x, labels)), (x, labels))
    return result, pipe.gather(gradients)


def check(stages, loss_fn, x=X, labels=LABELS, **options):
    expected = whole_batch(
        stages, loss_fn, layer_params(len(stages)), x, labels, has_aux="has_aux" in options
    )
    assert_trees_close(step(stages, loss_fn, x, labels, **options), expected)


LOSSES = {
    "sums and means": lambda y, b: (
        (y**2).sum() + y.mean(where=b["mask"]) + (y * (b["y"] / b["y"].max())).mean()
    ),
    "one sum": lambda y, b: jnp.sqrt(squared_error(y, b["y"])),
    "several sums": lambda y, b: (y * b["y"]).sum() / (y**2).sum() + y.mean(0).var() + y.mean(where=y > 0),
    "in slices": lambda y, b: (
        remat.chunked(lambda z: (z**2).sum(), size=4, reduce="sum")(y.ravel()) / b["mask"].sum()
    ),
}


@pytest.mark.parametrize(("name", "automatic"), [*((name, False) for name in LOSSES), ("several sums", True)])
def test_any_function_of_sums_is_exact(name, automatic):
    check([layer], LOSSES[name], automatic=automatic, microbatches=3 if name == "several sums" else 2)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float8_e5m2])
def test_a_narrow_sum_that_one_microbatch_holds_does_not_overflow(dtype):
    def loss_fn(y, labels):
        terms = jnp.where(labels["mask"], 40_000 / LABELS["mask"].sum() + y, 0)
        return terms.sum().astype(dtype).astype(float) / 8

    check([layer], loss_fn)


@both
def test_a_mean_may_be_taken_inside_a_shard_map(automatic):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    def loss_fn(y, labels):
        def local(y, labels):
            return jax.lax.pmean(
                squared_error(y, labels) / 2 + ((y - labels) ** 2).sum() / y.size / 2, "data"
            )

        return jax.shard_map(local, in_specs=jax.P("data"), out_specs=jax.P())(y, labels)

    (x, y), params = batch(8), layer_params(1)
    expected = whole_batch([layer], squared_error, params, x, y)
    assert_trees_close(step([layer], loss_fn, x, y, automatic=automatic, devices=[mesh]), expected)


def test_a_mean_may_be_taken_inside_a_branch():
    def loss_fn(y, labels):
        return jax.lax.cond(labels["mask"].any(), lambda: squared_error(y, labels["y"]), lambda: 0.0)

    check([layer], loss_fn, microbatches=3)


def test_a_stage_counts_a_mask_of_its_own_making_over_the_whole_batch():
    def first(params, x):
        y, mask = layer(params, x), jnp.ones(len(x))
        return y, (y[:, 0] * (mask / mask.sum())).sum()

    check([first, lambda params, pair: (layer(params, pair[0]), pair[1])], lambda y, b: y[0].mean() + y[1])


def test_two_views_of_each_example_may_share_a_pass():
    def loss_fn(z, labels):
        n = len(labels["y"])
        return (z[:n] * z[n:] * labels["y"]).mean(), z

    check(
        [lambda params, x: layer(params, jnp.concatenate([x, x**2]))], loss_fn, microbatches=3, has_aux=True
    )


@pytest.mark.parametrize("clips", [False, True])
def test_a_weight_that_is_broadcast_to_the_examples_may_be_averaged_over_them(clips):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-0.1, 0.1),))

    def policy(params, x):
        mean = layer(params, x)
        return mean, jnp.exp(jnp.broadcast_to(params["w"][0], mean.shape))

    def loss_fn(y, labels):
        entropy = jnp.log(y[1]).sum(1).mean()
        return squared_error(y[0] / y[1], labels["y"]) + (clipped(entropy) if clips else entropy)

    check([policy], loss_fn, automatic=clips)


def test_a_stage_may_hand_on_a_penalty_and_read_the_batch_size():
    def first(params, x):
        def body(y, _):
            y = layer(params, y) / len(y)
            return y, (y**2).mean()

        y, penalties = jax.lax.scan(body, x, length=2)
        return y, penalties.sum() + (params["w"] ** 2).sum()

    def then(params, pair):
        return layer(params, pair[0]), pair[1]

    x, y = batch(4)
    check([first, then, then], lambda pair, y: squared_error(pair[0], y) + pair[1], x, y, microbatches=2)


@both
def test_metrics_merge_by_the_reduction_that_made_them(automatic):
    def loss_fn(y, labels):
        loss, ranks = y.mean(where=labels["mask"]), (y * 50).astype(int)
        metrics = [y.max(), ranks.max(), ranks.min(0), (y[:, 0] > 0).all(), (y > 0).sum(dtype="float32"), y.T]
        metrics += [jnp.median(y), y.std(), (y > loss).mean(), jnp.bincount(y.argmax(1), length=6), len(y)]
        return loss, [*metrics, y.T.ravel(), y[0]]

    check([layer], loss_fn, has_aux=True, automatic=automatic)


@both
def test_batch_statistics_are_refused_unless_asked_for(automatic):
    def normalised(params, x):
        return jax.nn.standardize(layer(params, x), 0)

    def loss_fn(y, labels):
        return squared_error(y, labels), (y.max(), (y > -1.2).all(), (y > 0).sum(dtype="float32"), y.std(), y)

    x, y = batch(6)
    options = {"automatic": automatic, "has_aux": True, "microbatches": 2}
    with pytest.raises(
        ValueError, match=r"(?s)test_exactness\.py:\d+ reduces over the examples.*exact=False"
    ):
        step([normalised], loss_fn, x, y, **options)
    (loss, metrics), gradients = step([normalised], loss_fn, x, y, exact=False, **options)
    alone = [
        whole_batch([normalised], loss_fn, layer_params(1), x[r], y[r], has_aux=True) for r in np.s_[:3, 3:]
    ]
    (losses, columns), each = jax.tree.map(lambda *xs: np.stack(xs), *alone)
    assert_trees_close((loss, gradients), jax.tree.map(lambda x: x.mean(0), (losses, each)), rtol=1e-4)
    for got, column, merge in zip(
        metrics, columns, (np.max, np.all, np.sum, np.mean, np.concat), strict=True
    ):
        np.testing.assert_allclose(got, merge(column), rtol=1e-4)


@pytest.mark.parametrize(("stated", "actual"), [("mean", jnp.sum), ("sum", jnp.mean)])
def test_a_stated_reduction_must_be_true(stated, actual):
    with pytest.raises(ValueError, match=rf'reduction="{stated}" contradicts.*test_exactness\.py'):
        step([layer], lambda y, _: actual(y), reduction=stated)


@pytest.mark.parametrize("exact", [True, False])
def test_float16_cotangents_have_their_true_size(exact):
    def half(w, x):
        return x.astype("float16") @ w.astype("float16")

    def loss_fn(y, labels):
        errors = -(jax.nn.log_softmax(y.astype("float32")) * labels).sum(-1)
        return errors.sum(), errors.size

    params, x = [normal(0, 4, 4, scale=0.3), normal(1, 4, 8192, scale=0.3)], normal(2, 4, 16, 4)
    labels = jax.nn.softmax(normal(3, 4, 16, 8192))
    options = {"microbatches": 2, "reduction": "weighted", "exact": exact}
    _, (got, _) = step([half] * 2, loss_fn, x, labels, params, **options)
    _, (expected, _) = whole_batch([half] * 2, lambda *args: jnp.divide(*loss_fn(*args)), params, x, labels)
    assert np.linalg.norm(got - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("exact", [True, False])
def test_float16_inside_a_backward_rule_sees_cotangents_of_their_true_size(exact):
    half = jax.custom_vjp(lambda x: x)
    half.defvjp(lambda x: (x, None), lambda _, g: (g.astype("float16").astype(g.dtype),))
    stages, params, y = [lambda params, x: half(layer(params, x))], layer_params(1), 1e6 * Y

    def root(z, y):
        return jnp.sqrt(squared_error(z, y))

    def weighted(z, y):
        return (z * y).sum(), 1e6 * len(y)

    options = {} if exact else {"exact": False, "reduction": "weighted"}
    _, got = step(stages, root if exact else weighted, X, y, **options)
    _, expected = whole_batch(stages, root if exact else lambda *a: jnp.divide(*weighted(*a)), params, X, y)
    assert_trees_close(got, expected, rtol=1e-2)


def test_metrics_of_a_batch_with_no_weight_are_finite():
    def loss_fn(y, mask):
        return ((y * mask).sum(), mask.sum()), y.mean(where=mask)

    options = {"reduction": "weighted", "has_aux": True, "exact": False, "microbatches": 4}
    assert step([layer], loss_fn, X, Y > 9, **options)[0] == (0, 0)


@both
def test_a_key_in_the_batch_draws_anew_for_each_microbatch(automatic):
    def dropped(params, pair):
        return layer(params, pair[0]), jax.random.bernoulli(pair[1], 0.5, pair[0].shape)

    def loss_fn(pair, _):
        return pair[0].mean(where=pair[1]), pair[1]

    x, options = batch(8)[0], {"has_aux": True, "microbatches": 2, "automatic": automatic}
    (loss, mask), gradients = step([dropped], loss_fn, (x, jax.random.key(0)), None, **options)
    assert not np.array_equal(mask[:4], mask[4:])
    assert_trees_close(
        (loss, gradients), whole_batch([layer], lambda y, m: y.mean(where=m), layer_params(1), x, mask)
    )


def noisy_layers(params, batch):
    """Every example meets the same noise. The mask is drawn for each, and keeps everything."""

    def body(carry, _):
        x, key = carry
        noisy = params | {"w": params["w"] + jax.random.normal(batch["noise"], params["w"].shape)}
        key, own = jax.random.split(key)
        return (layer(noisy, x) * jax.random.bernoulli(own, 1.0, x.shape), key), None

    return jax.lax.scan(body, (batch["x"], batch.get("mask", batch["noise"])), length=2)[0][0]


@both
@pytest.mark.slow
def test_only_the_keys_that_draw_for_each_example_are_folded(automatic):
    def loss_fn(y, labels):
        return (y * jax.random.normal(labels["b"])).mean(
            where=jax.random.bernoulli(labels["a"], 1.0, y.shape)
        )

    a, b, mask, noise = jax.random.split(jax.random.key(0), 4)
    check(
        [noisy_layers], loss_fn, {"x": X, "mask": mask, "noise": noise}, {"a": a, "b": b}, automatic=automatic
    )


@both
def test_a_key_that_draws_both_for_each_example_and_for_all_is_refused(automatic):
    with pytest.raises(ValueError, match=r"(?s)test_exactness\.py:\d+ draws .*random\.normal.*two keys"):
        step([noisy_layers], squared_error, {"x": X, "noise": jax.random.key(0)}, Y, automatic=automatic)


@pytest.mark.parametrize("scale", [0, np.inf, np.nan, 1e60, np.float16(0)])
def test_a_loss_scale_that_cannot_be_undone_is_refused(scale):
    with pytest.raises(ValueError, match=r"loss_scale is .* finite and not 0"):
        remat.Pipeline([layer], squared_error, microbatches=2).value_and_grad(
            layer_params(1), X, Y, loss_scale=scale
        )
