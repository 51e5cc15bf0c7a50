import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat import Pipeline, Schedule, ScheduleChunk, ScheduleNode
from remat.pipeline.schedules.kinds import KINDS
from tests.helpers import aligned_zeros, assert_trees_close
from tests.pipeline.models import (
    WIDTH,
    assert_matches_whole_batch,
    batch,
    layer,
    layer_params,
    normal,
    squared_error,
    whole_batch,
)


def two_stages(loss_fn=squared_error, microbatches=4, **options):
    return Pipeline([layer, layer], loss_fn, microbatches=microbatches, **options)


def device_ids(tree):
    return {device.id for leaf in jax.tree.leaves(tree) for device in leaf.devices()}


@pytest.mark.parametrize("kind", KINDS)
def test_every_schedule_gives_the_whole_batch_gradients(kind):
    pipe = Pipeline([layer] * 4, squared_error, microbatches=4, schedule=kind)
    _, grads = assert_matches_whole_batch(pipe, squared_error, layer_params(4), *batch())
    assert [device_ids(own) for own in grads] == [{pipe.schedule.rank_of(stage)} for stage in range(4)]


@pytest.mark.parametrize(("count", "expected"), [(1, [0, 0, 0]), (2, [0, 0, 1])])
def test_neighbours_share_when_there_are_fewer_devices_than_stages(count, expected):
    pipe = Pipeline([layer] * 3, squared_error, microbatches=2, devices=jax.devices()[:count])
    _, grads = assert_matches_whole_batch(pipe, squared_error, layer_params(3), *batch())
    assert [device_ids(own) for own in grads] == [{index} for index in expected]


@pytest.mark.parametrize("kind", ["1f1b", "zb-h1"])
def test_stages_may_be_checkpointed(kind):
    stage = remat.checkpoint(lambda params, x: remat.recompute(layer, params, layer(params, x)))
    pipe = Pipeline([stage] * 2, squared_error, microbatches=2, schedule=kind)
    assert_matches_whole_batch(pipe, squared_error, layer_params(2), *batch())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"schedule": "zb-h1"}, {"budget": "1MiB"}], ids=["split", "budget"])
def test_stages_may_hold_nested_scans(options):
    def stage(params, x):
        xs = x * jnp.linspace(0, 1, 36)[:, None, None]
        return remat.scan(lambda h, x: (jnp.tanh(layer(params, h + x)),) * 2, x, xs)[1].mean(0)

    pipe = Pipeline([stage] * 2, squared_error, microbatches=2, **options)
    assert_matches_whole_batch(pipe, squared_error, layer_params(2), *batch())


def test_stages_may_be_nodes_and_chunks():
    first, second = layer_params(2)
    chunk = ScheduleChunk([ScheduleNode(jnp.sin), ScheduleNode(layer, params=second)])
    pipe = Pipeline([ScheduleNode(layer), ScheduleNode(jnp.cos), chunk], squared_error, microbatches=2)
    params = [first, None, [None, second]]
    plain = [layer, lambda _, x: jnp.cos(x), lambda own, x: layer(own[1], jnp.sin(x))]
    assert_trees_close(
        pipe.value_and_grad(params, *batch()), whole_batch(plain, squared_error, params, *batch())
    )


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_batches_may_be_uneven_and_change_between_steps(reduction):
    def loss_fn(y, labels):
        return getattr(jnp, reduction)((y - labels) ** 2)

    pipe = two_stages(loss_fn, reduction=reduction)
    for rows in (7, 3, 7):
        assert_matches_whole_batch(pipe, loss_fn, layer_params(2), *batch(rows))


def masked(y, labels):
    return jnp.sum(labels["mask"] * (y - labels["y"]) ** 2), jnp.sum(labels["mask"])


def learnt_weights(y, labels):
    return jnp.sum(y**2 * labels["y"]), jnp.sum(y**2)


@pytest.mark.parametrize("loss_fn", [masked, learnt_weights])
def test_a_weighted_loss_equals_the_whole_batch_one(loss_fn):
    x, y = batch()
    labels = {"y": y, "mask": (y > 0) & (np.arange(8) >= 2)[:, None]}  # The first microbatch has no weight.
    pipe = two_stages(loss_fn, reduction="weighted")
    assert_matches_whole_batch(pipe, lambda *args: jnp.divide(*loss_fn(*args)), layer_params(2), x, labels)


def test_a_batch_with_no_weight_has_no_loss_and_no_gradient():
    x, y = batch()
    result = two_stages(masked, reduction="weighted").value_and_grad(
        layer_params(2), x, {"y": y, "mask": y > 9}
    )
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))


