"""Train a byte-level GPT on English, in less memory than `jax.jit` needs for its step.

First it measures what each way of saving memory costs. Run it with `make demo`.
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


# The model and its training step, with no mention of remat.


def initial_params(layers, width, context):
    rng = np.random.default_rng(0)

    def weights(*shape, scale=0.02):
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    def block_params():
        shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return {name: weights(rows * width, columns * width) for name, (rows, columns) in shapes.items()}

    blocks = [block_params() for _ in range(layers)]
    embeddings = {"tokens": weights(VOCABULARY, width), "positions": weights(context, width)}
    return {**embeddings, "blocks": blocks, "head": weights(width, VOCABULARY)}


def normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def block(params, x):
    heads = (normalised(x) @ params["qkv"]).reshape(*x.shape[:2], -1, 3 * HEAD_SIZE)
    attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=-1), is_causal=True)
    x = x + attended.reshape(x.shape) @ params["out"]
    return x + jax.nn.gelu(normalised(x) @ params["up"]) @ params["down"]


def loss(params, tokens, targets, block=block):
    x = params["tokens"][tokens] + params["positions"]
    for own in params["blocks"]:
        x = block(own, x)
    logits = normalised(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def training(loss, tx):
    def step(params, state, tokens, targets):
        value, gradients = jax.value_and_grad(loss)(params, tokens, targets)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


# What each way of saving memory costs.


def compared(tx, params, batch, memory):
    """The step under `remat.fit`, after a table of it and the others."""
    args = params, tx.init(params), *batch

    def jitted(block):
        return jax.jit(training(functools.partial(loss, block=block), tx), donate_argnums=(0, 1))

    blocks = {"jax.jit": block, "jax.checkpoint": jax.checkpoint(block)}
    steps = {name: jitted(each).lower(*args).compile() for name, each in blocks.items()}
    if isinstance(memory, float) and 0 < memory <= 1:
        memory = int(memory * total_bytes(steps["jax.jit"]))
    # The two changes: mark the loss, and use fit for jit.
    fitted = remat.fit(training(remat.auto(loss), tx), memory=memory, donate_argnums=(0, 1))
    steps["remat.fit"] = fitted.lower(*args).compile()

    # After one step, Adam's first moment is a tenth of the gradient.
    gradients = {name: optax.tree.get(step(*remat.clone(args))[1], "mu") for name, step in steps.items()}
    rounds = [{name: seconds(step, *remat.clone(args)) for name, step in steps.items()} for _ in range(5)]
    headings = ("Memory", "Step time", "Gradient difference")
    table = Table("Step", *(Column(heading, justify="right") for heading in headings))
    for name, step in steps.items():
        table.add_row(
            name,
            f"{total_bytes(step) / 2**20:.2f} MiB",
            f"{1000 * statistics.median(times[name] for times in rounds):.1f} ms",
            f"{largest_difference(gradients[name], gradients['jax.jit']):.1e}",
        )
    console.print(table)
    console.print("Memory is all that the compiled step holds: arguments, results and temporaries.\n")
    spent = fitted.plan_for(*args).bytes_by_purpose
    console.print(
        "Under remat.fit:", ", ".join(f"{what} {size / 2**20:.2f} MiB" for what, size in spent.items())
    )
    return fitted


def total_bytes(step):
    found = step.memory_analysis()
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + results + found.temp_size_in_bytes


def seconds(step, *args):
    jax.block_until_ready(args)
    start = time.perf_counter()
    jax.block_until_ready(step(*args))
    return time.perf_counter() - start


def largest_difference(tree, reference):
    """Relative to the largest entry of each leaf."""
    pairs = zip(*(jax.tree.leaves(jax.device_get(each)) for each in (tree, reference)), strict=True)
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)


# Training.


def train(step, params, state, batches, steps):
    losses = []
    with progress.Progress(*progress.Progress.get_default_columns(), console=console) as bar:
        task = bar.add_task("training", total=steps)
        for _ in range(steps):
            params, state, value = step(params, state, *next(batches))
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
        "--memory",
        type=size_or_share,
        default=0.3,
        help="for remat.fit: a size such as 40MiB, or a share of what jax.jit needs (default: 0.3)",
    )
    sizes = {"steps": 100, "layers": 4, "width": 128, "context": 128, "batch": 16}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    text = "".join(topics.values()).encode() if options.text is None else options.text
    if len(text) <= options.context:
        parser.error(f"the text has {len(text)} bytes, but one example needs {options.context + 1}")
    if options.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}")
    try:
        if not (isinstance(options.memory, float) and 0 < options.memory <= 1):
            remat.fit(loss, memory=options.memory)
    except ValueError as error:
        parser.error(str(error))

    params = initial_params(options.layers, options.width, options.context)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    console.print(f"{count:,} parameters, {len(text):,} bytes of text, on {jax.devices()[0].device_kind}.")
    batches = random_batches(text, options.batch, options.context)
    rate = optax.warmup_cosine_decay_schedule(0, 4e-3, options.steps // 10, decay_steps=options.steps)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    try:
        step = compared(tx, params, next(batches), options.memory)
    except remat.BudgetError as error:
        parser.exit(1, f"{error}\nTry --memory {error.minimum_bytes}\n")
    train(step, params, tx.init(params), batches, options.steps)


if __name__ == "__main__":
    main()
