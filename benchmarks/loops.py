"""`remat.scan` beside Equinox's checkpointed scan, on the gradient of a 4,096-step wave equation.

For each of Equinox's settings, remat gets the most checkpoints that compile to no more memory.
Usage: python benchmarks/loops.py [--grid N] [--rounds N]
"""

import argparse
import functools
import statistics
import time

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np

import remat
from remat.loops.arithmetic import loop_options

STEPS = 4096
TARGETS = {128: 0.75, 32: 0.75, 12: 1.0}  # Equinox's checkpoints: the most of its time that remat may take


def misfit(scan, speed):
    """The energy at a receiver, of waves from a point source in a medium with this speed at each point."""
    source = jnp.zeros_like(speed).at[len(speed) // 3, len(speed) // 2].set(1.0)

    def step(fields, pulse):
        before, now = fields
        padded = jnp.pad(now, 1)
        laplacian = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * now
        after = 2 * now - before + speed**2 * laplacian + pulse * source
        return (now, after), after[-8, 8]

    at_rest = jnp.zeros_like(speed)
    _, trace = scan(step, (at_rest, at_rest), jnp.sin(0.1 * jnp.arange(STEPS)))
    return jnp.mean(trace**2)


def compile_gradient(scan, speed, **options):
    return (
        jax.jit(jax.value_and_grad(functools.partial(misfit, functools.partial(scan, **options))))
        .lower(speed)
        .compile()
    )


def temp_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def largest_within(limit_bytes, speed):
    carries = limit_bytes // (2 * speed.nbytes)
    nested = [option.checkpoints for option in loop_options(STEPS)]
    for checkpoints in [*nested, *range(nested[-1] - 1, 1, -1)]:
        if checkpoints <= carries:
            compiled = compile_gradient(remat.scan, speed, checkpoints=checkpoints)
            if temp_bytes(compiled) <= limit_bytes:
                return checkpoints, compiled
    raise AssertionError(f"no setting fits {limit_bytes} bytes")


def seconds(compiled, speed):
    start = time.perf_counter()
    jax.block_until_ready(compiled(speed))
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, default=96, help="points along each side")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    speed = jnp.asarray(np.random.default_rng(0).uniform(0.3, 0.5, (options.grid,) * 2), jnp.float32)
    carry_bytes = 2 * speed.nbytes

    print(
        f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {options.grid}² points; memory in carries"
    )
    print("Equinox: checkpoints  memory  seconds | remat: checkpoints  memory  seconds | ratio  target")
    for their_checkpoints, target in TARGETS.items():
        theirs = compile_gradient(eqxi.scan, speed, kind="checkpointed", checkpoints=their_checkpoints)
        checkpoints, ours = largest_within(temp_bytes(theirs), speed)
        expected = theirs(speed)[1]
        np.testing.assert_allclose(ours(speed)[1], expected, atol=1e-3 * np.abs(expected).max())
        rounds = [(seconds(theirs, speed), seconds(ours, speed)) for _ in range(options.rounds)]
        their_time, our_time = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(mine / peer for peer, mine in rounds)
        print(
            f"{their_checkpoints:>20}{temp_bytes(theirs) / carry_bytes:>8.1f}{their_time:>9.2f} |"
            f"{checkpoints:>19}{temp_bytes(ours) / carry_bytes:>8.1f}{our_time:>9.2f} |"
            f"{ratio:>6.2f}{target:>8.2f}"
        )


if __name__ == "__main__":
    main()
