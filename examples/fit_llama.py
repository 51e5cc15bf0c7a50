"""Fits a whole AdamW step of Llama-3-8B, with every weight trained, on one GPU that need not be there.

    python examples/fit_llama.py --tokens 786432 --memory 75GiB

It needs `jax[cuda13]` and optax, and no weights: it compiles and runs nothing. The weights are bfloat16. The
moments are float32 and take 60 GiB, so they live on the host.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import optax
from plan_llama import Llama, arguments

import remat


def fitted(model, tokens, **options):
    """The step under `remat.fit`, and the types of its arguments."""
    tx = optax.adamw(1e-5)
    loss = remat.auto(lambda weights, text: model.loss({}, weights, text))

    def step(weights, state, text):
        value, gradients = jax.value_and_grad(loss)(weights, text)
        updates, state = tx.update(optax.tree.cast(gradients, jnp.float32), state, weights)
        return optax.apply_updates(weights, updates), state, value

    _, weights, text = jax.eval_shape(lambda: arguments(model, tokens))
    state = jax.eval_shape(lambda weights: tx.init(optax.tree.cast(weights, jnp.float32)), weights)
    return remat.fit(step, offload=True, donate_argnums=(0, 1), **options), (weights, state, text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="h100", help="a name that remat.devices knows")
    parser.add_argument("--tokens", type=int, default=786432, help="the length of the context")
    parser.add_argument("--memory", default="75GiB", help="all that the step may hold on the device")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        device = remat.devices(options.device)[0]
        step, shapes = fitted(Llama(), options.tokens, memory=options.memory, device=device)
        print(step.plan_for(*shapes))
    except (ImportError, ValueError) as error:  # a BudgetError is a ValueError
        sys.exit(str(error))


if __name__ == "__main__":
    main()
