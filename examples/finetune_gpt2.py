"""Fine-tune distilgpt2 on a text file, with half the temporaries that per-block `jax.checkpoint` needs.

    pip install ".[finetune]"
    python examples/finetune_gpt2.py book.txt

The model is written plainly, without dropout. The run is made twice, under `jax.jit` and under `remat.fit`,
each in a process of its own so that the operating system's peak RSS shows the saving.
"""

import argparse
import codecs
import functools
import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import remat

MIB = 2**20
MODEL_FILES = "config.json", "model.safetensors", "tokenizer.json"
# What a GPT-2's config.json means by leaving a setting out.
DEFAULTS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


def layer_norm(p, x, config):
    return jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"]) * p["weight"] + p["bias"]


def linear(p, x):
    return x @ p["weight"] + p["bias"]


def block(p, x, config, layer):
    qkv = linear(p["attn"]["c_attn"], layer_norm(p["ln_1"], x, config))
    q, k, v = (part.reshape(*x.shape[:2], config["n_head"], -1) for part in jnp.split(qkv, 3, -1))
    scale = q.shape[-1] ** -0.5 if config["scale_attn_weights"] else 1.0
    scale /= layer + 1 if config["scale_attn_by_inverse_layer_idx"] else 1
    attended = jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=True)
    x += linear(p["attn"]["c_proj"], attended.reshape(x.shape))
    hidden = linear(p["mlp"]["c_fc"], layer_norm(p["ln_2"], x, config))
    return x + linear(p["mlp"]["c_proj"], ACTIVATIONS[config["activation_function"]](hidden))


def make_loss(config, wrap=lambda block: block):
    def loss(params, ids):
        x = params["wte"]["weight"][ids] + params["wpe"]["weight"][: ids.shape[1]]
        for layer in range(config["n_layer"]):
            x = wrap(functools.partial(block, config=config, layer=layer))(params["h"][str(layer)], x)
        head = params["wte" if config["tie_word_embeddings"] else "lm_head"]["weight"]
        logits = layer_norm(params["ln_f"], x, config) @ head.T
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    return loss


def model_file(model, name):
    """A file from a local folder, or else from the Hugging Face hub."""
    if Path(model).is_dir():
        if not Path(model, name).is_file():
            sys.exit(f"{model} has no {name}. The folder needs {', '.join(MODEL_FILES)}.")
        return str(Path(model, name))
    try:
        return hf_hub_download(model, name)
    except (OSError, ValueError) as error:
        sys.exit(f"{model} is not a folder, and the hub gave no {name} for it: {error}")


def load_config(model):
    config = DEFAULTS | json.loads(Path(model_file(model, "config.json")).read_bytes())
    for setting, known in (("model_type", ["gpt2"]), ("activation_function", sorted(ACTIVATIONS))):
        if config[setting] not in known:
            sys.exit(
                f"{model} has {setting} {config[setting]!r}, but this script has only {', '.join(known)}."
            )
    return config


def load_model(model):
    """The configuration, and the weights as nested dicts. They are float32, since Adam fails in float16."""
    config, params = load_config(model), {}
    for name, array in load_file(model_file(model, "model.safetensors")).items():
        *path, leaf = name.removeprefix("transformer.").split(".")
        if path[-1] != "attn":  # A stored causal mask.
            parent = functools.reduce(lambda node, key: node.setdefault(key, {}), path, params)
            parent[leaf] = array.astype(np.float32, copy=False)
    if config["tie_word_embeddings"]:  # The file may hold that matrix under either name, or under both.
        params.setdefault("wte", params.pop("lm_head", None))
    elif "lm_head" not in params:
        sys.exit(f"{model} has tie_word_embeddings false, but its weights have no lm_head.")
    return config, params


def read_text(path):
    """The text with plain line ends. Windows may save it as UTF-16, which then starts with a mark."""
    try:
        is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = path.read_text("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.")
    if "\0" in text:  # UTF-16 without its mark would pass for UTF-8.
        sys.exit(f"{path} is not UTF-8 text (it has NUL bytes). Save it as UTF-8.")
    return text


def load_batches(options):
    """The text as an array of batches."""
    text = read_text(options.text)
    tokenizer = Tokenizer.from_file(model_file(options.model, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0, only a compiled tokenizer encodes.
        tokenizer = tokenizer.compile()
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    size = options.batch * options.tokens
    if len(ids) < size:
        sys.exit(f"{options.text} has {len(ids)} tokens, but one batch takes {size}. Lower --tokens.")
    return ids[: len(ids) // size * size].reshape(-1, options.batch, options.tokens)


def training(loss, optimizer):
    def step(params, state, ids):
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def checkpointed_bytes(options, ids):
    """The step's arguments and its temporaries, with a `jax.checkpoint` round each block."""
    config, params = load_model(options.model)
    if options.tokens > config["n_positions"]:
        sys.exit(f"--tokens is {options.tokens}, but the model has {config['n_positions']} positions.")
    optimizer = optax.adamw(options.learning_rate)
    step = jax.jit(training(make_loss(config, jax.checkpoint), optimizer), donate_argnums=(0, 1))
    found = step.lower(params, jax.eval_shape(optimizer.init, params), ids).compile().memory_analysis()
    return found.argument_size_in_bytes, found.temp_size_in_bytes


def train(options, batches, memory):
    """The loss at each step, then on the first batch again; and this process's peak RSS."""
    config, params = load_model(options.model)
    params, loss, optimizer = jax.device_put(params), make_loss(config), optax.adamw(options.learning_rate)
    if memory:
        step = remat.fit(training(remat.auto(loss), optimizer), memory=memory, donate_argnums=(0, 1))
        print(step.plan_for(params, jax.eval_shape(optimizer.init, params), batches[0]))
    else:
        step = jax.jit(training(loss, optimizer), donate_argnums=(0, 1))

    state, losses = optimizer.init(params), []
    for number in (*range(options.steps), 0):
        start = time.perf_counter()
        params, state, value = step(params, state, batches[number % len(batches)])
        losses.append(float(value))
        print(f"  batch {number}: loss {losses[-1]:.4f}, {time.perf_counter() - start:.1f} s", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return losses, peak * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def parse_options(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or a folder")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args(argv)
    if min(options.batch, options.steps) < 1 or options.tokens < 2:
        parser.error("--batch and --steps must be at least 1, and --tokens at least 2")
    return options


def main(argv=None):
    options = parse_options(argv)
    batches = load_batches(options)
    arguments, temporaries = in_new_process(checkpointed_bytes, options, batches[0])
    memory = arguments + temporaries // 2
    print(f"Per-block jax.checkpoint needs {(arguments + temporaries) / MIB:.0f} MiB in all.")

    print("Under jax.jit:", flush=True)
    plain, plain_rss = in_new_process(train, options, batches, None)
    print(f"Under remat.fit, in {memory / MIB:.0f} MiB:", flush=True)
    try:
        planned, planned_rss = in_new_process(train, options, batches, memory)
    except remat.BudgetError as error:
        sys.exit(f"{error}\nHere the memory grows with --tokens and --batch, so raise those.")

    print(f"The two runs' losses differ by at most {np.abs(np.subtract(planned, plain)).max():.1e}.")
    print(f"The loss on the first batch went from {planned[0]:.4f} to {planned[-1]:.4f}.")
    print(f"Peak RSS: {plain_rss / MIB:.0f} MiB under jax.jit, {planned_rss / MIB:.0f} MiB under remat.fit.")
    np.testing.assert_allclose(planned, plain, rtol=1e-3)


if __name__ == "__main__":
    main()