def test_metrics_are_those_of_the_whole_batch():
    def loss_fn(y, labels):
        metrics = {"hits": jnp.sum(y * labels > 0), "per_example": y.sum(1), "per_class": y[:, :2].mean(0)}
        return squared_error(y, labels), metrics

    pipe = two_stages(loss_fn, has_aux=True)  # A microbatch has 2 rows, and per_class has 2 entries.
    value, _ = assert_matches_whole_batch(pipe, loss_fn, layer_params(2), *batch())
    assert_trees_close(pipe.evaluate(layer_params(2), *batch()), value)


def test_activations_are_pytrees_with_integer_and_static_leaves():
    def embed(table, tokens):
        return {"h": table[tokens], "tokens": tokens, "scale": jnp.float32(2) * (tokens > 1), "mode": "train"}

    def head(params, x):
        assert x["mode"] == "train"
        return layer(params, x["h"]) * (x["scale"] + x["tokens"])[:, None]

    pipe = Pipeline([embed, lambda _, x: x, head], squared_error, microbatches=2, schedule="zb-h1")
    params = [normal(0, 4, WIDTH), (), *layer_params(1)]
    assert_matches_whole_batch(pipe, squared_error, params, jnp.arange(8) % 4, batch()[1])


@pytest.mark.slow
def test_the_key_is_folded_per_stage_and_microbatch():
    def noisy(params, x, *, key):
        return layer(params, x) + jax.random.normal(key, x.shape)

    def by_hand(stage):
        keys = [jax.random.fold_in(jax.random.fold_in(jax.random.key(3), stage), index) for index in range(2)]
        return lambda params, x: jnp.concat(
            [noisy(params, x[4 * i :][:4], key=k) for i, k in enumerate(keys)]
        )

    pipe, params = Pipeline([noisy, layer, noisy], squared_error, microbatches=2), layer_params(3)
    expected = whole_batch([by_hand(0), layer, by_hand(2)], squared_error, params, *batch())
    assert_trees_close(pipe.value_and_grad(params, *batch(), key=jax.random.key(3)), expected)
    with pytest.raises(TypeError, match=r"stage 0.*needs a `key`"):
        pipe.value_and_grad(params, *batch())


def test_loss_scaling_saves_small_gradients_and_does_not_show_in_the_results():
    def half(w, x):
        return x.astype(jnp.float16) * w.astype(jnp.float16)

    pipe = Pipeline([half, half], lambda y, _: 2.0**-30 * y.astype(jnp.float32).mean(), microbatches=2)
    params, x = [jnp.float32(2), jnp.float32(4)], jnp.ones(4)
    assert pipe.value_and_grad(params, x)[1] == [0, 0]
    for scale in (2**24, jnp.float32(2**25), SimpleNamespace(scale=lambda loss: loss * 2**26)):
        assert pipe.value_and_grad(params, x, loss_scale=scale) == (2.0**-27, [2.0**-28, 2.0**-29])


def test_frozen_parameters_get_zeros():
    params = layer_params(3)
    params[0], params[2]["w"] = remat.frozen(params[0]), remat.frozen(params[2]["w"])
    pipe = Pipeline([layer] * 3, squared_error, microbatches=2, schedule="zb-h1")
    _, grads = assert_matches_whole_batch(pipe, squared_error, params, *batch())
    assert not np.any(grads[2]["w"])
    assert device_ids(grads[2]) == {2}


def test_bfloat16_gradients_add_up_in_float32():
    pipe = Pipeline([lambda w, x: w * x], lambda y, _: y.sum(), microbatches=40, reduction="sum")
    x = jnp.array([256] + [1] * 38 + [2], jnp.bfloat16)  # In bfloat16, 256 + 1 is 256.
    _, (grad,) = pipe.value_and_grad([jnp.bfloat16(1)], x)
    assert (grad.dtype, grad) == (jnp.bfloat16, 296)


def test_nothing_compiles_after_the_first_step(compiles):
    pipe = two_stages(masked, reduction="weighted", schedule="zb-h1")
    params, (x, y) = pipe.place(layer_params(2)), batch(7)
    labels, keys = {"y": y, "mask": y > 0}, [jax.random.PRNGKey(seed) for seed in range(2)]
    _, grads = pipe.value_and_grad(params, x, labels, key=keys[0], loss_scale=2)
    first = len(compiles)
    pipe.value_and_grad(grads, x + 1, labels, key=keys[1], loss_scale=4)
    assert len(compiles) == first > 0


def test_gather_undoes_place():
    pipe, params = two_stages(), layer_params(2)
    gathered = pipe.gather(pipe.place(params))
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(gathered))
    assert_trees_close(gathered, params, rtol=0)


