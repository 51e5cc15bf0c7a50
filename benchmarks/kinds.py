"""Thirteen kinds of loss besides transformers: `remat.auto` against a rewrite by hand, in twice its memory.

python benchmarks/kinds.py [kind ...]

Each kind returns `(loss, by_hand, args)`, and `auto` is given the first of those unchanged.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from meters import MIB, compiled_step, temp_bytes, time_ratios

import remat

KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


def gaussian(*shape, scale=1.0):
    return jnp.asarray(np.random.default_rng(shape).normal(0, scale, shape), jnp.float32)


def dense(*widths):
    pairs = enumerate(itertools.pairwise(widths))
    return [gaussian(n + 1, a, b, scale=a**-0.5)[n] for n, (a, b) in pairs]


def mlp(weights, x, activation=jax.nn.silu):
    for weight in weights[:-1]:
        x = activation(x @ weight)
    return x @ weights[-1]


def in_blocks(function, size, *arrays):
    """`function` of each block of rows, stacked. The backward pass recomputes one block at a time."""
    blocks = [x.reshape(len(x) // size, size, *x.shape[1:]) for x in arrays]
    return lax.map(lambda block: jax.checkpoint(function)(*block), blocks)


def over_blocks(function, size, start, *arrays):
    """`start = function(start, *block)`, for each block of rows."""
    blocks = [x.reshape(len(x) // size, size, *x.shape[1:]) for x in arrays]
    return lax.scan(jax.checkpoint(lambda total, block: (function(total, *block), None)), start, blocks)[0]


def accumulated(loss, size):
    """Gradient accumulation, for a loss that is a mean over the rows of its data."""
    return lambda params, *data: in_blocks(functools.partial(loss, params), size, *data).mean()


@kind
def rows():
    """A classifier with layer norms."""

    def loss(weights, x, labels):
        logits = mlp(weights, x, lambda h: jax.nn.gelu(jax.nn.standardize(h)))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    args = dense(32, 256, 256, 256, 10), gaussian(32768, 32), jnp.arange(32768) % 10
    return loss, accumulated(loss, 512), args


@kind
def rendering():
    """A radiance field, composited along each ray. The loss compares neighbouring pixels too."""
    depths = np.linspace(0.5, 2, 64, dtype=np.float32)

    def shade(weights, rays):
        points = jnp.einsum("rd,s,df->rsf", rays, depths, weights[0])
        field = mlp(weights[1:], jnp.sin(points))
        opacity = jax.nn.sigmoid(field[..., 0] - 3)
        seen = jnp.cumprod(jnp.pad(1 - opacity[:, :-1], ((0, 0), (1, 0)), constant_values=1), 1)
        return jnp.einsum("rs,rs,rsc->rc", opacity, seen, field[..., 1:])

    def score(pixels, target):
        image = pixels.reshape(target.shape)
        return ((image - target) ** 2).mean() + abs(image[1:] - image[:-1]).mean()

    def by_hand(weights, rays, target):
        return score(in_blocks(functools.partial(shade, weights), 32, rays), target)

    args = dense(3, 32, 64, 4), gaussian(64 * 64, 3), gaussian(64, 64, 3)
    return lambda weights, rays, target: score(shade(weights, rays), target), by_hand, args


def graph(nodes, count):
    return jnp.asarray(np.random.default_rng(0).integers(nodes, size=(2, count)), jnp.int32)


@kind
def edges():
    """A residual message-passing layer."""

    def send(weights, nodes, total, senders, receivers):
        pairs = jnp.concatenate([jnp.take(nodes, senders, 0), jnp.take(nodes, receivers, 0)], 1)
        return total.at[receivers].add(mlp(weights, pairs) / 64)

    def loss(weights, nodes, ends):
        return jax.nn.softplus(send(weights, nodes, nodes, *ends)).mean()

    def by_hand(weights, nodes, ends):
        return jax.nn.softplus(
            over_blocks(functools.partial(send, weights, nodes), 1024, nodes, *ends)
        ).mean()

    return loss, by_hand, (dense(32, 128, 128, 16), gaussian(2048, 16), graph(2048, 131072))


@kind
def forces():
    """An embedded-atom potential, fitted to forces."""
    centres = np.linspace(0, 4, 32, dtype=np.float32)

    def densities(weights, atoms, i, j):
        lengths = jnp.sqrt(((atoms[i] - atoms[j]) ** 2).sum(1, keepdims=True) + 1e-3)
        return jax.ops.segment_sum(mlp(weights, jnp.exp(-((lengths - centres) ** 2))), i, len(atoms)) / 64

    def energy(density):
        return jnp.logaddexp(density, 0).sum()

    def loss(weights, atoms, ends, measured):
        return ((jax.grad(lambda x: energy(densities(weights, x, *ends)))(atoms) + measured) ** 2).mean()

    def by_hand(weights, atoms, ends, measured):
        def add_density(total, i, j):
            return total + densities(weights, atoms, i, j)

        def add_force(total, i, j):
            return total + jax.grad(lambda x: (densities(weights, x, i, j) * slopes).sum())(atoms)

        slopes = jax.grad(energy)(over_blocks(add_density, 512, jnp.zeros((len(atoms), 8)), *ends))
        return (over_blocks(add_force, 512, measured, *ends) ** 2).mean()

    return loss, by_hand, (dense(32, 64, 64, 8), gaussian(1024, 3), graph(1024, 98304), gaussian(3, 1024).T)


@kind
def penalty():
    """A physics-informed network: Poisson's equation, at each of many points."""

    def residual(weights, point):
        curvature = jax.hessian(lambda x: mlp(weights, x, jnp.tanh)[0])(point)
        return jnp.trace(curvature) - jnp.sin(point).prod()

    def loss(weights, points):
        return (jax.vmap(residual, (None, 0))(weights, points) ** 2).mean()

    return loss, accumulated(loss, 256), (dense(2, 64, 64, 64, 1), gaussian(32768, 2))


