"""The controller's time per action. Usage: python benchmarks/pipeline/overhead.py

The stages do almost nothing, and the whole step is timed to its end, so each figure is an upper bound that
includes JAX's dispatch and transfers. The peer is a bare jitted call and one transfer of its result.
"""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import remat

STAGES, MICROBATCHES, ROUNDS = 4, 16, 31


def stage(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x


def milliseconds(work, count):
    start = time.perf_counter()
    jax.block_until_ready(work())
    return 1000 * (time.perf_counter() - start) / count


def measure(kind, leaves):
    pipe = remat.Pipeline([stage] * STAGES, lambda y, _: y.mean(), microbatches=MICROBATCHES, schedule=kind)
    params = pipe.place([[np.eye(4, dtype=np.float32)] * leaves] * STAGES)
    x = np.ones((MICROBATCHES, 4), np.float32)
    actions = sum(map(len, pipe.schedule.rows))
    call = functools.partial(jax.jit(stage), params[0], jax.device_put(x[:1], params[0][0].sharding))

    def bare():
        return [jax.device_put(call(), params[1][0].sharding) for _ in range(actions)]

    works = (lambda: pipe.value_and_grad(params, x), bare)
    _warm_up, *rounds = ([milliseconds(work, actions) for work in works] for _ in range(ROUNDS + 1))
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    jax.config.update("jax_num_cpu_devices", STAGES)
    print(f"{'schedule':9} {'arrays per stage':>16} {'ms per action':>14} {'bare JAX':>9}")
    for kind in ("1f1b", "zb-h1"):
        for leaves in (2, 16):
            ours, bare = measure(kind, leaves)
            print(f"{kind:9} {leaves:16} {ours:14.3f} {bare:9.3f}")


if __name__ == "__main__":
    main()
