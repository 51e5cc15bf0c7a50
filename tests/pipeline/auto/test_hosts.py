"""Run as a script, this is one of the two processes."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import pytest

from tests.pipeline.auto.models import check, lm_loss, lm_params, pipeline, tokens
from tests.pipeline.host import free_port, join


@pytest.mark.slow
def test_two_hosts_sum_tied_gradients_and_stop_together():
    port = free_port()
    with ExitStack() as stack:
        children = []
        for process in range(2):
            command = [sys.executable, "-m", __name__, str(process), str(port)]
            children.append(stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[3])))
            stack.callback(children[-1].kill)
        assert [child.wait(timeout=120) for child in children] == [0, 0]


def host(process, port):
    jax.config.update("jax_disable_most_optimizations", True)
    join(process, 2, port, devices=1)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        pipeline(lambda params, ids: lm_loss()(params, ids) * (1 / process)).place(lm_params(3), tokens())
    check(lambda params, ids: (lm_loss()(params, ids), (ids > 0).sum()), lm_params(3), tokens(), has_aux=True)


if __name__ == "__main__":
    host(*map(int, sys.argv[1:]))