@kind
def spectral():
    """Two layers of a Fourier neural operator."""

    def loss(weights, fields):
        for weight in weights:
            low = jnp.fft.rfft2(fields)[:, :16, :16] * lax.complex(*weight)
            fields = jax.nn.gelu(fields + jnp.fft.irfft2(low, fields.shape[1:]))
        return (fields**2).mean()

    return loss, accumulated(loss, 8), (gaussian(2, 2, 16, 16), gaussian(1024, 64, 64))


@kind
def solves():
    """The likelihood of many short series under one Gaussian process."""

    def surprise(scales, times, values):
        kernel = jnp.exp(-(((times[:, None] - times) * scales) ** 2).sum(-1)) + jnp.eye(len(times))
        factor = jnp.linalg.cholesky(kernel)
        return (
            values @ jax.scipy.linalg.cho_solve((factor, True), values) / 2 + jnp.log(jnp.diag(factor)).sum()
        )

    def loss(scales, times, values):
        return jax.vmap(surprise, (None, 0, 0))(scales, times, values).mean()

    return loss, accumulated(loss, 16), (gaussian(2), gaussian(2048, 48, 2), gaussian(2048, 48))


def settle(step, start):
    def go_on(state):
        return (state[0] < 40) & (jnp.linalg.norm(state[1] - state[2]) > 1e-5)

    return lax.while_loop(go_on, lambda s: (s[0] + 1, step(s[1]), s[1]), (1, step(start), start))[1]


def cell(weights, x, z):
    return x + mlp(weights, z, jnp.sin) / 4


@jax.custom_vjp
def equilibrium(weights, x):
    return settle(functools.partial(cell, weights, x), x)


