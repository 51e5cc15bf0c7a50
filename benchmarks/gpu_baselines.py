"""`remat.auto` against a GPU's usual recipe: `jax.checkpoint`, cuDNN attention and `optax.microbatch`.

python benchmarks/gpu_baselines.py [--tokens 8192] [--batch 8]

remat gets each baseline's memory as its budget. Without a GPU this runs a tiny model with XLA's attention,
which only shows that the script works.
"""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from meters import MIB, compiled_step, temp_bytes, time_ratios
from models import Gpt, mlp, rms_norm

import remat

ON_GPU = jax.default_backend() == "gpu"


class FusedGpt(Gpt):
    def block(self, p: Any, x: jax.Array) -> jax.Array:
        q, k, v = ((rms_norm(x) @ p["self"][name]).reshape(*x.shape[:2], self.heads, -1) for name in "qkv")
        kernel = "cudnn" if ON_GPU else "xla"
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x += mixed.reshape(x.shape) @ p["self"]["o"]
        return x + mlp(p["mlp"], rms_norm(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192 if ON_GPU else 128)
    parser.add_argument("--batch", type=int, default=8)
    sizes = {"blocks": 12, "width": 1024, "heads": 8, "vocab": 32768} if ON_GPU else {"blocks": 2}
    fused = FusedGpt(**sizes, **vars(parser.parse_args()))
    params, ids = fused.args()
    args = jax.tree.map(lambda w: w.astype(jnp.bfloat16 if ON_GPU else w.dtype), params), ids

    checkpointed = fused.loss(lambda index, block: jax.checkpoint(block))
    mean = optax.microbatching.AccumulationType.MEAN
    accumulated = optax.microbatch(jax.value_and_grad(checkpointed), 1, microbatch_size=1, accumulator=mean)
    baselines = {
        "`jax.checkpoint`": compiled_step(checkpointed, *args),
        "`optax.microbatch` and `jax.checkpoint`": jax.jit(accumulated).lower(*args).compile(),
    }
    ours = {"with the kernel": fused, "with plain attention": Gpt(**dataclasses.asdict(fused))}

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Baseline | MiB | `remat.auto` | MiB | Time |\n|---|--:|---|--:|--:|")
    for baseline, theirs in baselines.items():
        for name, model in ours.items():
            try:
                step = compiled_step(remat.auto(model.loss(), budget=temp_bytes(theirs)), *args)
                figures = (
                    f"{temp_bytes(step) / MIB:.0f} | {time_ratios({0: theirs, 1: step}, 0, args)[1]:.2f}"
                )
            except remat.BudgetError as error:
                figures = f"needs {error.minimum_bytes / MIB:.0f} |"
            print(f"| {baseline} | {temp_bytes(theirs) / MIB:.0f} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
