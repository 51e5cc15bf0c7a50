"""The fine-tuning example, on a GPT-2 of one small layer with random weights."""

import json
import math
import operator
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from remat._units import parse_size

SCRIPT = Path(__file__).parents[1] / "examples" / "finetune_gpt2.py"
EXAMPLE = runpy.run_path(str(SCRIPT))
WIDTH, VOCAB, POSITIONS = 8, 1024, 64
TEXT = "Un café au lait,\ns'il vous plaît.\n" * 8


def weights():
    """Named as on the hub, with the stored mask and the second embedding that some checkpoints have."""
    shapes = {"wte.weight": (VOCAB, WIDTH), "wpe.weight": (POSITIONS, WIDTH), "h.0.attn.bias": (1, 1, 4, 4)}
    for name, shape in {
        "h.0.ln_1": (WIDTH,),
        "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
        "h.0.attn.c_proj": (WIDTH, WIDTH),
        "h.0.ln_2": (WIDTH,),
        "h.0.mlp.c_fc": (WIDTH, 4 * WIDTH),
        "h.0.mlp.c_proj": (4 * WIDTH, WIDTH),
        "ln_f": (WIDTH,),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    arrays = {f"transformer.{name}": rng.normal(0, 0.5, shape).astype("f") for name, shape in shapes.items()}
    return arrays | {"lm_head.weight": arrays["transformer.wte.weight"].copy()}


def tokenizer():
    """GPT-2's byte-level BPE without merges, so that each token is a byte. Spelt out to suit any version."""
    hidden = [*range(33), *range(127, 161), 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    (folder / "config.json").write_text(json.dumps({"n_layer": 1, "n_head": 2, "n_positions": POSITIONS}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()))
    save_file(weights(), folder / "model.safetensors")
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    return tmp_path / "book.txt"


def arguments(text, model, *more):
    return [str(text), f"--model={model}", f"--tokens={POSITIONS}", *more]


def load(*args):
    """All that the example reads before it trains."""
    options = EXAMPLE["parse_options"](arguments(*args))
    return EXAMPLE["load_batches"](options), EXAMPLE["load_model"](options.model)


@pytest.mark.slow
def test_it_meets_the_budget_and_learns_as_the_unplanned_run_does(text, model, monkeypatch, capsys):
    # Three more processes would spend longer on their imports than all this test takes.
    monkeypatch.setitem(EXAMPLE["main"].__globals__, "in_new_process", operator.call)
    EXAMPLE["main"](arguments(text, model, "--steps=3", "--learning-rate=0.02"))
    output = capsys.readouterr().out

    plain, planned = np.array(re.findall(r"batch \d: loss ([\d.]+)", output), float).reshape(2, 4)
    np.testing.assert_allclose(planned, plain, atol=2e-4)
    assert planned[-1] < planned[0] - 0.1
    needed, given = map(parse_size, re.search(r"step needs (.+?) of (.+?) per device", output).groups())
    assert needed <= given
    assert f"float32[2,{POSITIONS},{VOCAB}] in" in output  # The logits are tiled.
    assert re.search(r"Peak RSS: [1-9]\d+ MiB under jax.jit, [1-9]\d+ MiB under remat.fit", output)


def saved(folder, arrays, **settings):
    (folder / "config.json").write_text(json.dumps({"n_layer": 2, "n_head": 2} | settings))
    save_file(arrays, folder / "model.safetensors")
    return folder


def numpy_loss(arrays, ids, activation, epsilon, head, scales):
    w = {name.removeprefix("transformer."): array.astype(float) for name, array in arrays.items()}

    def norm(name, x):
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt(x.var(-1, keepdims=True) + epsilon) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w.get("wte.weight", w[head])[ids] + w["wpe.weight"][: len(ids)]
    for h, scale in zip(("h.0", "h.1"), scales, strict=True):
        q, k, v = dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)).reshape(-1, 3, 2, 4).transpose(1, 2, 0, 3)
        scores = np.tril(np.exp(scale * q @ k.mT))
        x = x + dense(f"{h}.attn.c_proj", np.hstack(scores / scores.sum(-1, keepdims=True) @ v))
        x = x + dense(f"{h}.mlp.c_proj", activation(dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))))
    logits = (norm("ln_f", x) @ w[head].T)[:-1]
    return np.mean(np.log(np.exp(logits).sum(-1)) - logits[range(len(logits)), ids[1:]])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_the_loss_follows_the_config_whatever_the_weights_dtype(tmp_path, dtype):
    arrays = weights() | {name.replace("h.0", "h.1"): array for name, array in weights().items()}
    arrays["lm_head.weight"] = arrays["lm_head.weight"][::-1]
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    if dtype is np.float16:
        settings = {"activation_function": "relu", "layer_norm_epsilon": 0.5, "tie_word_embeddings": False}
        meaning = (lambda x: np.maximum(x, 0), 0.5, "lm_head.weight", (0.5, 0.5))
    else:  # Tied, and stored only as the head.
        del arrays["transformer.wte.weight"]
        settings = {"activation_function": "gelu", "scale_attn_weights": False}
        settings["scale_attn_by_inverse_layer_idx"] = True
        meaning = (
            lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
            1e-5,
            "lm_head.weight",
            (1, 0.5),
        )
    config, params = EXAMPLE["load_model"](saved(tmp_path, arrays, **settings))
    ids = np.arange(6) * 7
    assert {array.dtype.name for array in jax.tree.leaves(params)} == {"float32"}
    loss = jax.jit(EXAMPLE["make_loss"](config))(params, ids[None])
    assert float(loss) == pytest.approx(numpy_loss(arrays, ids, *meaning), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation_function": "mish"}, "activation_function 'mish'"),
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"tie_word_embeddings": False}, "no lm_head"),
    ],
)
def test_a_model_that_it_cannot_run_gets_a_message(tmp_path, settings, message):
    arrays = {name: array for name, array in weights().items() if "lm_head" not in name}
    with pytest.raises(SystemExit, match=message):
        EXAMPLE["load_model"](saved(tmp_path, arrays, **settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(text, model, encoding):
    text.write_text(TEXT, encoding, newline="\r\n")
    batches, _ = load(text, model)
    assert batches.shape == (2, 2, POSITIONS)
    assert bytes(batches.ravel().tolist()) == TEXT.encode()[: batches.size]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "Cannot read .*book.txt: No such file"),
        (TEXT.encode("cp1252"), "book.txt is not UTF-8"),
        (("tea " * 99).encode("utf-16-le"), "book.txt is not UTF-8"),
        (b"", "has 0 tokens, but one batch takes 128"),
        (b"tea", "has 3 tokens, but one batch takes 128"),
    ],
    ids=["missing", "cp1252", "UTF-16 without a mark", "empty", "short"],
)
def test_a_bad_text_gets_a_message(text, model, data, message):
    text.unlink() if data is None else text.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        load(text, model)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_model_file_is_named(text, model, tmp_path, name):
    partial = shutil.copytree(model, tmp_path / "partial", ignore=shutil.ignore_patterns(name))
    with pytest.raises(SystemExit, match=f"partial has no {name}"):
        load(text, partial)


def test_a_missing_model_folder_is_named(text, tmp_path):
    with pytest.raises(SystemExit, match="absent is not a folder"):
        load(text, tmp_path / "absent")  # No name on the hub looks like this, so nothing is requested.


def test_more_tokens_than_positions_get_a_message(text, model):
    options = EXAMPLE["parse_options"](arguments(text, model, "--tokens=65"))
    with pytest.raises(SystemExit, match="the model has 64 positions"):
        EXAMPLE["checkpointed_bytes"](options, EXAMPLE["load_batches"](options)[0])


def test_a_run_has_its_own_process_and_passes_its_message_on():
    assert EXAMPLE["in_new_process"](os.getpid) != os.getpid()
    with pytest.raises(SystemExit, match="the cause"):
        EXAMPLE["in_new_process"](sys.exit, "the cause")
