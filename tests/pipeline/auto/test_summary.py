import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from tests.pipeline.auto.models import check, mlp, normal, pipeline


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def mlp_loss(params, x):
    return mlp(params, x).mean()


def test_a_large_model_is_described_from_its_shapes():
    width, rows = 2**15, 4
    pipe = pipeline(mlp_loss, microbatches=8)
    plan = pipe.plan_for([shaped(width, width)] * 4, shaped(8 * rows, width))
    assert [stage.parameters for stage in plan.stages] == [
        ("params[0]", "params[1]"),
        ("params[2]", "params[3]"),
    ]
    assert [stage.sent_bytes for stage in plan.stages] == [4 * rows * width, 0]
    # Three matmuls per layer, but the first layer's input needs no gradient.
    assert [stage.flops / (2 * rows * width**2) for stage in plan.stages] == pytest.approx([5, 6], rel=0.01)
    assert [(each.parameter_bytes, each.gradient_bytes) for each in plan.devices] == [(2**33, 2**33)] * 2
    assert plan.bubble == pytest.approx(pipe.schedule.simulate([2, 2], [3, 4], 0).bubble, rel=0.01)
    for text in (str(plan), plan._repr_html_()):
        assert "models.py:" in text
        assert "8.00 GiB" in text
        assert f"Simulated bubble: {plan.bubble:.1%}" in text


def test_activations_follow_the_schedule_and_the_users_checkpoints():
    def held(layer, schedule):
        def loss(params, x):
            for w in params:
                x = layer(w, x)
            return x.mean()

        plan = pipeline(loss, microbatches=4, schedule=schedule).plan_for(
            [shaped(64, 64)] * 2, shaped(256, 64)
        )
        return np.multiply(plan.kept_bytes, plan.microbatches_held)

    def layer(w, x):
        return jnp.sin(jnp.sin(jnp.sin(x @ w)))

    plain = held(layer, "1f1b")
    assert held(layer, "gpipe").tolist() == (plain * [2, 4]).tolist()
    assert (held(remat.checkpoint(layer), "1f1b") < plain / 2).all()


@pytest.mark.slow
def test_a_budget_is_met_with_the_same_gradients():
    def loss(params, x):
        return jax.lax.scan(lambda x, w: (jnp.sin(jnp.sin(jnp.sin(x @ w))), None), x, params)[0].mean()

    params, x = normal(0, 8, 8, 8), normal(1, 256, 8)
    budget = max(pipeline(loss, microbatches=4).plan_for(params, x).peak_bytes) * 3 // 4
    plan = check(loss, params, x, microbatches=4, budget=budget)[0].plan_for(params, x)
    assert max(plan.peak_bytes) <= budget
    assert plan.extra_flops[0] > plan.extra_flops[1] == 0


@pytest.mark.parametrize("scanned", [False, True])
def test_gpt2s_head_gets_a_stage_to_itself(scanned):
    def block(x, p):
        q, k, v = jnp.split(x @ p["qkv"], 3, -1)
        x += jax.nn.softmax(q @ k.mT) @ v @ p["out"]
        return x + jax.nn.gelu(x @ p["up"]) @ p["down"], None

    def loss(params, ids):
        x = params["embed"][ids]
        if scanned:
            x, _ = jax.lax.scan(block, x, params["blocks"])
        else:
            for layer in range(12):
                x, _ = block(x, {name: stack[layer] for name, stack in params["blocks"].items()})
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ params["embed"].T), ids[..., None], -1).mean()

    sizes = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    params = {
        "embed": shaped(50257, 768),
        "blocks": {name: shaped(12, *size) for name, size in sizes.items()},
    }
    placed = pipeline(loss, ranks=4, microbatches=4).place(params, shaped(4, 1024, dtype=jnp.int32))
    assert [[leaf.shape[0] for leaf in jax.tree.leaves(stage["blocks"])] for stage in placed] == [
        [4] * 4
    ] * 3 + [[]]
