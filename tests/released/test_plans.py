"""Plans that commit 70cfb30 saved. Never write the files again: every later version must apply them."""

from pathlib import Path

import pytest

import remat
from tests.planner.toys import assert_promises_kept
from tests.released.programs import PLANS

FOLDER = Path(__file__).parent / "plans"
VERSIONS = ["0.10.2", "0.12.1"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", PLANS)
def test_a_plan_applies_within_its_budget(name, version):
    loss, arguments, options = PLANS[name]
    plan = remat.Plan.load(FOLDER / f"{name}-jax-{version}.json")
    has_aux = options.get("has_aux", False)
    assert_promises_kept(plan.apply(loss), loss, *arguments(), budget=plan.budget_bytes, has_aux=has_aux)
