"""Below the floor of checkpointing: `remat.auto` against per-block checkpoints and gradient accumulation.

python benchmarks/tiling.py
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from meters import MIB, compiled_step, matmul_flops, temp_bytes, time_ratios
from models import Gpt

import remat

MODEL = Gpt(blocks=4, width=256, heads=4, vocab=16384, batch=4, tokens=512)
CASES = {"batch 4": MODEL, "batch 1": dataclasses.replace(MODEL, batch=1, tokens=1024)}
PEER = "`jax.checkpoint` per block"


def accumulating_step(loss, params, ids):
    """The same gradient, one example at a time, which is as far as accumulation can go."""

    def step(params, ids):
        def add(total, example):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, example[None])), None

        total, _ = jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), ids)
        return jax.tree.map(lambda leaf: leaf / len(ids), total)

    return jax.jit(step).lower(params, ids).compile()


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Case | Method | MiB | Extra FLOPs | Time |\n|---|---|--:|--:|--:|")
    for case, model in CASES.items():
        args = model.args()
        steps = {
            "unannotated": compiled_step(model.loss(), *args),
            PEER: compiled_step(model.loss(lambda index, block: jax.checkpoint(block)), *args),
            "gradient accumulation": accumulating_step(model.loss(), *args),
        }
        budget = temp_bytes(steps[PEER]) // 3
        steps["`remat.auto`, a third of the checkpoints' memory"] = compiled_step(
            remat.auto(model.loss(), budget=budget), *args
        )
        ratios = time_ratios(steps, PEER, args, rounds=5)
        for method, step in steps.items():
            extra = matmul_flops(step) / matmul_flops(steps["unannotated"]) - 1
            print(
                f"| {case} | {method} | {temp_bytes(step) / MIB:.0f} | {extra:.1%} | {ratios[method]:.2f} |"
            )


if __name__ == "__main__":
    main()
