import re

import jax
import jax.numpy as jnp
import pytest

import remat
from remat import BudgetError, Pipeline, ScheduleNode
from remat.pipeline.compile.passes import differentiate
from tests.helpers import assert_trees_close
from tests.pipeline.meters import peak_bytes
from tests.pipeline.models import batch, normal, squared_error, whole_batch

ROWS, WIDTH = 256, 8


def mlp(params, x):
    for up, down in params:
        x = x + jnp.sin(x @ up) @ down
    return x


def model(stages, microbatches):
    def blocks(seed):
        return [(normal(seed + i, WIDTH, 64, scale=0.3), normal(i, 64, WIDTH, scale=0.1)) for i in range(3)]

    return [blocks(10 * stage) for stage in range(stages)], *batch(ROWS * microbatches, WIDTH)


def run_within(pipe, budget, arguments, monkeypatch):
    """Check the gradients, and the budget against what the devices really held."""
    params, x, labels = arguments
    placed = pipe.place(params)
    ends = pipe.place([x, *[None] * (len(params) - 2), labels])
    step = lambda: pipe.value_and_grad(placed, ends[0], ends[-1])  # noqa: E731
    assert_trees_close(step(), whole_batch([mlp] * len(params), squared_error, *arguments))
    gradient_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    measured = max(peak_bytes(step, monkeypatch).values())
    assert (
        0.9 * max(pipe.plan_for(placed, ends[0], ends[-1]).peak_bytes) < measured <= budget + gradient_bytes
    )


@pytest.mark.slow
def test_early_stages_recompute_more_and_the_last_nothing(monkeypatch):
    arguments = model(3, 4)
    plain = Pipeline([mlp] * 3, squared_error, microbatches=4).plan_for(*arguments)
    assert (plain.microbatches_held, plain.extra_flops) == ((3, 2, 1), (0, 0, 0))
    budget = plain.peak_bytes[-1]
    assert budget < plain.peak_bytes[0] / 2
    pipe = Pipeline([mlp] * 3, squared_error, microbatches=4, budget=budget)
    plan = pipe.plan_for(*jax.eval_shape(lambda: arguments))
    assert plan.extra_flops[0] > plan.extra_flops[1] > plan.extra_flops[2] == 0
    assert max(plan.peak_bytes) <= budget
    assert "Recomputed for each" in str(plan)
    run_within(pipe, budget, arguments, monkeypatch)


@pytest.mark.slow
def test_stages_on_one_device_share_its_budget_with_split_backwards_too(monkeypatch):
    def pipeline(budget):
        return Pipeline([mlp] * 2, squared_error, microbatches=3, schedule="zb-v", budget=budget)

    arguments = model(2, 3)
    run_within(
        pipeline(0.9), 0.9 * max(pipeline(None).plan_for(*arguments).peak_bytes), arguments, monkeypatch
    )


@pytest.mark.slow
@pytest.mark.parametrize("span", ["recompute", "early"])
def test_a_split_backward_pass_need_not_hold_its_working_set(span, monkeypatch):
    def checkpointed(params, x):
        for block in params:
            x = remat.checkpoint(mlp)([block], x)
        return x

    def peak(schedule):
        pipe = Pipeline([checkpointed] * 2, squared_error, microbatches=4, schedule=schedule)
        return pipe, max(pipe.plan_for(*arguments).peak_bytes)

    arguments = model(2, 4)
    (_, unsplit), (_, kept) = peak("1f1b"), peak("zb-h1")
    monkeypatch.setattr(
        "remat.pipeline.compile.stages.differentiate", lambda *a, **k: differentiate(*a, **k | {"span": span})
    )
    pipe, needed = peak("zb-h1")
    assert needed < 1.25 * unsplit < kept / 2
    run_within(pipe, needed, arguments, monkeypatch)


@pytest.mark.slow
def test_a_budget_chooses_what_a_split_backward_pass_holds(monkeypatch):
    arguments = model(2, 4)
    budget = max(Pipeline([mlp] * 2, squared_error, microbatches=4).plan_for(*arguments).peak_bytes) // 2
    pipe = Pipeline([mlp] * 2, squared_error, microbatches=4, schedule="zb-h1", budget=budget)
    plan = pipe.plan_for(*arguments)
    assert plan.spans == ("keep", "early")
    assert "The input half does both, to save memory, in stage 1" in str(plan)
    run_within(pipe, budget, arguments, monkeypatch)


