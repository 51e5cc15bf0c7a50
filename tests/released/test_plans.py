"""Plans that released versions saved. Never write the files again: every later version must apply them."""

import dataclasses
import json
from pathlib import Path

import jax
import pytest

import remat
from tests.planner.toys import assert_promises_kept
from tests.released.programs import ON_H100, PLANS, unrolled

FOLDER = Path(__file__).parent / "plans"
VERSIONS = ["0.10.2", "0.12.1"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", PLANS)
def test_a_plan_applies_within_its_budget(name, version):
    loss, arguments, options = PLANS[name]
    plan = remat.Plan.load(FOLDER / f"{name}-jax-{version}.json")
    has_aux = options.get("has_aux", False)
    assert_promises_kept(plan.apply(loss), loss, *arguments(), budget=plan.budget_bytes, has_aux=has_aux)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("version2-*")), ids=lambda path: path.stem)
def test_a_plan_of_version_2_applies_within_its_budget(path):
    loss, arguments, options = PLANS[path.stem.split("-")[1]]
    plan, has_aux = remat.Plan.load(path), options.get("has_aux", False)
    assert_promises_kept(plan.apply(loss), loss, *arguments(), budget=plan.budget_bytes, has_aux=has_aux)


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def test_a_file_opens_whole_and_can_be_saved_again_without_its_folders(path, tmp_path):
    written, plan = json.loads(path.read_text()), remat.Plan.load(path)
    for figure in ("peak_bytes", "budget_bytes", "unplanned_bytes", "extra_flops", "unplanned_flops"):
        assert getattr(plan, figure) == written[figure]
    rows = [row | {"module": ""} for row in written["rows"]]
    assert ([*map(dataclasses.asdict, plan.rows)], [*plan.notes]) == (rows, written["notes"])
    assert plan.collectives is None
    assert "Collectives" not in str(plan)
    assert max(map(len, str(plan).splitlines())) <= 80

    plan.save(tmp_path / "again.json")
    again = remat.Plan.load(tmp_path / "again.json")
    assert (again.layout, again.options, str(again)) == (plan.layout, plan.options, str(plan))
    assert not any(Path(row.file).is_absolute() for row in again.rows)


def test_a_plan_that_offloads_on_a_gpu_is_made_again_on_a_cpu():
    loss, arguments, _ = ON_H100
    plan = remat.Plan.load(FOLDER / "h100-jax-0.12.1.json")
    with pytest.raises(remat.BudgetError, match=r"made for NVIDIA H100.*this is cpu") as refusal:
        jax.grad(plan.apply(loss))(*arguments())
    budget = refusal.value.minimum_bytes
    assert_promises_kept(
        dataclasses.replace(plan, budget_bytes=budget).apply(loss), loss, *arguments(), budget=budget
    )


def test_another_program_is_still_refused():
    ws, x = PLANS["plain"][1]()
    with pytest.raises(ValueError, match=r"different (function|graph).*`neg"):
        remat.Plan.load(FOLDER / "plain-jax-0.12.1.json").apply(lambda ws, x: unrolled(ws, -x))(ws, x)
