"""From a seed to a program: Python source, its arguments, and a way to run it through remat.

A program is a small model in two stages. The second, and sometimes the first, widens its input to a value
that is large enough to tile, and takes that through random steps. Programs are short, since each costs some
compilations. The source that a failure prints is the source that ran.
"""

import linecache
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import remat
from tests.fuzz import functions
from tests.fuzz.lines import LOSSES, METRICS, SCORES, STEPS, SUMMED_METRICS, SUMS, Lines

# Seeds take turns, so that any run of them has each way in about its share.
WAYS = (
    *("plan", "auto_pipeline", "plan", "Pipeline", "plan", "chunked"),
    *("plan", "auto_pipeline", "plan", "Pipeline", "plan", "chunked sum"),
)
# Examples, tokens and features.
SHAPES = (
    *[(13, 13, 13)] * 3,  # A confused axis gives wrong numbers here, and no error.
    *[(1, 127, 17), (2, 61, 19), (5, 31, 17), (7, 19, 23), (8, 16, 16), (12, 17, 11)],
    *[(1, 523, 7), (2, 263, 7), (263, 5, 7)],  # Longer than the longest loop, so the floor has a short tile.
)
NARROW = 3

SOURCE = """\
def first(p, batch):
    x = batch["x"].astype(dtype) @ p["in"].astype(dtype)
{first}    return x, batch

def second(p, carried):
    x, batch = carried
{second}    return h

def finish(h, batch):
    labels, mask, seeds, h = batch["labels"], batch["mask"], batch["seeds"], h.astype("float32")
    s = {score}
    loss = {loss}
    return loss{shrink}, {metric}

def model(params, batch):
    return second(params[1]{tie}, first(params[0], batch))

def loss(params, batch):
    return finish(model(params, batch), batch)
"""


@dataclass(frozen=True)
class Program:
    """One case. `way` names the entry point that runs it.

    Attributes:
        apart: Whether it keeps its examples apart, so that no pipeline or `chunked` may refuse it.
        dtype: What it computes in. Its parameters are stored in `stored`.
        scale: The cotangent of the loss.
        parts: The number of microbatches or slices.
        at_floor: Whether a pipeline gets the least budget that it accepts.
    """

    seed: int
    way: str
    source: str
    apart: bool
    shape: tuple[int, int, int]
    dtype: str
    stored: str
    scale: float
    parts: int
    schedule: str
    at_floor: bool

    def __str__(self):
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name != "source")
        return f"# {settings}\n{self.source}"

    def functions(self, dtype=None):
        """The functions of the source by name, computing in `dtype` if it is given."""
        file = f"program_{self.seed}.py"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        names = vars(functions) | {"__name__": "program", "remat": remat, "dtype": dtype or self.dtype}
        exec(compile(self.source, file, "exec"), names)
        return names

    def arguments(self):
        """`(params, batch)`, as NumPy arrays."""
        rng, (examples, tokens, features) = np.random.default_rng(self.seed), self.shape

        def weights(rows, columns):
            return rng.normal(0, 0.8 * rows**-0.5, (rows, columns)).astype(jnp.dtype(self.stored))

        params = [{"up": weights(NARROW, features), "w": weights(features, features)} for _ in range(2)]
        params[0] |= {"in": weights(NARROW, NARROW), "down": weights(features, NARROW)}
        # Some examples are wholly masked, so that a microbatch can have no weight.
        mask = rng.random((examples, tokens)) < rng.choice([0, 0.3, 0.9], (examples, 1))
        mask[-1, :2] = True
        return params, {
            "x": rng.normal(size=(examples, tokens, NARROW)).astype("float32"),
            "labels": rng.integers(features, size=(examples, tokens), dtype="int32"),
            "mask": mask,
            "seeds": rng.integers(1000, size=examples, dtype="int32"),
        }


class _Writer:
    """Draws lines, and notes whether they all keep the examples apart."""

    def __init__(self, draw: random.Random, may_mix: bool):
        self.draw, self.may_mix, self.apart = draw, may_mix, True

    def line(self, lines: Lines) -> str:
        line = self.draw.choice(lines.apart + lines.along + lines.mixing * self.may_mix)
        axis = self.draw.choice((0, 0, 1, 2) if self.may_mix else (1, 2))
        self.apart &= line in lines.apart or (line in lines.along and axis != 0)
        return line.format(a=axis)

    def block(self, steps: int, *after: str) -> str:
        lines = [
            'labels, mask, seeds, w = batch["labels"], batch["mask"], batch["seeds"], p["w"].astype(dtype)',
            'h = g = x @ p["up"].astype(dtype)',
        ]
        for _ in range(steps):
            step = self.line(STEPS)
            lines.append(f"h, g = {step}, h" if self.draw.random() < 0.3 else f"h = {step}")
        return "".join(f"    {line}\n" for line in (*lines, *after))


def generate(seed: int, *, dtype: str | None = None, steps: int | None = None) -> Program:
    """The program of a seed. A test may fix its `dtype`, and the number of `steps` in its second stage."""
    draw, way = random.Random(seed), WAYS[seed % len(WAYS)]
    writer = _Writer(draw, may_mix=draw.random() < 0.5)
    dtype = dtype or draw.choices(["float32", "bfloat16", "float16"], [6, 1, 1])[0]
    # In float16 the loss is so small that its gradient survives only if it is scaled first.
    scale = 2.0**14 if dtype == "float16" else draw.choices([1.0, 4.0], [5, 1])[0]
    losses, metrics = (SUMS, SUMMED_METRICS) if way == "chunked sum" else (LOSSES, METRICS)
    first = writer.block(1, 'x = x + h @ p["down"].astype(dtype)') if draw.random() < 0.25 else ""
    second = writer.block(steps or (1 if first else draw.choice([1, 2, 2, 3])))
    # The loss is outside a `chunked` that joins its results, so there it may do anything.
    ending = _Writer(draw, writer.may_mix) if way == "chunked" else writer
    source = SOURCE.format(
        first=first,
        second=second,
        score=ending.line(SCORES),
        loss=ending.line(losses),
        shrink=" / 2**14" * (dtype == "float16"),
        metric=ending.line(metrics),
        tie=' | {"up": params[0]["up"]}' * (way != "Pipeline" and draw.random() < 0.25),
    )
    return Program(
        seed,
        way,
        source,
        writer.apart,
        shape=draw.choice([shape for shape in SHAPES if way == "plan" or shape[0] > 1]),
        dtype=dtype,
        stored=draw.choice(["float32", dtype]),
        scale=scale,
        parts=draw.choice([2, 2, 3, 4]),
        schedule=draw.choice(["1f1b", "1f1b", "gpipe", "zb-h1"]),
        at_floor=draw.random() < 0.1,
    )


def scaled_gradient(loss, scale):
    """`((value, aux), gradients)`, with the backward pass run at `scale` times its size."""

    def step(params, batch):
        value, pullback, aux = jax.vjp(lambda params: loss(params, batch), params, has_aux=True)
        return (value, aux), pullback(jnp.float32(scale))[0]

    return jax.value_and_grad(loss, has_aux=True) if scale == 1 else step
