"""How long planning takes for GPT-2 small, and for ten times its layers. Nothing is allocated.

python benchmarks/scaling.py
"""

from __future__ import annotations

import resource
import time
from unittest import mock

import jax
from meters import MIB
from models import Gpt

import remat
from remat.planner.verify.measuring import GradientStep

SHARE = 0.25


def plan_timed(blocks: int) -> float:
    model = Gpt(blocks=blocks, width=768, heads=12, vocab=50257, batch=4, tokens=1024)
    compiles, measure = [], GradientStep.measure

    def timed(*args):
        start = time.perf_counter()
        peak = measure(*args)
        compiles.append(time.perf_counter() - start)
        return peak

    args = jax.eval_shape(model.args)
    start = time.perf_counter()
    with mock.patch.object(GradientStep, "measure", timed):
        plan = remat.plan(model.loss(), *args, budget=SHARE)
    seconds = time.perf_counter() - start
    rss_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"| {blocks} | {plan.unplanned_bytes / MIB:.0f} | {plan.peak_bytes / MIB:.0f} "
        f"| {plan.extra_share:.1%} | {seconds:.0f} s | {len(compiles)} "
        f"| {seconds - sum(compiles):.1f} s | {rss_mib:.0f} |",
        flush=True,
    )
    return seconds


if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, at a budget of {SHARE}\n")
    print("| Layers | Plain MiB | Planned MiB | Extra FLOPs | Time | Compiles | The rest | RSS MiB |")
    print("|--:" * 8 + "|")
    small, large = plan_timed(12), plan_timed(120)
    print(f"\nTen times the layers take {large / small:.1f} times as long.")
