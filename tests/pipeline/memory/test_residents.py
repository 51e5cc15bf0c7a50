"""`memory=`, and the choices that go with it."""

import gc

import jax
import jax.numpy as jnp
import optax
import pytest

import remat
from remat import BudgetError, Pipeline
from tests.helpers import assert_trees_close
from tests.pipeline.memory.test_budgets import mlp, model
from tests.pipeline.meters import peak_bytes
from tests.pipeline.models import batch, layer, layer_params, normal, squared_error, whole_batch


def size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.slow
def test_memory_counts_weights_gradients_and_the_optimizers_state(monkeypatch):
    params, x, labels = arguments = model(2, 2)
    plain = Pipeline([mlp] * 2, squared_error, microbatches=2).plan_for(*arguments)
    assert plain.total_bytes[0] == plain.peak_bytes[0] + 2 * size(params[0]) + x.nbytes
    pipe = Pipeline([mlp] * 2, squared_error, microbatches=2, memory=plain.total_bytes[0])
    assert pipe.plan_for(*arguments).extra_flops == (0, 0)

    tx, placed = pipe.optimizer(optax.adam(0.1)), pipe.place(params)
    plan, state, (x, labels) = pipe.plan_for(*arguments), tx.init(placed), pipe.place([x, labels])
    assert sum(plan.optimizer_bytes) == size(state)
    assert plan.extra_flops[0] > plan.extra_flops[1] == 0
    assert_trees_close(
        pipe.value_and_grad(placed, x, labels), whole_batch([mlp] * 2, squared_error, *arguments)
    )
    step = peak_bytes(lambda: pipe.value_and_grad(placed, x, labels), monkeypatch)[0]
    assert step + size(placed[0]) + x.nbytes + plan.optimizer_bytes[0] <= plain.total_bytes[0]


@pytest.mark.slow
def test_memory_holds_while_the_optimizer_runs():
    def pipeline(memory):
        pipe = Pipeline([layer], squared_error, microbatches=2, devices=[device], memory=memory)
        return pipe, pipe.optimizer(optax.adam(0.1))

    def live():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays() if x.devices() == {device})

    device, params, data = jax.devices()[-1], layer_params(1, 64), batch(2, 64)
    with pytest.raises(BudgetError, match=r"weights of stage 0 need .* old state and new state") as refusal:
        pipeline(6 * size(params))[0].plan_for(params, *data)
    (pipe, tx), before = pipeline(floor := refusal.value.minimum_bytes), live()
    placed = pipe.place(params)
    state, grads = tx.init(placed), pipe.value_and_grad(placed, *data)[1]
    stepped = tx.update(grads, state, placed)
    assert 0.95 * floor < live() - before <= floor
    assert size(stepped) > 3 * size(params)


@pytest.mark.slow
def test_what_an_optimizer_holds_between_its_rounds_is_counted_and_clipping_adds_none(monkeypatch):
    def total(tx):
        spread = pipe.optimizer(tx)
        state = spread.init(placed)
        added = peak_bytes(lambda: spread.update(placed, state, placed), monkeypatch)[0]
        plan = pipe.plan_for(placed, *batch(2, 64))
        assert 2 * size(placed[0]) + plan.optimizer_bytes[0] + added <= plan.total_bytes[0]
        return plan.total_bytes[0] / size(placed[0])

    pipe = Pipeline([layer] * 2, squared_error, microbatches=2)
    placed, clip = pipe.place(layer_params(2, 64)), optax.clip_by_global_norm(1.0)
    assert total(optax.chain(clip, optax.adamw(0.1))) < 7.1
    assert total(optax.chain(optax.sgd(0.1, 0.9), optax.add_decayed_weights(0.1), clip)) > 5.9


@pytest.mark.slow
def test_auto_takes_the_fewest_microbatches_with_a_small_bubble_and_no_recomputation():
    def pipeline(schedule="1f1b", **options):
        return Pipeline([mlp] * 2, squared_error, microbatches="auto", schedule=schedule, **options)

    arguments, free = model(2, 4), pipeline()
    need = max(free.plan_for(*arguments).total_bytes)
    assert (free.schedule.microbatches, pipeline("zb-h1").schedule.microbatches) == (8, 4)
    pipe = pipeline(memory=int(0.7 * need))
    assert_trees_close(pipe.value_and_grad(*arguments), whole_batch([mlp] * 2, squared_error, *arguments))
    assert (pipe.schedule.microbatches, pipe.plan_for(*arguments).extra_flops) == (16, (0, 0))


@pytest.mark.slow
def test_a_stage_that_recomputes_more_gets_fewer_layers(monkeypatch):
    def loss(layers, x):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T, None), x, layers)[0].mean()

    def cut():
        pipe = remat.auto_pipeline(
            loss, devices=jax.devices()[:2], microbatches=8, schedule=schedule, budget=budget
        )
        placed, plan = pipe.place(layers, x), pipe.plan_for(layers, x)
        return pipe, placed, sum(stage.flops for stage in plan.stages) / (1 - plan.bubble)

    # The first stage runs far ahead, so it holds six microbatches and the second one.
    rows = [[(0, "F", m) for m in range(6)], [(1, kind, m) for m in range(8) for kind in "FB"]]
    rows[0] += [(0, "B", 0), (0, "F", 6), (0, "B", 1), (0, "F", 7), *((0, "B", m) for m in range(2, 8))]
    schedule, budget = remat.Schedule(rows), "6MiB"
    layers, x = normal(0, 40, 16, 256, scale=0.02), normal(1, 8 * 64, 16)
    pipe, placed, time = cut()
    assert len(placed[0]) < len(placed[1])
    expected = jax.value_and_grad(loss)(layers, x)
    assert_trees_close(pipe.gather(pipe.value_and_grad(placed, x)), expected, rtol=1e-4)
    monkeypatch.setattr("remat.pipeline.auto.cuts.partitioning.Recomputation", lambda *_: None)
    assert time < cut()[2]


@pytest.mark.slow
def test_the_cuts_leave_room_for_the_weights():
    def loss(params, ids):
        x = params["table"][ids]
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0].mean()

    params, ids = {"table": normal(0, 4 * 32, 32), "layers": normal(1, 8, 32, 32)}, jnp.arange(16)
    pipe = remat.auto_pipeline(
        loss, devices=jax.devices()[:2], microbatches="auto", memory=3.8 * size(params)
    )
    pipe.optimizer(optax.adam(0.1))
    plan = pipe.plan_for(params, ids)
    assert max(plan.total_bytes) <= 3.8 * size(params)
    assert [len(own["layers"]) for own in pipe.place(params, ids)] == [2, 6]
    assert "Optimizer" in str(plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "1GB", "budget": "1GB"}, "Not both"),
        ({"memory": "50%"}, "memory='50%'"),
        ({"microbatches": "auto", "exact": False}, "changes the result"),
        ({"microbatches": "auto", "schedule": remat.Schedule.parse("0F0 0B0")}, "name of a schedule"),
    ],
)
def test_options_that_conflict_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Pipeline([layer], squared_error, **{"microbatches": 1} | options)
    with pytest.raises(ValueError, match=message):
        remat.auto_pipeline(squared_error, **{"microbatches": 1} | options)
