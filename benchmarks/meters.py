"""Memory, FLOPs and time of compiled gradient steps, read from the compiler and the clock alone."""

from __future__ import annotations

import math
import re
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

MIB = 2**20

_ARRAY = re.compile(r"%?([\w.\-]+) = \w+\[([\d,]*)\]")


def compiled_step(loss: Callable[..., Any], *args: Any) -> Any:
    return jax.jit(jax.value_and_grad(loss)).lower(*args).compile()


def temp_bytes(step: Any) -> int:
    return step.memory_analysis().temp_size_in_bytes


def matmul_flops(step: Any) -> float:
    """FLOPs of the dots and convolutions left after compiling, with each loop counted per trip.

    NaN on GPU, where they become library calls.
    """
    text = step.as_text()
    if "__cublas" in text or "__cudnn" in text:
        return math.nan
    blocks = re.findall(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    bodies = {name: body for _, name, body in blocks}

    def total(name: str) -> float:
        dims = {
            value: [int(n) for n in sizes.split(",") if n] for value, sizes in _ARRAY.findall(bodies[name])
        }
        flops = 0.0
        for line in bodies[name].splitlines():
            line = line.partition(", metadata=")[0] + line.partition(", backend_config=")[2]
            value, *named = re.findall(r"%([\w.\-]+)", line)
            called = [total(callee) for callee in named if callee in bodies]
            if " dot(" in line:
                summed = re.findall(r"\d+", "".join(re.findall(r"rhs_contracting_dims=\{(.*?)\}", line)))
                flops += 2 * math.prod(dims[value]) * math.prod(dims[named[1]][int(axis)] for axis in summed)
            elif " convolution(" in line:
                features = re.findall(r"dim_labels=\w+_(\w+)", line)[0].index("o")
                flops += 2 * math.prod(dims[value]) * math.prod(dims[named[1]]) / dims[named[1]][features]
            elif " while(" in line and any(called):
                trips = re.findall(r'known_trip_count":\{"n":"(\d+)', line)
                flops += sum(called) * (int(trips[0]) if trips else math.nan)
            else:
                flops += max(called) if " conditional(" in line else sum(called)
        return flops

    return total(next(name for entry, name, _ in blocks if entry))


def time_ratios(steps: Mapping[Any, Any], peer: Any, args: Any, rounds: int = 7) -> dict[Any, float]:
    """Each step's time over that of `steps[peer]`: the median of interleaved rounds, after one to warm up."""

    def seconds(step: Any) -> float:
        start = time.perf_counter()
        jax.block_until_ready(step(*args))
        return time.perf_counter() - start

    times = [{name: seconds(step) for name, step in steps.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(round[name] / round[peer] for round in times) for name in steps}