def adjoint(residuals, cotangent):
    weights, x, z = residuals
    back = jax.vjp(functools.partial(cell, weights, x), z)[1]
    total = settle(lambda v: cotangent + back(v)[0], cotangent)
    return jax.vjp(lambda weights, x: cell(weights, x, z), weights, x)[1](total)


equilibrium.defvjp(lambda weights, x: ((z := equilibrium(weights, x)), (weights, x, z)), adjoint)


@kind
def implicit():
    """A deep equilibrium layer, in which each example iterates until it has converged."""

    def loss(weights, x):
        return jnp.cos(jax.vmap(equilibrium, (None, 0))(weights, x)).mean()

    return loss, accumulated(loss, 128), (dense(24, 96, 24), gaussian(32768, 24))


@kind
def trajectory():
    """A reaction and diffusion on a ring, observed at a few places after every step."""

    def advance(rates, u):
        return u + 0.1 * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)) + 0.01 * rates * jnp.tanh(u)

    def misfit(states, seen):
        return jnp.log1p((states.reshape(*seen.shape, -1).mean(-1) - seen) ** 2).mean()

    def loss(rates, u, seen):
        return misfit(lax.scan(lambda u, _: (advance(rates, u), u), u, length=len(seen))[1], seen)

    def by_hand(rates, u, seen):
        def step(state, seen):
            return (advance(rates, state[0]), state[1] + misfit(state[0], seen)), None

        def leg(state, seen):
            return lax.scan(jax.checkpoint(step), state, seen)[0]

        return over_blocks(leg, 32, (u, 0.0), seen)[1] / len(seen)

    return loss, by_hand, (gaussian(16384), gaussian(2, 8192).ravel(), gaussian(3072, 16))


@kind
def contrastive():
    """Images and captions that must pick each other out, at a learned temperature."""

    def embed(params, images, captions):
        a, b = (mlp(weights, x) for weights, x in zip(params[:2], (images, captions), strict=True))
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return a * jnp.exp(params[2]), b

    def loss(params, images, captions):
        logits = jnp.inner(*embed(params, images, captions))
        both = jax.nn.log_softmax(logits, 0) + jax.nn.log_softmax(logits, 1)
        return -(both * jnp.eye(len(both))).sum(1).mean()

    def by_hand(params, images, captions):
        def normalisers(queries, keys):
            return in_blocks(lambda some: jax.nn.logsumexp(some @ keys.T, 1), 64, queries).mean()

        a, b = embed(params, images, captions)
        return normalisers(a, b) + normalisers(b, a) - 2 * (a * b).sum(1).mean()

    params = dense(24, 32), dense(16, 32), jnp.float32(2)
    return loss, by_hand, (params, gaussian(6144, 24), gaussian(6144, 16))


@kind
def state_space():
    """A selective state-space layer, by a parallel scan over time. Its sequences are independent."""

    def combine(early, late):
        return early[0] * late[0], early[1] * late[0] + late[1]

    def loss(params, x):
        steps, into, out = jax.nn.softplus(x @ params["step"]), x @ params["in"], x @ params["out"]
        decays = jnp.exp(-steps[..., None] * jnp.exp(params["rate"]))
        states = lax.associative_scan(combine, (decays, (steps * x)[..., None] * into[:, :, None]), axis=1)[1]
        return (((states * out[:, :, None]).sum(-1)[:, :-1] - x[:, 1:]) ** 2).mean()

    step, into, out = dense(32, 32)[0], *jnp.split(dense(32, 32)[0] / 4, 2, 1)
    params = {"step": step, "in": into, "out": out, "rate": gaussian(32, 16)}
    return loss, accumulated(loss, 1), (params, gaussian(64, 256, 32))


