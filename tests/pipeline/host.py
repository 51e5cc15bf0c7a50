"""One process of a pipeline over several hosts. It prints one JSON line for each thing that it tries."""

import json
import os
import signal
import socket
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import remat
from tests.helpers import assert_trees_close
from tests.pipeline.models import batch, layer, layer_params, squared_error, whole_batch

HEARTBEAT_SECONDS = 10


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def join(process, processes, port, devices):
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_cross_host_transfer_socket_address", f"127.0.0.1:{free_port()}")
    jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        processes,
        process,
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def attempt(name, work):
    try:
        work()
        outcome = "ok"
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    print(json.dumps([name, outcome]), flush=True)


def masked(y, labels):
    return (jnp.sum((labels > 0) * (y - labels) ** 2), jnp.sum(labels > 0)), y.sum(1)


def trains(stages, **options):
    def whole(y, labels):
        pair, aux = masked(y, labels)
        return jnp.divide(*pair), aux

    pipe = remat.Pipeline(
        [layer] * stages, masked, microbatches=3, reduction="weighted", has_aux=True, **options
    )
    plain = layer_params(stages)
    plain[0]["b"] = remat.frozen(plain[0]["b"])
    params, tx = pipe.place(plain), optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, 0.9))
    value, grads = pipe.value_and_grad(
        params, *batch(6), key=jax.random.key(0), loss_scale=4, trace=sys.argv[5]
    )
    expected_value, expected = whole_batch(pipe.stages, whole, plain, *batch(6), has_aux=True)
    assert_trees_close((value, pipe.gather(grads)), (expected_value, expected))
    spread = pipe.optimizer(tx)
    params = optax.apply_updates(params, spread.update(grads, spread.init(params))[0])
    stepped = jax.jit(lambda p, g: optax.apply_updates(p, tx.update(g, tx.init(p))[0]))(plain, expected)
    assert_trees_close(pipe.gather(params), stepped)
    assert pipe.evaluate(params, *batch(6), key=jax.random.key(0))[0] < value[0]


def fragile(params, x):
    def check(x):
        if np.isnan(x).any():
            raise ValueError("not a number")
        if (x == 0.5).all():
            os.kill(os.getpid(), signal.SIGKILL)
        return np.zeros_like(x)

    return layer(params, x) + jax.pure_callback(check, jax.typeof(x), jax.lax.stop_gradient(x))


def step(pipe, x=None, rows=8):
    params, (inputs, labels) = layer_params(len(pipe.stages)), batch(rows)
    result = pipe.gather(pipe.value_and_grad(params, inputs if x is None else x, labels))
    assert_trees_close(result, whole_batch([layer] * len(params), squared_error, params, inputs, labels))


def two_hosts(process):
    def pipeline(stages=(fragile, layer), **options):
        return remat.Pipeline(stages, squared_error, microbatches=2, assume_independent=True, **options)

    mesh = remat.ProcessMesh([[0, 1], [2, 3]], ["stage", "data"])
    pipe = pipeline()
    attempt("sub-meshes", lambda: trains(2, devices=mesh, schedule="zb-h1"))
    attempt("first step", lambda: step(pipe))
    attempt("schedules", lambda: step(pipeline(schedule=["1f1b", "gpipe"][process])))
    attempt("shapes", lambda: step(pipe, rows=8 - 2 * process))
    attempt("functions", lambda: step(pipeline([lambda p, x: (x,) * (process + 1), lambda p, x: x[0]])))
    attempt("tracing", lambda: step(pipeline([layer, lambda p, x: x * (1 / process)])))
    attempt("running", lambda: step(pipe, np.where(np.arange(8)[:, None] == 7, np.nan, batch()[0])))
    attempt("budget", lambda: step(pipeline([layer, layer], budget=64)))
    attempt("scales", lambda: pipe.value_and_grad(layer_params(2), *batch(), loss_scale=2 + process))
    attempt("bad scale", lambda: pipe.value_and_grad(layer_params(2), *batch(), loss_scale=process))
    attempt("paths", lambda: pipe.gather({"ab"[process]: jnp.ones(2)}))
    attempt("containers", lambda: pipe.gather([list, tuple][process]([jnp.ones(2)])))
    attempt("next step", lambda: step(pipe))
    jax.config.update("jax_cross_host_transfer_socket_address", "127.0.0.1:0")
    attempt("no port", pipeline)


def three_hosts(process):
    attempt("v", lambda: trains(6, schedule="zb-v"))
    stages = [layer, lambda params, x: fragile(params, jnp.full_like(x, 0.5)), layer]
    step(remat.Pipeline(stages, squared_error, microbatches=2, assume_independent=True))


if __name__ == "__main__":
    process, processes, port, devices = map(int, sys.argv[1:5])
    join(process, processes, port, devices)
    {2: two_hosts, 3: three_hosts}[processes](process)
