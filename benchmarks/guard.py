"""What a cached call of `remat.jit` costs over `jax.jit`. Usage: python benchmarks/guard.py"""

import statistics
import time

import jax
import numpy as np

import remat

CALLS, ROUNDS = 20, 101


def microseconds(fun, params):
    """Host time of one call. The device's time is the same executable's, so it is left out."""
    start = time.perf_counter()
    for _ in range(CALLS):
        result = fun(params)
    elapsed = time.perf_counter() - start
    jax.block_until_ready(result)
    return elapsed / CALLS * 1e6


def step(params):
    return sum(params.values())


def measure(leaves, ids):
    params = {f"w{i}": np.ones(8, np.float32) for i in range(leaves)}
    first, renamed = (remat.shard_tensor(params, remat.ProcessMesh(ids, [name]), []) for name in "xy")
    guarded = remat.jit(step)
    cases = [(jax.jit(step), first), (guarded, first), (guarded, renamed)]
    rounds = [[microseconds(*case) for case in cases] for _ in range(ROUNDS)]
    assert guarded.cache_info().compiles == 1
    plain = statistics.median(times[0] for times in rounds)
    return plain, *(statistics.median(times[i] - times[0] for times in rounds) for i in (1, 2))


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    ids = range(min(2, jax.device_count()))
    print(f"jax {jax.__version__}, {len(ids)} x {jax.devices()[0].device_kind}; median microseconds per call")
    print(f"{'leaves':>8}{'jax.jit':>10}{'remat.jit':>12}{'relabelled':>12}")
    for leaves in (1, 10, 100, 300):
        plain, added, relabelled = measure(leaves, ids)
        print(f"{leaves:>8}{plain:>10.0f}{added:>+12.0f}{relabelled:>+12.0f}")


if __name__ == "__main__":
    main()
