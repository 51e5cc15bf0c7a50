"""Train a byte-level GPT on English, checkpointed and on a two-stage pipeline.

First it measures what each way of checkpointing costs and saves. Run it with `make demo`.
"""

import argparse
import codecs
import functools
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich import progress
from rich.console import Console
from rich.table import Column, Table

import remat

VOCABULARY = 256
HEAD_SIZE = 32
MOST_TEXT_BYTES = 2**26

console = Console(highlight=False, markup=False)


# The model: a list of two stages' parameters, and a function for each stage.


def initial_params(layers, width, context):
    rng = np.random.default_rng(0)

    def weights(*shape, scale=0.02):
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    def block_params():
        shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return {name: weights(rows * width, columns * width) for name, (rows, columns) in shapes.items()}

    blocks = [block_params() for _ in range(layers)]
    embeddings = {"tokens": weights(VOCABULARY, width), "positions": weights(context, width)}
    return [
        {**embeddings, "blocks": blocks[: layers // 2]},
        {"blocks": blocks[layers // 2 :], "head": weights(width, VOCABULARY)},
    ]


def normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def block(params, x):
    heads = (normalised(x) @ params["qkv"]).reshape(*x.shape[:2], -1, 3 * HEAD_SIZE)
    attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=-1), is_causal=True)
    x = x + attended.reshape(x.shape) @ params["out"]
    return x + jax.nn.gelu(normalised(x) @ params["up"]) @ params["down"]


def first_stage(params, tokens, block):
    x = params["tokens"][tokens] + params["positions"]
    for own in params["blocks"]:
        x = block(own, x)
    return x


def second_stage(params, x, block):
    for own in params["blocks"]:
        x = block(own, x)
    return normalised(x) @ params["head"]


def cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def loss(params, tokens, targets, block=block):
    return cross_entropy(second_stage(params[1], first_stage(params[0], tokens, block), block), targets)


# What each way of checkpointing costs and saves.


def compare(params, batch, budget):
    losses = {
        "unannotated": loss,
        "jax.checkpoint": functools.partial(loss, block=jax.checkpoint(block)),
        "remat.checkpoint": functools.partial(loss, block=remat.checkpoint(block)),
        "remat.auto": remat.auto(loss, budget=budget),
    }
    steps = {
        name: jax.jit(jax.value_and_grad(f)).lower(params, *batch).compile() for name, f in losses.items()
    }
    gradients = {name: step(params, *batch)[1] for name, step in steps.items()}
    jax.block_until_ready(gradients)
    rounds = [{name: seconds(step, params, *batch) for name, step in steps.items()} for _ in range(5)]

    headings = ("Memory", "Step time", "Gradient difference")
    table = Table("Loss", *(Column(heading, justify="right") for heading in headings))
    for name, step in steps.items():
        table.add_row(
            name,
            f"{step.memory_analysis().temp_size_in_bytes / 2**20:.2f} MiB",
            f"{1000 * statistics.median(times[name] for times in rounds):.1f} ms",
            f"{largest_difference(gradients[name], gradients['unannotated']):.1e}",
        )
    console.print(table)
    console.print(f"Memory is the compiled step's temporaries. remat.auto had budget={budget!r}.\n")


def seconds(step, *args):
    start = time.perf_counter()
    jax.block_until_ready(step(*args))
    return time.perf_counter() - start


def largest_difference(tree, reference):
    """Relative to the largest entry of each leaf."""
    pairs = zip(*(jax.tree.leaves(jax.device_get(each)) for each in (tree, reference)), strict=True)
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)


# Training.


def train(params, batches, steps, microbatches):
    stages = [
        functools.partial(stage, block=remat.checkpoint(block)) for stage in (first_stage, second_stage)
    ]
    pipe = remat.Pipeline(stages, cross_entropy, microbatches=microbatches, schedule="1f1b")
    rate = optax.warmup_cosine_decay_schedule(0, 4e-3, warmup_steps=steps // 10, decay_steps=steps)
    tx = pipe.optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)))
    params = pipe.place(params)
    state = tx.init(params)
    console.print(f"Training on a 2-stage 1F1B pipeline:\n{pipe.schedule}\n")

    losses = []
    with progress.Progress(*progress.Progress.get_default_columns(), console=console) as bar:
        task = bar.add_task("compiling", total=steps)
        for _ in range(steps):
            value, gradients = pipe.value_and_grad(params, *next(batches))
            updates, state = tx.update(gradients, state, params)
            params = optax.apply_updates(params, updates)
            losses.append(float(value))
            bar.update(task, advance=1, description=f"loss {losses[-1]:.3f}")
    console.print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps.")


def random_batches(text, rows, context):
    rng, data = np.random.default_rng(0), np.frombuffer(text, np.uint8)
    while True:
        windows = data[rng.integers(len(data) - context, size=(rows, 1)) + np.arange(context + 1)]
        yield windows[:, :-1].astype(np.int32), windows[:, 1:].astype(np.int32)


# The command line.


def text_file(path):
    """The start of the file as UTF-8 with plain line ends, however it was saved."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_TEXT_BYTES)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def size_or_share(text):
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=text_file, metavar="FILE", help="default: Python's own manual")
    parser.add_argument(
        "--budget",
        type=size_or_share,
        default=0.5,
        help="for remat.auto: a size such as 40MiB, or a share of the unannotated step (default: 0.5)",
    )
    sizes = {"steps": 100, "layers": 4, "width": 128, "context": 128, "batch": 16, "microbatches": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    text = "".join(topics.values()).encode() if options.text is None else options.text
    if len(text) <= options.context:
        parser.error(f"the text has {len(text)} bytes, but one example needs {options.context + 1}")
    if options.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}")
    try:
        remat.auto(loss, budget=options.budget)
    except ValueError as error:
        parser.error(str(error))

    params = initial_params(options.layers, options.width, options.context)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    console.print(f"{count:,} parameters, {len(text):,} bytes of text, on {jax.devices()[0].device_kind}.")
    batches = random_batches(text, options.batch, options.context)
    try:
        compare(params, next(batches), options.budget)
    except remat.BudgetError as error:
        parser.exit(1, f"{error}\nTry --budget {error.minimum_bytes}\n")
    train(params, batches, options.steps, options.microbatches)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    main()
