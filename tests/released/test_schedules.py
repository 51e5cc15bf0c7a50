"""Schedules that commit 70cfb30 saved, alike on both jax versions. Never write the files again."""

from pathlib import Path

import pytest

import remat
from tests.helpers import assert_trees_close
from tests.pipeline.models import batch, squared_error, whole_batch
from tests.released.programs import SCHEDULES, normal

FOLDER = Path(__file__).parent / "schedules"


def stage(w, x):
    return x @ w


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_schedule_opens_whole_and_runs(kind, tmp_path):
    schedule = remat.Schedule.load(path := FOLDER / f"{kind}.csv")
    schedule.save(tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text().split() == path.read_text().split()

    stages, params = [stage] * schedule.stages, [normal(4, 4, seed=n) for n in range(schedule.stages)]
    pipe = remat.Pipeline(stages, squared_error, microbatches=4, schedule=schedule)
    data = batch(8, 4)
    assert_trees_close(pipe.value_and_grad(params, *data), whole_batch(stages, squared_error, params, *data))
