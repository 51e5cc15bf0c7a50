import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.pipeline.host import free_port

# Far above the heartbeat timeout in host.py: this only tells a failure from a hang.
PATIENCE_SECONDS = 240


def launch(folder, processes, devices):
    """For each process, its exit status and what came of each of its attempts."""
    port = free_port()
    with ExitStack() as stack:
        children = []
        for process in range(processes):
            arguments = map(str, (process, processes, port, devices, folder / f"{process}.json"))
            log = stack.enter_context((folder / f"{process}.log").open("w"))
            command = [sys.executable, "-m", "tests.pipeline.host", *arguments]
            children.append(subprocess.Popen(command, stdout=log, cwd=Path(__file__).parents[2]))
            stack.enter_context(children[-1])
            stack.callback(children[-1].kill)
        statuses = [child.wait(PATIENCE_SECONDS) for child in children]
    logs = [(folder / f"{process}.log").read_text().splitlines() for process in range(processes)]
    return statuses, [dict(json.loads(line) for line in log if line.startswith('["')) for log in logs]


@pytest.mark.slow
def test_two_hosts_train_and_stop_together_on_any_disagreement_or_failure(tmp_path):
    statuses, outcomes = launch(tmp_path, processes=2, devices=2)
    expected = {
        "sub-meshes": "ok$",
        "first step": "ok$",
        "schedules": "ValueError: Processes 0 and 1 disagree on the schedule.*Nothing was transferred",
        "shapes": r"ValueError: .*disagree on the shapes of the batch: inputs float32\[8, 6\].*\[6, 6\]",
        "functions": "ValueError: .*disagree on the shapes that the stages return",
        "tracing": ".*ZeroDivisionError: In stage 1, microbatch 0",
        "running": ".*In stage 0, microbatch 1",
        "budget": "BudgetError: .*stage",
        "scales": "ValueError: .*disagree on the call.*loss_scale: 2.0.*loss_scale: 3.0",
        "bad scale": ".*ValueError: loss_scale is 0.0",
        "paths": r"ValueError: .*disagree.*tree\['a'\].*tree\['b'\]",
        "containers": "ValueError: .*disagree.*PyTreeDef",
        "next step": "ok$",
        "no port": "ValueError: .*a free port other than 0",
    }
    for outcome in outcomes:
        for name, pattern in expected.items():
            assert re.match(pattern, outcome[name]), outcome[name]
    assert statuses == [0, 0]
    events = json.loads((tmp_path / "1.json").read_text())["traceEvents"]
    assert {event["tid"] for event in events if event.get("dur")} == {0, 1}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_three_hosts_train_and_fail_when_one_is_killed_mid_step(tmp_path):
    statuses, outcomes = launch(tmp_path, processes=3, devices=1)
    assert outcomes == [{"v": "ok"}] * 3
    assert statuses[1] == -signal.SIGKILL
    assert 0 not in statuses
