"""What a cached call of `remat.jit` costs over `jax.jit`. Usage: python benchmarks/guard.py"""

import time

import jax
import numpy as np

import remat

CALLS, ROUNDS = 10, 300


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
    ours, relabelling = remat.jit(step), remat.jit(step)
    relabelling(first)
    cases = [(jax.jit(step), first), (ours, first), (relabelling, renamed)]
    rounds = [[microseconds(*case) for case in cases] for _ in range(ROUNDS)]
    assert ours.cache_info().compiles == relabelling.cache_info().compiles == 1
    plain, guarded, relabelled = map(min, zip(*rounds, strict=True))
    return plain, guarded - plain, relabelled - plain


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    ids = range(min(2, jax.device_count()))
    print(f"jax {jax.__version__}, {len(ids)} x {jax.devices()[0].device_kind}; µs per call, best round")
    print(f"{'leaves':>8}{'jax.jit':>10}{'remat.jit':>12}{'relabelled':>12}")
    for leaves in (1, 10, 100, 300):
        plain, added, relabelled = measure(leaves, ids)
        print(f"{leaves:>8}{plain:>10.0f}{added:>+12.0f}{relabelled:>+12.0f}")


if __name__ == "__main__":
    main()
