"""Data parallelism, checkpoints and early exits on two hosts. Run as a script, this is one of them."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding

import remat
from tests.helpers import assert_trees_close
from tests.pipeline.host import free_port, join
from tests.pipeline.models import batch, layer, layer_params, squared_error

# JAX's shutdown waits 300 s for the other processes.
PATIENCE_SECONDS = 200


@pytest.mark.slow
def test_two_hosts_share_the_data_resume_and_name_the_one_that_left(tmp_path):
    port = free_port()
    with ExitStack() as stack:
        children = []
        for process in range(2):
            command = [sys.executable, "-m", __name__, str(process), str(port), str(tmp_path)]
            log = stack.enter_context((tmp_path / f"{process}.log").open("w"))
            children.append(
                stack.enter_context(subprocess.Popen(command, stderr=log, cwd=Path(__file__).parents[3]))
            )
            stack.callback(children[-1].kill)
        assert [child.wait(PATIENCE_SECONDS) for child in children] == [1, 1]
    first, second = ((tmp_path / f"{process}.log").read_text() for process in range(2))
    assert "OSError: the data loader broke" in second, second
    assert "RuntimeError: Process 1 failed" in first, first
    assert "OSError: the data loader broke" in first
    blocks = json.loads((tmp_path / "run" / "index.json").read_text())["arrays"]["[0][0]['w']"]["blocks"]
    assert [process for process, *_ in blocks] == [0, 1]


def loss(params, data, state):
    y = jax.lax.scan(lambda x, own: (layer(own, x), None), data[0], params)[0]
    return squared_error(y, data[1]), {"mean": 0.5 * state["mean"] + y.mean(0)}


def host(process, port, folder):
    join(process, 2, port, devices=2)
    params, data = jax.tree.map(lambda *xs: np.stack(xs), *layer_params(4)), batch()
    plain, state = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, 0.9)), {"mean": jnp.ones(6)}

    def start(devices, data):
        pipe = remat.auto_pipeline(loss, devices=devices, microbatches=2)
        placed, tx = pipe.place(params, data, state=state), pipe.optimizer(plain)
        return pipe, tx, ((placed, tx.init(placed)), state)

    def train(value_and_grad, tx, run, data):
        (own, moments), state = run
        (value, state), grads = value_and_grad(own, data, state=state)
        updates, moments = tx.update(grads, moments, own)
        return value, ((optax.apply_updates(own, updates), moments), state)

    expected, run = [], ((params, plain.init(params)), state)
    for _ in range(3):
        value, run = train(jax.value_and_grad(loss, has_aux=True), plain, run, data)
        expected.append(value)

    # A stage on each host, and then both stages in each host, which reads half of the rows.
    pipe, tx, run = start(jax.devices()[::2], data)
    first, run = train(pipe.value_and_grad, tx, run, data)
    pipe.save(folder / "run", run)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)).T, ("stage", "data"))
    rows = NamedSharding(mesh, jax.P("data"))
    halves = [jax.make_array_from_process_local_data(rows, np.split(x, 2)[process]) for x in data]
    pipe, tx, run = start(mesh, halves)
    second, run = train(pipe.value_and_grad, tx, pipe.restore(folder / "run", run), halves)
    assert_trees_close([first, second, train(pipe.value_and_grad, tx, run, halves)[0]], expected)
    assert pipe.plan_for(params, halves, state=state).stages[0].sent_bytes == 2 * 6 * 4  # Half a microbatch.

    cut = remat.Pipeline([layer] * 2, squared_error, microbatches=2, devices=mesh)
    found = cut.value_and_grad(cut.place(own := layer_params(2)), *halves)
    whole = jax.value_and_grad(lambda p: squared_error(layer(p[1], layer(p[0], data[0])), data[1]))
    assert_trees_close(cut.gather(found), whole(own))

    if process == 1:
        raise OSError("the data loader broke")
    train(pipe.value_and_grad, tx, run, halves)


if __name__ == "__main__":
    host(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
