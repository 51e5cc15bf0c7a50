"""Three architectures, written plainly. `loss(wrap)` applies `wrap(i, block)` to block number `i`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

Wrap = Callable[[int, Callable[..., Any]], Callable[..., Any]]


def unwrapped(index: int, block: Callable[..., Any]) -> Callable[..., Any]:
    return block


class Weights:
    """Draws each weight from its own key, scaled by its fan-in."""

    def __init__(self) -> None:
        self._keys = (jax.random.fold_in(jax.random.key(1), number) for number in itertools.count())

    def __call__(self, *shape: int) -> jax.Array:
        values = jax.random.normal(next(self._keys), shape)
        return values / (values.size / shape[-1]) ** 0.5

    def ids(self, vocab: int, *shape: int) -> jax.Array:
        return jax.random.randint(next(self._keys), shape, 0, vocab)

    def attention(self, width: int) -> dict[str, jax.Array]:
        return {name: self(width, width) for name in "qkvo"}

    def mlp(self, width: int) -> dict[str, jax.Array]:
        return {"in": self(width, 4 * width), "out": self(4 * width, width)}


def rms_norm(x: jax.Array) -> jax.Array:
    return x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def attention(p: Any, x: jax.Array, source: jax.Array, heads: int, *, causal: bool) -> jax.Array:
    def by_head(a: jax.Array) -> jax.Array:
        return a.reshape(*a.shape[:2], heads, -1).swapaxes(1, 2)

    q, k, v = by_head(x @ p["q"]), by_head(source @ p["k"]), by_head(source @ p["v"])
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if causal:
        rows = jnp.arange(x.shape[1])
        scores = jnp.where(rows[:, None] >= rows, scores, -1e30)
    return (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ p["o"]


def mlp(p: Any, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ p["in"]) @ p["out"]


def cross_entropy(embedding: jax.Array, x: jax.Array, targets: jax.Array) -> jax.Array:
    logits = rms_norm(x) @ embedding.T
    return jnp.mean(
        jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    )


@dataclass(frozen=True)
class Gpt:
    blocks: int = 6
    width: int = 192
    heads: int = 4
    vocab: int = 512
    batch: int = 4
    tokens: int = 256

    def args(self) -> tuple[Any, Any]:
        draw = Weights()
        layers = [
            {"self": draw.attention(self.width), "mlp": draw.mlp(self.width)} for _ in range(self.blocks)
        ]
        params = {"embedding": draw(self.vocab, self.width), "layers": layers}
        return params, draw.ids(self.vocab, self.batch, self.tokens + 1)

    def block(self, p: Any, x: jax.Array) -> jax.Array:
        normed = rms_norm(x)
        x += attention(p["self"], normed, normed, self.heads, causal=True)
        return x + mlp(p["mlp"], rms_norm(x))

    def loss(self, wrap: Wrap = unwrapped) -> Callable[..., jax.Array]:
        def gpt(params: Any, ids: jax.Array) -> jax.Array:
            x = params["embedding"][ids[:, :-1]]
            for index, p in enumerate(params["layers"]):
                x = wrap(index, self.block)(p, x)
            return cross_entropy(params["embedding"], x, ids[:, 1:])

        return gpt


@dataclass(frozen=True)
class EncoderDecoder:
    """Every decoder layer reads the encoder's output."""

    layers: int = 3
    width: int = 192
    heads: int = 4
    vocab: int = 512
    batch: int = 4
    tokens: int = 192

    @property
    def blocks(self) -> int:
        return 2 * self.layers

    def args(self) -> tuple[Any, Any]:
        draw, d = Weights(), self.width
        params = {
            "embedding": draw(self.vocab, d),
            "encoder": [{"self": draw.attention(d), "mlp": draw.mlp(d)} for _ in range(self.layers)],
            "decoder": [
                {"self": draw.attention(d), "cross": draw.attention(d), "mlp": draw.mlp(d)}
                for _ in range(self.layers)
            ],
        }
        return params, tuple(
            draw.ids(self.vocab, self.batch, length) for length in (2 * self.tokens, self.tokens + 1)
        )

    def block(self, p: Any, x: jax.Array, memory: jax.Array | None = None) -> jax.Array:
        normed = rms_norm(x)
        x += attention(p["self"], normed, normed, self.heads, causal=memory is not None)
        if memory is not None:
            x += attention(p["cross"], rms_norm(x), memory, self.heads, causal=False)
        return x + mlp(p["mlp"], rms_norm(x))

    def loss(self, wrap: Wrap = unwrapped) -> Callable[..., jax.Array]:
        def encoder_decoder(params: Any, batch: Any) -> jax.Array:
            source, target = batch
            memory = params["embedding"][source]
            for index, p in enumerate(params["encoder"]):
                memory = wrap(index, self.block)(p, memory)
            memory, x = rms_norm(memory), params["embedding"][target[:, :-1]]
            for index, p in enumerate(params["decoder"], start=self.layers):
                x = wrap(index, self.block)(p, x, memory)
            return cross_entropy(params["embedding"], x, target[:, 1:])

        return encoder_decoder


@dataclass(frozen=True)
class UNet:
    """A denoiser. Each level's features skip across to the matching level on the way up."""

    levels: int = 3
    channels: int = 16
    batch: int = 4
    pixels: int = 64

    @property
    def blocks(self) -> int:
        return 2 * self.levels + 1

    def args(self) -> tuple[Any, Any]:
        draw = Weights()
        widths = [self.channels * 2**level for level in range(self.levels + 1)]
        down = list(zip([3, *widths], widths, strict=False))
        up = [(3 * width, width) for width in reversed(widths[:-1])]
        blocks = [[draw(3, 3, a, b), draw(3, 3, b, b)] for a, b in (*down, *up)]
        images = [draw(self.batch, self.pixels, self.pixels, 3) * self.pixels for _ in range(2)]
        return {"blocks": blocks, "head": draw(self.channels, 3)}, tuple(images)

    @staticmethod
    def block(kernels: Any, x: jax.Array) -> jax.Array:
        for kernel in kernels:
            x = jax.lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.silu(jax.nn.standardize(x, axis=(1, 2)))
        return x

    def loss(self, wrap: Wrap = unwrapped) -> Callable[..., jax.Array]:
        def unet(params: Any, batch: Any) -> jax.Array:
            x, clean = batch
            skips = []
            for index, kernels in enumerate(params["blocks"]):
                if index > self.levels:
                    x = jnp.concatenate([x.repeat(2, axis=1).repeat(2, axis=2), skips.pop()], axis=-1)
                x = wrap(index, self.block)(kernels, x)
                if index < self.levels:
                    skips.append(x)
                    count, side, _, width = x.shape
                    x = x.reshape(count, side // 2, 2, side // 2, 2, width).mean(axis=(2, 4))
            return jnp.mean((x @ params["head"] - clean) ** 2)

        return unet
