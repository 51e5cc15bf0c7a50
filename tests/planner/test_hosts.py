import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.pipeline.host import free_port
from tests.pipeline.test_hosts import PATIENCE_SECONDS


@pytest.mark.slow
def test_processes_reach_one_plan_by_the_same_compilations_whatever_their_caches_hold(tmp_path):
    port, children = free_port(), []
    with ExitStack() as stack:
        for process in "01":
            command = [sys.executable, "-m", "tests.planner.host", process, str(port), tmp_path / process]
            child = subprocess.Popen(
                command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        outputs = [child.communicate(timeout=PATIENCE_SECONDS)[0] for child in children]
    assert [child.returncode for child in children] == [0, 0]
    first, second = ([json.loads(line) for line in out.splitlines() if line[:2] == '["'] for out in outputs)
    assert first == second
    compiles = {name: count for name, count, _ in first}
    assert compiles["cold"] == compiles["warm in one"] == compiles["a folder in one"] > compiles["saved"] == 1
    assert len({program for name, _, program in first if name != "tuned"}) == 1
