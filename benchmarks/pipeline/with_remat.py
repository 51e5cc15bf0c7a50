"""One of remat's two processes. `speedup.py` starts it."""

import collections
import functools
import json
import statistics
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import workload
from jax.experimental import multihost_utils

import remat

STAGES = {"1f1b": 2, "zb-h1": 2, "zb-h2": 2, "interleaved": 4, "zb-v": 4}


def stage(blocks, x):
    for up, down in blocks:
        x = x + jax.nn.gelu(x @ up) @ down
    return x


def squared_error(y, targets):
    return jnp.mean((y - targets) ** 2)


whole_batch = jax.jit(jax.value_and_grad(lambda blocks, x, y: squared_error(stage(blocks, x), y)))


@jax.jit
def microbatched(blocks, x, y):
    def add(totals, batch):
        return jax.tree.map(jnp.add, totals, whole_batch(blocks, *batch)), None

    batches = [array.reshape(workload.MICROBATCHES, workload.ROWS, -1) for array in (x, y)]
    totals, _ = jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, blocks)), batches)
    return jax.tree.map(lambda total: total / workload.MICROBATCHES, totals)


def finished(step, *args, **options):
    return float(jax.block_until_ready(step(*args, **options))[0])


def simulated(pipe, step):
    """The simulator's step time, from the median time of each kind of action in a recorded step."""
    with tempfile.TemporaryDirectory() as folder:
        step(trace=Path(folder, "step.json"))
        events = json.loads(Path(folder, "step.json").read_text())["traceEvents"]
    seconds = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            seconds[event["args"]["stage"], event["args"]["kind"]].append(event["dur"] / 1e6)

    def costs(kind):
        return [statistics.median(seconds[index, kind] or [0]) for index in range(pipe.schedule.stages)]

    inputs = [whole or half for whole, half in zip(costs("B"), costs("I"), strict=True)]
    return pipe.schedule.simulate(costs("F"), inputs, costs("W")).makespan


def ideal_speed_up(schedule):
    """If forward passes and both halves of backward passes all took as long, and nothing else took time."""
    return 3 * schedule.stages * schedule.microbatches / schedule.simulate(1, 1, 1).makespan


def main():
    rank, port = workload.pinned()
    jax.config.update("jax_cross_host_transfer_socket_address", f"127.0.0.1:{workload.free_port()}")
    jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, [rank], cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    blocks, x, y = jax.device_put(workload.arrays())
    steps = {
        name: functools.partial(finished, step, blocks, x, y) if rank == 0 else float
        for name, step in {"serial, whole batch": whole_batch, "serial, microbatched": microbatched}.items()
    }
    ideals = {}
    for kind, stages in STAGES.items():
        options = {"microbatches": workload.MICROBATCHES, "schedule": kind, "devices": jax.devices()}
        pipe = remat.Pipeline([stage] * stages, squared_error, **options)
        params = pipe.place(workload.split(blocks, stages))
        steps[kind] = functools.partial(finished, pipe.value_and_grad, params, x, y)
        steps[f"simulate {kind}"] = functools.partial(simulated, pipe, steps[kind])
        ideals[kind] = ideal_speed_up(pipe.schedule)
    workload.serve(steps, lambda: multihost_utils.sync_global_devices("step"), ideals)


if __name__ == "__main__":
    main()
