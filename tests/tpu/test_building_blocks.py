import jax
import jax.numpy as jnp
import pytest

import remat
from tests.helpers import temp_bytes
from tests.tpu.models import (
    ACTIVATION,
    LAYERS,
    ROWS,
    WIDTH,
    arguments,
    block,
    loss,
    memory,
    placed,
    scan,
    stack,
)

STEPS = 64


@pytest.mark.parametrize("count", [1, 4])
def test_regions_save_memory(tpus, count):
    args = arguments(tpus[:count])
    assert temp_bytes(stack(remat.checkpoint(block)), *args) < temp_bytes(loss, *args) / 2


def test_an_offloading_policy_moves_bytes_to_the_host(tpus):
    def named(p, x):
        return x + jnp.tanh(remat.name(x @ p["in"], "hidden")) @ p["out"]

    kept, moved = (
        memory(scan(remat.checkpoint(named, policy=policy("hidden"))), *arguments(tpus[:1]))
        for policy in (remat.policies.save_names, remat.policies.offload_names)
    )
    assert kept.host_temp_size_in_bytes == 0
    assert moved.host_temp_size_in_bytes >= 4 * (LAYERS - 1) * ACTIVATION
    assert moved.temp_size_in_bytes < kept.temp_size_in_bytes


@pytest.mark.parametrize("checkpoints", [None, 4])
def test_scan_holds_few_carries(tpus, checkpoints):
    def simulate(x):
        final, _ = remat.scan(lambda x, _: (x * x + 1, None), x, length=STEPS, checkpoints=checkpoints)
        return final.sum()

    assert temp_bytes(simulate, placed(tpus[:1], (ROWS, WIDTH))) < STEPS / 2 * ACTIVATION


@pytest.mark.parametrize("throw", [False, True])
def test_while_loop_holds_few_carries(tpus, throw):
    def grow(x):
        return remat.while_loop(lambda x: x[0, 0] < 9, lambda x: x * x, x, max_steps=STEPS, throw=throw).sum()

    assert temp_bytes(grow, placed(tpus[:1], (ROWS, WIDTH))) < STEPS / 2 * ACTIVATION


def test_chunked_holds_one_slice(tpus):
    def total(p, x):
        return jnp.sum(block(p, x) ** 2)

    layers, x = arguments(tpus[:1])
    chunked = remat.chunked(total, size=ROWS // 16, in_axes=(None, 0), reduce="sum")
    assert temp_bytes(chunked, layers[0], x) < temp_bytes(total, layers[0], x) / 4


def test_a_nodes_programs_compile(tpus):
    def step(p, x):
        node = remat.ScheduleNode(block, params=p)
        return node.forward(x), node.backward(), node.param_grads

    layers, x = arguments(tpus[:1])
    analysis = jax.jit(step).lower(layers[0], x).compile().memory_analysis()
    assert 2 * ACTIVATION <= analysis.output_size_in_bytes < 3 * ACTIVATION


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_a_pipelines_programs_compile(tpus, schedule):
    params, batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments(tpus[:1]))
    pipe = remat.auto_pipeline(loss, devices=tpus[:2], microbatches=4, schedule=schedule)
    first, last = (device.peak_bytes for device in pipe.plan_for(params, batch).devices)
    assert first > ACTIVATION
    assert last > ACTIVATION
