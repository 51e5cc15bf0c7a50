"""Plans a LoRA step of Llama-3-8B for a GPU or TPU that need not be there.

    python examples/plan_llama.py --device h100 --tokens 8192 --budget 8GiB
    python examples/plan_llama.py --small

The first needs the device's compiler (`jax[cuda13]` or `jax[tpu]`), and no weights: it compiles and runs
nothing. The second runs the same code on a small model on the CPU, and checks the gradients.

The model has no annotation of any kind. On the real device, the saved plan is used like this:

    step = jax.jit(jax.value_and_grad(remat.Plan.load("llama-plan.json").apply(model.loss)))
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import remat

Weights = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Llama:
    """The sizes are those of Llama-3-8B. `wrap` goes round each layer, to compare with `jax.checkpoint`."""

    layers: int = 32
    width: int = 4096
    mlp_width: int = 14336
    query_heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    lora_rank: int = 16
    dtype: str = "bfloat16"
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda layer: layer

    def init(self, key: jax.Array) -> tuple[Weights, Weights]:
        """Random adapters and frozen weights. Each layer's arrays are stacked along a first axis."""
        width, kv_width = self.width, self.width // self.query_heads * self.key_heads
        projections = {
            "q_proj": (width, width),
            "k_proj": (width, kv_width),
            "v_proj": (width, kv_width),
            "o_proj": (width, width),
            "gate_proj": (width, self.mlp_width),
            "up_proj": (width, self.mlp_width),
            "down_proj": (self.mlp_width, width),
        }
        keys = iter(jax.random.split(key, 3 * len(projections) + 2))

        def matrix(*shape: int) -> jax.Array:
            return jax.random.normal(next(keys), shape, self.dtype) * shape[-2] ** -0.5

        adapters = {
            name: {
                "down": matrix(self.layers, rows, self.lora_rank),
                "up": 0.1 * matrix(self.layers, self.lora_rank, columns),
            }
            for name, (rows, columns) in projections.items()
        }
        layers = {name: matrix(self.layers, *shape) for name, shape in projections.items()}
        layers |= {
            name: jnp.ones((self.layers, width), self.dtype) for name in ("attention_norm", "mlp_norm")
        }
        return adapters, {
            "embedding": matrix(self.vocabulary, width),
            "layers": layers,
            "final_norm": jnp.ones(width, self.dtype),
            "lm_head": matrix(width, self.vocabulary),
        }

    def loss(self, adapters: Weights, weights: Weights, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy of each next token. `tokens` has one more column than the context."""
        x = weights["embedding"][tokens[:, :-1]]
        x, _ = jax.lax.scan(self.wrap(self.layer), x, (adapters, weights["layers"]))
        logits = (rms_norm(x, weights["final_norm"]) @ weights["lm_head"]).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()

    def layer(self, x: jax.Array, parameters: tuple[Weights, Weights]) -> tuple[jax.Array, None]:
        adapters, weights = parameters

        def project(name: str, x: jax.Array) -> jax.Array:
            y = x @ weights[name]
            return y + (x @ adapters[name]["down"]) @ adapters[name]["up"] if adapters else y

        def heads(name: str, x: jax.Array) -> jax.Array:
            return project(name, x).reshape(*x.shape[:2], -1, self.width // self.query_heads)

        normed = rms_norm(x, weights["attention_norm"])
        queries, keys = rotated(heads("q_proj", normed)), rotated(heads("k_proj", normed))
        attended = jax.nn.dot_product_attention(queries, keys, heads("v_proj", normed), is_causal=True)
        x += project("o_proj", attended.reshape(x.shape))
        normed = rms_norm(x, weights["mlp_norm"])
        gated = jax.nn.silu(project("gate_proj", normed)) * project("up_proj", normed)
        return x + project("down_proj", gated), None


SMALL = Llama(layers=4, width=64, mlp_width=224, query_heads=4, key_heads=2, vocabulary=2048, dtype="float32")


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return scale * (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype)


def rotated(x: jax.Array) -> jax.Array:
    """Rotary position embedding, for `[batch, tokens, heads, head size]`."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 500_000.0 ** (-jnp.arange(half) / half))[:, None]
    first, second = x[..., :half], x[..., half:]
    turned = (
        first * jnp.cos(angles) - second * jnp.sin(angles),
        first * jnp.sin(angles) + second * jnp.cos(angles),
    )
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def arguments(model: Llama, tokens: int) -> tuple[Weights, Weights, jax.Array]:
    weights_key, text_key = jax.random.split(jax.random.key(0))
    return *model.init(weights_key), jax.random.randint(text_key, (1, tokens + 1), 0, model.vocabulary)


def shown(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"


def compare(
    model: Llama, shapes: tuple[Any, ...], budget: str, device: jax.Device | None, offload: bool
) -> remat.Plan:
    plan = remat.plan(model.loss, *shapes, budget=budget, device=device, offload=offload)
    checkpointed = remat.report(dataclasses.replace(model, wrap=jax.checkpoint).loss, *shapes, device=device)
    rows = {
        "unplanned": (plan.unplanned_bytes, plan.unplanned_is_estimate, 0),
        "jax.checkpoint": (
            checkpointed.peak_bytes,
            checkpointed.peak_is_estimate,
            checkpointed.flops / plan.unplanned_flops - 1,
        ),
        "remat": (plan.peak_bytes, False, plan.extra_share),
    }
    print(plan, end="\n\n")
    print(f"{'':16}{'Temp memory':>14}{'Extra FLOPs':>14}")
    for name, (size_bytes, is_estimate, extra) in rows.items():
        how = "estimated: it does not fit the device" if is_estimate else "compiled"
        print(f"{name:16}{shown(size_bytes):>14}{extra:>+14.1%}   {how}")
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    print(f"The weights take {shown(held)} more. FLOPs are counted from the trace.")
    return plan


def gradient_error(planned: Callable[..., Any], plain: Callable[..., Any], args: tuple[Any, ...]) -> float:
    """The largest difference in the loss or any gradient, as a share of that array's largest entry."""
    ours, theirs = (jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(*args)) for loss in (planned, plain))
    errors = [abs(a - b).max() / abs(b).max() for a, b in zip(ours, theirs, strict=True)]
    return float(jnp.max(jnp.array(errors, jnp.float32)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="a name that remat.devices knows (default: h100)")
    parser.add_argument("--tokens", type=int, help="the length of the context (default: 8192)")
    parser.add_argument("--budget", help="the gradient's temporary memory (default: 8GiB)")
    parser.add_argument("--offload", action="store_true", help="let values wait in the host's memory")
    parser.add_argument("--output", default="llama-plan.json", help="where to save the plan")
    parser.add_argument("--small", action="store_true", help="run a small model on the CPU, and check it")
    options = parser.parse_args(argv)
    if options.small and options.device:
        parser.error("--small runs on the CPU, so it takes no --device")
    if options.tokens is not None and options.tokens < 1:
        parser.error("--tokens must be at least 1")
    model, tokens, budget = (SMALL, 512, "6MiB") if options.small else (Llama(), 8192, "8GiB")
    tokens, budget = options.tokens or tokens, options.budget or budget

    try:
        if options.small:
            jax.config.update("jax_platforms", "cpu")
        device = None if options.small else remat.devices(options.device or "h100")[0]
        shapes = jax.eval_shape(lambda: arguments(model, tokens))
        plan = compare(model, shapes, budget, device, options.offload)
        plan.save(options.output)
    except (ImportError, OSError, ValueError) as error:  # a BudgetError is a ValueError
        sys.exit(str(error))
    print(f"Saved the plan as {options.output}.")

    if options.small:
        planned = remat.Plan.load(options.output).apply(model.loss)
        error = gradient_error(planned, model.loss, jax.jit(lambda: arguments(model, tokens))())
        print(f"Ran both steps: the loss and the gradients differ by {error:.0e} of their size.")
        if not error < 1e-4:
            sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
