import functools

import jax
import pytest
from jax.sharding import AxisType

import remat
from tests.helpers import temp_bytes
from tests.tpu.models import ACTIVATION, LAYERS, arguments, loss, memory, scanned


@pytest.mark.parametrize("share", [0.5, 0.25])
@pytest.mark.parametrize(
    ("count", "axis_type"), [(1, AxisType.Auto), (4, AxisType.Auto), (4, AxisType.Explicit)]
)
def test_budgets_hold(tpus, count, axis_type, share):
    args = arguments(tpus[:count], axis_type)
    budget = int(share * temp_bytes(loss, *args))
    plan = remat.plan(loss, *args, budget=budget)
    assert plan.setting.device_kind == "TPU v5 lite"
    assert temp_bytes(plan.apply(loss), *args) == plan.peak_bytes <= budget


def test_auto_uses_the_plan_for_its_example(tpus):
    args, fitted = arguments(tpus[:1]), remat.auto(loss, budget=0.5)
    plan = fitted.plan_for(*args)
    assert temp_bytes(fitted, *args) == plan.peak_bytes <= plan.budget_bytes


def floor_bytes(fun, args, **options):
    with pytest.raises(remat.BudgetError) as refusal:
        remat.plan(fun, *args, budget="1MiB", **options)
    return refusal.value.minimum_bytes


def reloaded(plan, folder):
    plan.save(folder / "plan.json")
    return remat.Plan.load(folder / "plan.json")


@pytest.mark.parametrize("count", [1, 4])
def test_a_saved_plan_applies_without_planning(tpus, tmp_path, count):
    args = arguments(tpus[:count])
    plan = remat.plan(loss, *args, budget=0.5)
    with remat.testing.assert_compiles(at_most=2):  # one to measure again, on a slice of another shape
        assert temp_bytes(reloaded(plan, tmp_path).apply(loss), *args) == plan.peak_bytes


@pytest.mark.parametrize("count", [1, 4])
def test_offloading_reaches_below_the_floor_of_recomputation(tpus, tmp_path, count):
    args = arguments(tpus[:count])
    budget = floor_bytes(scanned, args, tile=False) - ACTIVATION // 2
    plan = remat.plan(scanned, *args, budget=budget, tile=False, offload=True)
    analysis = memory(reloaded(plan, tmp_path).apply(scanned), *args)
    assert "offload" in {row.action for row in plan.rows}
    assert analysis.temp_size_in_bytes <= budget
    assert analysis.host_temp_size_in_bytes >= LAYERS * ACTIVATION


def test_allowing_offloading_never_raises_the_floor(tpus):
    floor = functools.partial(floor_bytes, loss, arguments(tpus[:1]), tile=False)
    assert floor(offload=True) <= floor()


def test_report_reads_the_tpu_compiler(tpus):
    args = arguments(tpus[:1])
    assert remat.report(loss, *args).peak_bytes == temp_bytes(loss, *args) > 4 * LAYERS * ACTIVATION


def test_a_cpu_plan_is_measured_again_for_a_tpu(tpus):
    plan = remat.plan(loss, *arguments(jax.devices()[:1]), budget=0.5)
    assert temp_bytes(plan.apply(loss), *arguments(tpus[:1])) <= plan.budget_bytes


def test_a_step_that_the_compiler_refuses_is_planned_and_reported(tpus):
    layers, x = arguments(tpus[:1])
    args = layers, x.update(shape=(4 * x.shape[0], x.shape[1]))
    found, plan = (
        remat.report(loss, *args, device="v5e"),
        remat.plan(loss, *args, budget="8GiB", device="v5e"),
    )
    assert (found.peak_is_estimate, plan.unplanned_is_estimate) == (True, True)
    assert temp_bytes(plan.apply(loss), *args) <= 8 * 2**30
