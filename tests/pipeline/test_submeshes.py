import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import remat
from remat import Pipeline, ProcessMesh, Replicate, Shard, shard_tensor
from remat.pipeline.compile.executables import JointProgram
from tests.helpers import assert_trees_close
from tests.pipeline.models import (
    assert_matches_whole_batch,
    batch,
    layer,
    layer_params,
    normal,
    squared_error,
    whole_batch,
)

PARAMS = [{"up": normal(i, 6, 12, scale=0.4), "down": normal(9 + i, 12, 6, scale=0.3)} for i in range(2)]


def mlp(params, x, out_sharding=None):
    return x + jnp.dot(jnp.tanh(x @ params["up"]), params["down"], out_sharding=out_sharding)


def tensor_parallel(path, leaf):
    return [Replicate(), Shard(1 if path[-1].key == "up" else 0)]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "schedule"), [(AxisType.Auto, "1f1b"), (AxisType.Explicit, "zb-h1")])
def test_pipeline_by_data_by_tensor_parallelism(kind, schedule):
    mesh = ProcessMesh(np.arange(8).reshape(2, 2, 2), ["stage", "data", "model"], axis_types=kind)
    splits = []

    def stage(params, x):
        jax.debug.inspect_array_sharding(
            x, callback=lambda s: splits.append(len(x) // s.shard_shape(x.shape)[0])
        )
        return mlp(params, x, jax.P("data") if kind is AxisType.Explicit else None)

    pipe = Pipeline([stage] * 2, squared_error, microbatches=2, devices=mesh, schedule=schedule)
    params = [shard_tensor(own, mesh[index], tensor_parallel) for index, own in enumerate(PARAMS)]
    x, labels = batch(10)  # Microbatches of 6 and 4, so that both divide over the data axis.
    sharded = shard_tensor((x, labels), mesh[0], [Shard(0)])
    with jax.set_mesh(mesh.jax_mesh):  # The caller's own mesh does not reach the stages.
        loss, grads = pipe.value_and_grad(params, *sharded)
    expected_loss, expected = whole_batch([mlp] * 2, squared_error, PARAMS, x, labels)
    assert_trees_close(pipe.gather((loss, grads)), (expected_loss, expected))
    assert set(splits) == {2}

    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.9))
    spread = pipe.optimizer(tx)
    updates, state = spread.update(grads, spread.init(params))
    assert_trees_close(updates, jax.jit(lambda g: tx.update(g, tx.init(g))[0])(expected))
    for tree in (grads, updates, state):
        assert [*map(remat.dist_attr, jax.tree.leaves(tree))] == [
            *map(remat.dist_attr, jax.tree.leaves(params))
        ]


def test_stages_may_have_meshes_of_different_sizes():
    def constrained(params, x):
        return mlp(params, jax.lax.with_sharding_constraint(x, jax.P("data")))

    devices = [ProcessMesh([0, 1], ["data"]), jax.devices()[2]]
    pipe = Pipeline([constrained, mlp], squared_error, microbatches=2, devices=devices)
    assert_trees_close(
        pipe.value_and_grad(PARAMS, *batch()), whole_batch([mlp] * 2, squared_error, PARAMS, *batch())
    )


@pytest.mark.slow
def test_a_dualpipe_pair_is_one_program_with_the_work_and_the_collectives_of_both(monkeypatch):
    def ops(program):
        return Counter(re.findall(r" (dot|all-reduce|all-gather)\(", program.measurement.compiled.as_text()))

    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("stage", "model"))
    by_rows = {"w": NamedSharding(mesh, jax.P("model")), "b": NamedSharding(mesh, jax.P())}
    params, ran, run = [jax.device_put(own, by_rows) for own in layer_params(4)], [], JointProgram.__call__
    monkeypatch.setattr(JointProgram, "__call__", lambda self, calls: ran.append(self) or run(self, calls))
    pipe = remat.Pipeline([layer] * 4, squared_error, microbatches=4, schedule="dualpipe-v", devices=mesh)
    assert_matches_whole_batch(pipe, squared_error, params, *batch())
    assert len(ran) == 7
    for joint in set(ran):
        both, (forward, backward) = ops(joint), map(ops, joint.parts)
        assert both["dot"] == forward["dot"] + backward["dot"]
        assert both["all-reduce"] >= forward["all-reduce"] > 0
    assert min(pipe.plan_for(params, *batch()).peak_bytes) > max(
        joint.measurement.temp_bytes for joint in ran
    )


@pytest.mark.slow
def test_under_a_budget_pairs_are_joined_only_if_they_fit(monkeypatch):
    def pairs_run(budget):
        mesh = Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("stage", "model"))
        options = {"microbatches": 2, "schedule": "dualpipe-v", "devices": mesh, "budget": budget}
        pipe, arguments = Pipeline([mlp] * 2, squared_error, **options), (PARAMS, *batch(64))
        ran.clear()
        assert_matches_whole_batch(pipe, squared_error, *arguments)
        return len(ran), max(pipe.plan_for(pipe.place(PARAMS), *batch(64)).peak_bytes)

    ran, run = [], JointProgram.__call__
    monkeypatch.setattr(JointProgram, "__call__", lambda self, calls: ran.append(self) or run(self, calls))
    pairs, peak = pairs_run("1MiB")
    fewer, lower = pairs_run(peak - 1)
    assert (pairs, fewer) == (2, 0)
    assert lower < peak
