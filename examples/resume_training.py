"""Trains a small Flax model on a pipeline, saving as it goes, and carries on from its latest checkpoint.

    python examples/resume_training.py runs/first --stages 2     # kill it at any time
    python examples/resume_training.py runs/first --stages 3     # it gives the losses of an unbroken run

A checkpoint holds the weights, the dropout streams, Adam's moments, the key that draws the data, and the
step. It needs flax, optax and orbax-checkpoint.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import remat

WIDTH, ROWS = 32, 64


def network(layers: int) -> nnx.Sequential:
    rngs = nnx.Rngs(0)
    blocks = (
        (nnx.Linear(WIDTH, WIDTH, rngs=rngs), jnp.tanh, nnx.Dropout(0.1, rngs=rngs)) for _ in range(layers)
    )
    return nnx.Sequential(*(part for block in blocks for part in block))


def loss(model: nnx.Sequential, x: jax.Array) -> jax.Array:
    return optax.l2_loss(model(x), jnp.sin(x)).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the checkpoints are kept")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    options = parser.parse_args(argv)

    pipe = remat.auto_pipeline(loss, devices=jax.devices()[: options.stages], microbatches=4)
    params = pipe.place(network(options.layers), jnp.zeros((ROWS, WIDTH)))
    tx = pipe.optimizer(optax.adamw(3e-3))
    state, key, step = tx.init(params), jax.random.key(0), 0
    # A checkpoint gets its name only once it is complete.
    if latest := max(options.folder.glob("step-*"), default=None):
        params, state, key, step = pipe.restore(latest, (params, state, key, step))
        print(f"Resumed from {latest}.")

    while step < options.steps:
        key, data_key = jax.random.split(key)
        value, gradients = pipe.value_and_grad(params, jax.random.normal(data_key, (ROWS, WIDTH)))
        updates, state = tx.update(gradients, state, params)
        params, step = optax.apply_updates(params, updates), step + 1
        print(f"step {step}: loss {value:.6f}", flush=True)
        if step % options.save_every == 0:
            pipe.save(options.folder / f"step-{step:08}", (params, state, key, step))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
