"""A data- and tensor-parallel training step on 2 x 4 devices, under a budget for each device.

Run `python examples/sharded_step.py`. It needs optax, and makes its own 8 CPU devices.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import remat

LAYERS, WIDTH, HIDDEN, BATCH = 6, 32, 256, 512
BUDGET = "512KiB"


def loss(layers: Any, batch: Any) -> jax.Array:
    x, target = batch
    for layer in layers:
        x += jnp.tanh(x @ layer["up"]) @ layer["down"]
    return jnp.mean((x - target) ** 2)


def placements(path: Any, weight: Any) -> list[remat.Replicate | remat.Shard]:
    """Every replica has every weight, split along the hidden units."""
    return [remat.Replicate(), remat.Shard(1 if path[-1].key == "up" else 0)]


def train(loss: Callable[..., jax.Array], layers: Any, batch: Any, steps: int) -> list[float]:
    optimizer = optax.sgd(0.1, momentum=0.9)

    @jax.jit
    def step(layers: Any, state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(layers, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(layers, updates), state, value

    state, losses = optimizer.init(layers), []
    for _ in range(steps):
        layers, state, value = step(layers, state, batch)
        losses.append(float(value))
    return losses


def main(steps: int = 5) -> None:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    layers = [{"up": normal(WIDTH, HIDDEN) / 8, "down": normal(HIDDEN, WIDTH) / 32} for _ in range(LAYERS)]
    batch = normal(BATCH, WIDTH), normal(BATCH, WIDTH)

    mesh = remat.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], ["data", "model"])
    sharded = remat.shard_tensor(layers, mesh, placements), remat.shard_tensor(batch, mesh, [remat.Shard(0)])
    plan = remat.plan(loss, *sharded, budget=BUDGET)
    print(plan, end="\n\n")

    on_eight, on_one = train(plan.apply(loss), *sharded, steps), train(loss, layers, batch, steps)
    for number, (ours, reference) in enumerate(zip(on_eight, on_one, strict=True)):
        print(f"step {number}: loss {ours:.6f} on 2 x 4 devices, {reference:.6f} on one")
    np.testing.assert_allclose(on_eight, on_one, rtol=1e-5)
    print("The losses are equal.")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
