"""Planning with the real CUDA compiler. Everything here is compiled, and nothing runs on a GPU."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType

import remat
from remat.targets import topologies as known
from tests.helpers import MIB, assert_trees_close, compiled_gradient, temp_bytes
from tests.planner.toys import work
from tests.released import programs
from tests.test_plan_llama import EXAMPLE, figures

GIB = 2**30
ARGS = [jax.ShapeDtypeStruct((256, 1024), "f")] * 6, jax.ShapeDtypeStruct((2**16, 256), "f")
loss, scanned = programs.unrolled, programs.scanned


def on(device, tree):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("one",)), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


@pytest.fixture(scope="module")
def h100():
    return remat.devices("h100")[0]


def h100_with(memory_bytes):
    config = known._target_config(
        dataclasses.replace(known._CHIPS["h100"], memory_bytes=memory_bytes), known._GPUS["h100"]
    )
    return topologies.get_topology_desc("small", "cuda", target_config=config, topology="1x1x1").devices[0]


def test_a_plan_for_a_named_device_applies_there_with_no_search(h100, tmp_path):
    remat.plan(loss, *ARGS, budget=0.5, tile=False, device="h100").save(tmp_path / "plan.json")
    plan = remat.Plan.load(tmp_path / "plan.json")
    with work() as done:
        assert temp_bytes(plan.apply(loss), *on(h100, ARGS)) == plan.peak_bytes <= plan.unplanned_bytes / 2
    assert done()[0] == 0
    assert "NVIDIA H100" in str(plan)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_budget_holds_on_each_of_eight_gpus(axis_type):
    mesh = jax.make_mesh((8,), ("data",), (axis_type,), devices=remat.devices("a100-40gb", 8))
    ws, x = ARGS
    args = (
        [w.update(sharding=jax.NamedSharding(mesh, jax.P())) for w in ws],
        x.update(sharding=jax.NamedSharding(mesh, jax.P("data"))),
    )
    planned = remat.auto(loss, budget="160MiB", tile=False)
    plan = planned.plan_for(*args)
    assert temp_bytes(planned, *args) == plan.peak_bytes <= 160 * MIB < plan.unplanned_bytes


def test_a_plan_owes_nothing_to_xlas_rematerialization_and_logs_nothing(h100, capfd):
    small = on(h100_with(1200 * MIB), ARGS)
    squeezed, unplanned = temp_bytes(loss, *small), temp_bytes(loss, *on(h100, ARGS))
    assert squeezed <= 1100 * MIB < unplanned
    assert "hlo_rematerialization" in capfd.readouterr().err
    plan = remat.plan(loss, *small, budget="1100MiB", tile=False)
    assert capfd.readouterr().err == ""
    assert plan.unplanned_bytes == unplanned
    for args in (small, on(h100, ARGS)):
        assert temp_bytes(plan.apply(loss), *args) <= 1100 * MIB


def test_a_measurement_is_not_reused_for_another_size_of_memory(h100):
    planned = remat.auto(loss, budget="8GiB")
    with work() as done:
        for card in (h100, h100_with(40 * GIB), h100):
            planned.plan_for(*on(card, ARGS))
    assert done() == (2, 2)


def test_a_step_far_beyond_the_card_is_estimated_and_not_compiled():
    huge = ARGS[0], jax.ShapeDtypeStruct((2**23, 256), "f")
    with remat.testing.assert_compiles(at_most=0):
        found = remat.report(loss, *huge, device="l4")
    assert found.peak_is_estimate
    assert found.peak_bytes == pytest.approx(128 * remat.report(loss, *ARGS, device="l4").peak_bytes, rel=0.3)


def test_offloading_states_its_measured_host_bytes(h100):
    args, budget = programs.stacked(2**14), 5200 * 1024
    plan = remat.plan(scanned, *args, budget=budget, tile=False, offload=True, device="h100")
    analysis = compiled_gradient(plan.apply(scanned), *on(h100, args)).memory_analysis()
    assert analysis.temp_size_in_bytes <= budget
    assert plan.host_bytes == analysis.host_temp_size_in_bytes > budget
    assert "in the host's memory" in str(plan)


def test_a_plan_for_a_gpu_runs_on_a_cpu_within_its_budget():
    args = programs.layers(4096)
    plan = remat.plan(loss, *args, budget=0.7, tile=False, device="b200")
    step = compiled_gradient(plan.apply(loss), *args)
    assert step.memory_analysis().temp_size_in_bytes <= plan.budget_bytes
    assert_trees_close(step(*args), jax.value_and_grad(loss)(*args))


@pytest.mark.parametrize("version", ["0.10.2", "0.12.1"])
def test_a_released_plan_that_offloads_still_applies(h100, version):
    plan = remat.Plan.load(Path(programs.__file__).parent / "plans" / f"h100-jax-{version}.json")
    released, arguments, _ = programs.ON_H100
    analysis = compiled_gradient(plan.apply(released), *on(h100, arguments())).memory_analysis()
    assert analysis.temp_size_in_bytes <= plan.budget_bytes < analysis.host_temp_size_in_bytes


def test_a_pipeline_is_planned_for_gpus_that_are_not_there():
    def pipeline(budget):
        return remat.auto_pipeline(loss, devices=remat.devices("l4", 2), microbatches=2, budget=budget)

    args = ARGS[0][:4], jax.ShapeDtypeStruct((2**14, 256), jnp.float32)
    budget = int(0.8 * max(pipeline(None).plan_for(*args).peak_bytes))
    assert max(pipeline(budget).plan_for(*args).peak_bytes) <= budget


def test_llama_3_8b_fits_8_gib_on_an_h100(tmp_path, capfd):
    EXAMPLE["main"]([f"--output={tmp_path / 'plan.json'}"])
    output, errors = capfd.readouterr()
    found = figures(output)
    assert [how for _, how in found.values()] == ["estimated", "compiled", "compiled"]
    assert found["remat"][0] <= 8 < 16 < found["jax.checkpoint"][0] < 400 < found["unplanned"][0]
    assert remat.Plan.load(tmp_path / "plan.json").peak_bytes <= 8 * GIB
    assert errors == ""


def test_a_refusal_accounts_for_the_floor_from_the_compiled_program():
    with pytest.raises(remat.BudgetError, match=r"account for .*, (8\d|9\d|100)% of that") as refusal:
        remat.plan(loss, ARGS[0][:2], ARGS[1], budget="1KiB", tile=False, device="h100")
    assert "programs.py" in str(refusal.value)
    assert "estimate" not in str(refusal.value)
