"""Runs one planned step on the default device, and prints what it saw as JSON.

The allocator's peak cannot be reset, so a plan is made in one process and run in another.
"""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import remat
from tests.released.programs import scanned, unrolled
from tests.test_plan_llama import EXAMPLE

ROWS = 2**16


def layers(stacked):
    def arguments():
        rng = np.random.default_rng(0)
        ws, x = (
            rng.standard_normal((24, 256, 256), np.float32) / 64,
            rng.standard_normal((ROWS, 256), np.float32),
        )
        return jax.device_put((ws if stacked else list(ws), x))

    return scanned if stacked else unrolled, arguments


def llama(tokens, **sizes):
    model = dataclasses.replace(EXAMPLE["Llama"](), **sizes)
    shapes = jax.eval_shape(lambda: EXAMPLE["arguments"](model, tokens))

    def filled(shape):
        """Made on the host, so that the allocator's peak is the step's own."""
        rng = np.random.default_rng(shape.size)
        if jnp.issubdtype(shape.dtype, jnp.integer):
            return rng.integers(model.vocabulary, size=shape.shape, dtype=shape.dtype)
        # A prime period gives every row other entries, far faster than eight billion draws.
        return np.resize((rng.standard_normal(1_000_003) / 64).astype(shape.dtype), shape.shape)

    return model.loss, lambda: jax.tree.map(lambda shape: jax.device_put(filled(shape)), shapes), shapes


def problem(name):
    """The loss, a function that makes its arguments, their shapes, and a reference that fits the device."""
    if name.startswith("llama"):
        sizes = json.loads(name.removeprefix("llama"))
        loss, arguments, shapes = llama(**sizes)
        return loss, arguments, shapes, llama(**sizes, wrap=jax.checkpoint)[0]
    loss, arguments = layers(name == "scanned")
    return loss, arguments, jax.eval_shape(arguments), loss


def plan(name, path, options):
    loss, _, shapes, _ = problem(name)
    remat.plan(loss, *shapes, **json.loads(options)).save(path)


def run(name, path):
    (loss, arguments, shapes, reference), saved = problem(name), remat.Plan.load(path)
    step = jax.jit(jax.value_and_grad(saved.apply(loss))).lower(*shapes).compile()
    args = jax.block_until_ready(arguments())
    before = jax.local_devices()[0].memory_stats() or {}
    results = jax.tree.leaves(jax.block_until_ready(step(*args)))
    after = jax.local_devices()[0].memory_stats() or {}
    expected = jax.tree.leaves(jax.jit(jax.value_and_grad(reference))(*args))
    ours, theirs = (
        np.concatenate([np.ravel(x).astype("f") for x in each[1:]]) for each in (results, expected)
    )
    seen = {
        "budget": saved.budget_bytes,
        "compiled": step.memory_analysis().temp_size_in_bytes,
        "loss_error": abs(float(results[0]) / float(expected[0]) - 1),
        "gradient_error": float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)),
    }
    if after:
        held = before["bytes_in_use"] + sum(result.nbytes for result in results)
        seen |= {"peak": after["peak_bytes_in_use"] - held, "earlier": before["peak_bytes_in_use"] - held}
    print(json.dumps(seen))


if __name__ == "__main__":
    {"plan": plan, "run": run}[sys.argv[1]](*sys.argv[2:])