@kind
def meta_learning():
    """Regression tasks, each adapted by ten steps with momentum."""

    def error(weights, x, y):
        return ((mlp(weights, x, jnp.tanh)[:, 0] - y) ** 2).mean()

    def adapted_error(wrap, weights, x, y):
        def step(state, _):
            speed = jax.tree.map(lambda v, g: v / 2 + g, state[1], jax.grad(error)(state[0], x[::2], y[::2]))
            return (jax.tree.map(lambda w, v: w - v / 100, state[0], speed), speed), None

        start = weights, jax.tree.map(jnp.zeros_like, weights)
        return error(lax.scan(wrap(step), start, length=10)[0][0], x[1::2], y[1::2])

    def loss(weights, x, y):
        return jax.vmap(functools.partial(adapted_error, lambda step: step, weights))(x, y).mean()

    def by_hand(weights, x, y):
        return in_blocks(lambda x, y: adapted_error(jax.checkpoint, weights, x[0], y[0]), 1, x, y).mean()

    return loss, by_hand, (dense(8, 64, 64, 1), gaussian(48, 512, 8), gaussian(48, 512))


@kind
def transport():
    """An entropic transport cost between generated points and data, by Sinkhorn's iteration."""

    def costs(x, y):
        return jnp.sqrt(((x[:, None] - y) ** 2).sum(-1) + 0.01)

    def sinkhorn(to_rows, to_columns, sizes, wrap):
        def step(_, duals):
            return (f := to_rows(duals[1])), to_columns(f)

        return sum(dual.mean() for dual in lax.fori_loop(0, 5, wrap(step), tuple(map(jnp.zeros, sizes))))

    def loss(weights, noise, data):
        matrix = costs(mlp(weights, noise), data)

        def to_rows(g):
            return -jax.nn.logsumexp(g[None] - matrix, 1)

        def to_columns(f):
            return -jax.nn.logsumexp(f[:, None] - matrix, 0)

        return sinkhorn(to_rows, to_columns, matrix.shape, lambda step: step)

    def by_hand(weights, noise, data):
        def softmin(x, y, dual):
            return in_blocks(lambda some: -jax.nn.logsumexp(dual - costs(some, y), 1), 32, x).ravel()

        x = mlp(weights, noise)
        halves = functools.partial(softmin, x, data), functools.partial(softmin, data, x)
        return sinkhorn(*halves, (len(x), len(data)), jax.checkpoint)

    return loss, by_hand, (dense(4, 16, 2), gaussian(1536, 4), gaussian(2048, 2))


def relative_error(ours, theirs):
    ours, theirs = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (ours, theirs))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def row(name):
    loss, by_hand, args = KINDS[name]()
    plain, hand = compiled_step(loss, *args), compiled_step(by_hand, *args)
    expected = plain(*args)[1]
    assert relative_error(hand(*args)[1], expected) < 1e-3, f"the rewrite of {name} has another gradient"
    seconds = statistics.median(timeit.repeat(lambda: jax.block_until_ready(hand(*args)), number=1, repeat=3))
    cells = f"| {name} | {temp_bytes(plain) / MIB:.0f} | {temp_bytes(hand) / MIB:.2f} | {1e3 * seconds:.0f} |"
    try:
        ours = compiled_step(remat.auto(loss, budget=2 * temp_bytes(hand)), *args)
    except remat.BudgetError as refusal:
        return f"{cells} refused: its floor is {refusal.minimum_bytes / MIB:.2f} | | |"
    ratio = time_ratios({"auto": ours, "hand": hand}, "hand", args, rounds=5)["auto"]
    error = relative_error(ours(*args)[1], expected)
    return f"{cells} {temp_bytes(ours) / MIB:.2f} | {ratio:.2f} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="kind", help=f"any of {', '.join(KINDS)} (default: all)")
    names = parser.parse_args().kinds or list(KINDS)
    if unknown := [name for name in names if name not in KINDS]:
        parser.error(f"{unknown[0]} is no kind; choose from {', '.join(KINDS)}")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Kind | Plain MiB | By hand MiB | By hand ms | `auto` MiB | Time over by hand | Gradient error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
