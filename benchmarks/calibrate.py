"""Measures the cost model's prices on this device, and how well it then ranks plans.

python benchmarks/calibrate.py --write    adds this device to remat/targets/calibration.json
python benchmarks/calibrate.py --rank     compares estimated and measured times along each model's frontier

Each price comes from two gradient steps that differ in one thing, and is in FLOPs of a large matmul.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from meters import compiled_step, time_ratios
from models import EncoderDecoder, Gpt, UNet, Weights
from scipy.stats import spearmanr

import remat

FILE = Path(remat.__file__).parent / "targets" / "calibration.json"
ROUNDS = 9
MODELS = {"GPT": Gpt(), "U-Net": UNet(), "encoder-decoder": EncoderDecoder()}


def prices() -> dict[str, float]:
    draw, is_cpu = Weights(), jax.default_backend() == "cpu"
    side, dtype = (1024, jnp.float32) if is_cpu else (8192, jnp.bfloat16)
    square = draw(side, side).astype(dtype)
    unit = compiled_step(lambda pair: jnp.sum((pair[0] @ pair[1]) ** 2), (square, square))

    def flops(loss: Callable[..., Any], *args: Any) -> float:
        """The time of a gradient step, in FLOPs of the large matmul's."""
        step = compiled_step(loss, *args)
        steps = {"unit": lambda: unit((square, square)), "it": lambda: step(*args)}
        return 6 * side**3 * time_ratios(steps, "unit", (), ROUNDS)["it"]

    def unfused(count: int) -> Callable[..., Any]:
        def loss(x: jax.Array) -> jax.Array:
            for _ in range(count):  # Each is read and written, forward and backward.
                x = jnp.flip(lax.cond(lax.optimization_barrier(True), jnp.negative, jnp.positive, x))
            return x.sum()

        return loss

    def loop(trips: int) -> Callable[..., Any]:
        return lambda w: lax.scan(lambda x, _: (jnp.tanh(x @ w), None), w, length=trips)[0].sum()

    def tiling(layer: Callable[..., Any], w: jax.Array, x: jax.Array, forward_flops: float) -> float:
        """What running a layer in tiles adds, over its forward FLOPs. Both steps recompute it."""

        def loss(wrap: Callable[..., Any]) -> Callable[..., Any]:
            return lambda pair: jnp.sum(wrap(lambda x: jnp.tanh(layer(x, pair[0])))(pair[1]) ** 2)

        tiled = flops(loss(lambda f: remat.chunked(f, size=1)), (w, x))
        return max(0, tiled - flops(loss(remat.checkpoint), (w, x))) / forward_flops

    def convolution(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    large, small = draw(4 * side, side), draw(16, 16)
    rows, w = draw(16, side // 4, side // 4).astype(dtype), draw(side // 4, side).astype(dtype)
    kernels = [draw(3, 3, *channels).astype(dtype) for channels in ((16, 16), (48, 16), (32, 32), (32, 64))]
    images = [draw(4, side // 16, side // 16, w.shape[2]).astype(dtype) for w in kernels]
    convolutions = [(w, x, 2 * w.size * x.size // x.shape[-1]) for w, x in zip(kernels, images, strict=True)]
    found = {
        "flops_per_byte": (flops(unfused(6), large) - flops(unfused(2), large)) / (4 * 8 * large.nbytes),
        "flops_per_loop_trip": (flops(loop(5000), small) - flops(loop(1000), small)) / 4000,
        "tile_slowdown": tiling(jnp.matmul, w, rows, 2 * rows.size * side),
        "convolution_tile_slowdown": statistics.mean(tiling(convolution, *each) for each in convolutions),
    }
    if is_cpu:
        found["fence_slowdown"] = fencing()
    else:

        def by_way_of_the_host(x: jax.Array) -> jax.Array:
            away = lax.optimization_barrier(jax.device_put(x, jax.memory.Space.Host))
            return jax.device_put(away, jax.memory.Space.Device).sum()

        found["flops_per_host_byte"] = flops(by_way_of_the_host, large) / (4 * large.nbytes)
    return {name: max(1, round(x)) if name.startswith("flops") else round(x, 2) for name, x in found.items()}


def fencing() -> float:
    """What fences add to a plan, over its forward pass, which is a third of the unannotated step."""
    shares = []
    for model in MODELS.values():
        loss, args = model.loss(), model.args()
        plan = remat.plan(loss, *args, budget=0.5)
        steps = {"plain": compiled_step(loss, *args)}
        for name in ("fenced", "unfenced"):
            layout = dataclasses.replace(plan.layout, fence=name == "fenced")
            roomy = dataclasses.replace(plan, layout=layout, budget_bytes=2 * plan.unplanned_bytes)
            steps[name] = compiled_step(roomy.apply(loss), *args)
        times = time_ratios(steps, "plain", args, 3 * ROUNDS)
        shares.append(3 * (times["fenced"] - times["unfenced"]))
    return max(0, statistics.mean(shares))


def rank() -> None:
    print("| Model | Plans | Rank correlation | Median error of the estimated time |\n|---|--:|--:|--:|")
    for name, model in MODELS.items():
        args = model.args()
        plans = [plan for plan in remat.frontier(model.loss(), *args, points=10) if plan.layout]
        steps = {n: compiled_step(plan.apply(model.loss()), *args) for n, plan in enumerate(plans)}
        measured = list(time_ratios(steps, len(plans) - 1, args, ROUNDS).values())
        estimated = [(1 + plan.estimated_extra_time) / (1 + plans[-1].estimated_extra_time) for plan in plans]
        error = statistics.median(abs(e / m - 1) for e, m in zip(estimated, measured, strict=True))
        print(f"| {name} | {len(plans)} | {spearmanr(estimated, measured).statistic:.2f} | {error:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--rank", action="store_true")
    options = parser.parse_args()
    if options.rank:
        return rank()
    found = {jax.devices()[0].device_kind: prices()}
    print(json.dumps(found, indent=2))
    if options.write:
        FILE.write_text(json.dumps(json.loads(FILE.read_bytes()) | found, indent=2) + "\n")


if __name__ == "__main__":
    main()