def test_a_step_can_be_recorded(tmp_path):
    pipe = Pipeline([ScheduleNode(layer, 'a "b"'), layer], squared_error, microbatches=3, schedule="zb-h1")
    pipe.value_and_grad(layer_params(2), *batch(6), trace=tmp_path / "step.json")
    events = [e for e in json.loads((tmp_path / "step.json").read_text())["traceEvents"] if e["ph"] == "X"]
    for rank, row in enumerate(pipe.schedule.rows):
        own = [event for event in events if event["tid"] == rank]
        assert [event["name"] for event in own] == list(map(str, row))
        times = [time for event in own for time in (event["ts"], event["ts"] + event["dur"])]
        assert times == sorted(times)
    assert events[0]["args"] == {"stage": 0, "kind": "F", "microbatch": 0, "stage_name": 'a "b"'}


def test_an_error_while_tracing_names_the_stage_and_the_microbatch():
    def picky(params, x):
        if len(x) == 1:
            raise KeyError("too small")
        return layer(params, x)

    pipe = Pipeline([layer, ScheduleNode(picky, "head")], squared_error, microbatches=4)
    with pytest.raises(KeyError, match=r"In stage 1 \(head\), microbatch 3: too small"):
        pipe.value_and_grad(layer_params(2), *batch(7))
    expected = whole_batch([layer] * 2, squared_error, layer_params(2), *batch())
    assert_trees_close(pipe.value_and_grad(layer_params(2), *batch()), expected)


def test_an_error_while_running_names_them_too_and_loses_nothing():
    def check(x):
        if np.isnan(x).any():
            raise ValueError("not a number")
        return np.zeros_like(x)

    def checked(params, x):
        return layer(params, x) + jax.pure_callback(check, jax.typeof(x), jax.lax.stop_gradient(x))

    pipe = Pipeline([layer, checked, layer], squared_error, microbatches=4, assume_independent=True)
    params, (x, labels) = pipe.place(layer_params(3)), batch()
    with pytest.raises(Exception, match=r"(?s)In stage 1, microbatch 2: .*not a number"):
        pipe.value_and_grad(params, np.where(np.arange(8)[:, None] == 5, np.float32("nan"), x), labels)
    expected = whole_batch([layer] * 3, squared_error, layer_params(3), x, labels)
    assert_trees_close(pipe.value_and_grad(params, x, labels), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pipeline([], squared_error, microbatches=1), "at least one stage"),
        (lambda: Pipeline([layer, 3], squared_error, microbatches=1), r"stages\[1\] is a int"),
        (lambda: two_stages(microbatches=0), "microbatches=0 is too small"),
        (lambda: two_stages(reduction="max"), "reduction='max' is unknown"),
        (lambda: two_stages(schedule="2f2b"), "2f2b"),
        (lambda: two_stages(schedule=Schedule.build("gpipe", ranks=3, microbatches=4)), "has 3 stages"),
        (
            lambda: Pipeline([layer] * 3, squared_error, microbatches=1, schedule="zb-v"),
            "cannot run 3 stages",
        ),
        (lambda: two_stages(devices=[]), "names no device"),
        (lambda: two_stages(devices=["cpu"]), r"devices\[0\] is 'cpu'"),
        (lambda: two_stages().place(layer_params(3)), "each of the 2 stages, but it has 3"),
        (
            lambda: two_stages().evaluate(layer_params(2), batch()[0], [batch(6)[1]]),
            r"labels\[0\] has 6 rows",
        ),
        (lambda: two_stages().evaluate(layer_params(2), *batch(0)), "The batch is empty"),
        (lambda: two_stages(jnp.subtract).evaluate(layer_params(2), *batch()), "must be a scalar"),
        (lambda: two_stages(has_aux=True).evaluate(layer_params(2), *batch()), r"\(loss, metrics\)"),
        (lambda: two_stages(reduction="weighted").evaluate(layer_params(2), *batch()), r"\(sum, weight\)"),
        (lambda: jax.jit(two_stages().evaluate)(layer_params(2), *batch()), "cannot run under jax.jit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_activations_keep_their_order_and_an_unused_one_adds_no_nan(schedule):
    stages = [
        lambda w, x: {"y": w * x, "norm": jnp.linalg.norm(0 * w * x)},
        lambda w, d: {"y": w * next(iter(d.values())), "norm": d["norm"]},
        lambda w, d: w * next(iter(d.values())),
    ]
    pipe = remat.Pipeline(stages, lambda y, _: y.mean(), microbatches=2, schedule=schedule)
    loss, gradients = pipe.value_and_grad([jnp.float32(w) for w in (2, 3, 5)], jnp.ones(2))
    assert (loss, pipe.gather(gradients)) == (30, [15, 10, 6])


def test_refilling_a_numpy_buffer_does_not_change_what_was_placed():
    buffer = aligned_zeros(32)
    pipe = remat.Pipeline([jnp.multiply], lambda y, _: y.mean(), microbatches=1)
    (placed,) = jax.block_until_ready(pipe.place([buffer]))
    buffer[:] = 1
    assert not np.asarray(placed).any()