@pytest.mark.slow
def test_what_the_weight_half_reads_may_wait_on_the_host(monkeypatch):
    def pipeline(**options):
        return Pipeline([mlp] * 2, squared_error, microbatches=4, schedule="zb-h1", **options)

    with pytest.raises(ValueError, match="memory apart from the host's"):
        pipeline(budget=0.5, offload=True)
    with pytest.raises(ValueError, match="give budget= or memory="):
        pipeline(offload=True)
    for module in ("memory.options", "runtime.executor"):  # JAX has both kinds of memory on CPU too.
        monkeypatch.setattr(f"remat.pipeline.{module}.host_price", lambda _: 0)
    params, x, labels = arguments = model(2, 4)
    pipe = pipeline(budget=0.7, offload=True)
    assert pipe.plan_for(*arguments).spans == ("keep", "offload")
    result = pipe.value_and_grad(pipe.place(params), x, labels)
    assert_trees_close(result, whole_batch([mlp] * 2, squared_error, *arguments))


@pytest.mark.slow
def test_a_budget_that_cannot_fit_names_the_stage_and_one_that_can():
    def pipeline(budget):
        stages = [lambda _, x: x, ScheduleNode(mlp, "head")]
        return Pipeline(stages, squared_error, microbatches=2, schedule="gpipe", budget=budget)

    params, x, labels = model(1, 2)
    arguments = [None, params[0][:1]], x, labels
    with pytest.raises(BudgetError, match=r"1.00 KiB per device.*stage 1 \(head\).*2 microbatch") as caught:
        pipeline("1KiB").value_and_grad(*arguments)
    assert re.search(r"test_budgets\.py:\d+ .*float32\[\d+,\d+\]", str(caught.value))
    assert 80 <= int(re.search(r"(\d+)% of that", str(caught.value))[1]) <= 100
    floor = caught.value.minimum_bytes
    assert max(pipeline(floor).plan_for(*arguments).peak_bytes) <= floor
    with pytest.raises(BudgetError, match="a forward pass alone, needs"):
        pipeline("1KiB").evaluate(*arguments)
    with pytest.raises(ValueError, match="unknown unit"):
        pipeline("2 parsecs")


def test_a_forward_pass_is_tiled_to_keep_the_budget():
    def loss(y, _):
        return jnp.mean(y**2)

    params, x = [[(normal(0, 4, 512), normal(1, 512, 4, scale=0.1))]], normal(2, 128, 4)
    pipe = Pipeline([mlp], loss, microbatches=1, budget=128 * 512 * 4 // 2)
    assert_trees_close(pipe.evaluate(params, x), loss(mlp(params[0], x), None))


@pytest.mark.slow
def test_a_share_holds_in_the_forward_pass_that_finds_the_sums(monkeypatch):
    def loss(y, _):
        return jnp.mean(y**2) * jnp.mean(jnp.cos(y))

    params, x = [[(normal(0, 4, 512), normal(1, 512, 4, scale=0.1))]], normal(2, 256, 4)
    budget = 0.2 * max(Pipeline([mlp], loss, microbatches=2).plan_for(params, x).peak_bytes)
    pipe = Pipeline([mlp], loss, microbatches=2, budget=0.2)
    placed, (rows,) = pipe.place(params), pipe.place([x])
    assert_trees_close(pipe.value_and_grad(placed, rows), whole_batch([mlp], loss, params, x, None))
    gradient_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert peak_bytes(lambda: pipe.value_and_grad(placed, rows), monkeypatch)[0] <= budget + gradient_bytes


@pytest.mark.slow
def test_min_is_the_budget_that_a_refusal_offers():
    def stage(ws, x):
        for w in ws:
            x = jax.nn.relu(x @ w) @ w.T
        return x

    params, x = [[jnp.eye(4, 32)] * 2] * 2, jnp.ones((64, 4))

    def pipeline(budget):
        return remat.Pipeline(
            [stage] * 2, lambda y, _: y.mean(), microbatches=2, schedule="gpipe", budget=budget
        )

    with pytest.raises(remat.BudgetError) as refusal:
        pipeline(2).plan_for(params, x)
    pipe = pipeline("min")
    assert max(pipe.plan_for(params, x).peak_bytes) <= refusal.value.minimum_bytes
    assert refusal.value.minimum_bytes < max(pipeline(None).plan_for(params, x).peak_bytes)
    expected = jax.grad(lambda p: stage(p[1], stage(p[0], x)).mean())(params)
    assert_trees_close(pipe.gather(pipe.value_and_grad(pipe.place(params), x)[1]), expected)
