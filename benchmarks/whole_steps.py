"""`remat.fit` against `jax.jit`: a transformer's inference at a long length, and the cost of a cached call.

python benchmarks/whole_steps.py
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from meters import MIB, temp_bytes, time_ratios
from models import Gpt, rms_norm

import remat

MODEL = Gpt(blocks=2, width=256, heads=4, vocab=4096, batch=1, tokens=4096)
CALLS = 500


def logits(params, ids):
    x = params["embedding"][ids[:, :-1]]
    for layer in params["layers"]:
        x = MODEL.block(layer, x)
    return rms_norm(x) @ params["embedding"].T


def inference() -> None:
    args = MODEL.args()
    plain = jax.jit(logits).lower(*args).compile()
    found = plain.memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes
    steps = {"`jax.jit`": plain}
    for name, parts in {"a fifth": 5, "a tenth": 10}.items():
        fitted = remat.fit(logits, memory=held + temp_bytes(plain) // parts)
        steps[f"`remat.fit`, {name} of the temporaries"] = fitted.lower(*args).compile()
    ratios, want = time_ratios(steps, "`jax.jit`", args, rounds=15), plain(*args)
    print("| Method | Temporaries, MiB | Time | Largest difference |\n|---|--:|--:|--:|")
    for name, step in steps.items():
        difference = jnp.abs(step(*args) - want).max() / jnp.abs(want).max()
        print(f"| {name} | {temp_bytes(step) / MIB:.0f} | {ratios[name]:.2f} | {difference:.0e} |")


def cached_calls() -> None:
    def repeated(step, arrays):
        return [step(arrays) for _ in range(CALLS)][-1]

    for count in (4, 400):
        wrappers = {"jit": jax.jit, "fit": functools.partial(remat.fit, memory="1GiB")}
        steps = {name: wrap(lambda arrays: [x + 1 for x in arrays]) for name, wrap in wrappers.items()}
        runs = {name: functools.partial(repeated, step) for name, step in steps.items()}
        ratio = time_ratios(runs, "jit", [[jnp.ones(4) for _ in range(count)]])["fit"]
        print(f"A cached call that adds 1 to {count} small arrays takes {ratio:.2f} of jax.jit's time.")


if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    inference()
    print()
    cached_calls()
