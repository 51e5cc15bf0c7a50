import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from remat.graph.costs import jaxpr_cost
from remat.pipeline.compile.passes import differentiate
from tests.helpers import assert_trees_close
from tests.pipeline.models import normal

LAYERS, ROWS, WIDTH = 3, 8, 32


def block(x, w, gain):
    return x + gain * jnp.tanh(x @ (2 * w).T)  # `(2 * w).T` is a residual that comes of the weights alone.


def unrolled(block):
    def stage(ws, gain, x):
        for w in ws:
            x = block(x, w, gain)
        return x

    return stage


def scanned(block):
    return lambda ws, gain, x: lax.scan(lambda x, w: (block(x, w, gain), None), x, ws)[0]


def indexed(ws, gain, x):
    return lax.fori_loop(0, LAYERS, lambda index, x: block(x, ws[index], gain), x)


def recurrent(ws, gain, x):
    return lax.scan(lambda h, row: (block(h + row, ws[0], gain),) * 2, x, x, reverse=True)[1].sum(0)


def branching(x, w, gain):
    return lax.switch(
        (x.sum() > 0) + 1, [lambda x, *_: x, block, lambda x, w, g: block(-x, w, g)], x, w, gain
    )


def tensor_parallel(check_vma):
    def local(x, w, gain):
        return x + gain * lax.psum(jnp.tanh(x @ (2 * w)) @ w.T, "model")

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    specs = (jax.P("data"), jax.P(None, "model"), jax.P())
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P("data"), check_vma=check_vma)


@jax.custom_vjp
def product(x, w):
    return x @ w


product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))

STAGES = {
    "unrolled": unrolled(block),
    "jit": jax.jit(unrolled(jax.jit(block))),
    "jax.checkpoint": unrolled(jax.checkpoint(block)),
    "remat.checkpoint": unrolled(remat.checkpoint(block)),
    "nested checkpoints": remat.checkpoint(unrolled(remat.checkpoint(block))),
    "scan": scanned(block),
    "scan of checkpoints": scanned(remat.checkpoint(block)),
    "checkpoint of a scan": remat.checkpoint(scanned(block)),
    "scan of scans": scanned(lambda x, w, gain: recurrent(w[None], gain, x)),
    "fori_loop": indexed,
    "recurrent": recurrent,
    "custom_vjp": unrolled(lambda x, w, gain: gain * product(x, 2 * w)),
    "shard_map": unrolled(tensor_parallel(check_vma=True)),
    "scan of unchecked shard_maps": scanned(tensor_parallel(check_vma=False)),
    "switch": scanned(branching),
}
WS, GAIN = normal(0, LAYERS, WIDTH, WIDTH, scale=0.05), normal(1, WIDTH, scale=0.3)
X, COTANGENT = normal(2, ROWS, WIDTH), normal(3, ROWS, WIDTH)


def passes_of(stage, **options):
    return differentiate(lambda *args: [stage(*args)], [WS, GAIN], [X], [True] * 3, **options)


def run_in_halves(passes, ws, gain, x, cotangent):
    """The gradients, what each half was given beside the weights, and the FLOPs of each program."""
    flops = {}

    def run(name, program, env):
        reads = [env[value] for value in program.inputs]
        flops[name] = jaxpr_cost(jax.make_jaxpr(lambda: program(*reads) and None)()).flops
        return env | dict(zip(program.outputs, program(*reads), strict=True))

    shared = run("prepare", passes.prepare, dict(zip(passes.fixed, (ws, gain), strict=True)))
    env = run("F", passes.forward, shared | {passes.varying[0]: x})
    env = shared | {value: env[value] for value in passes.kept} | {passes.seeds[0]: cotangent}
    run("B", passes.backward["B"].program, env)
    gradients, held = {}, []
    for kind in "IW":
        half = passes.backward[kind]
        held += [env[value] for value in half.program.inputs if value not in shared]
        env = run(kind, half.program, env)
        gradients |= {source: env[value] for source, value in half.gradients.items()}
    return tuple(gradients[source] for source in (*passes.fixed, *passes.varying)), held, flops


@pytest.mark.parametrize("name", STAGES)
def test_the_halves_give_the_gradients_at_no_extra_cost_and_hold_no_weights(name):
    passes, seen = passes_of(STAGES[name], halves=True, prepares=True), {}

    @jax.jit
    def both(*args):
        gradients, held, flops = run_in_halves(passes, *args)
        seen.update(flops, shapes=[leaf.shape for leaf in jax.tree.leaves(held)])
        return gradients, jax.vjp(STAGES[name], *args[:3])[1](args[3])

    assert_trees_close(*both(WS, GAIN, X, COTANGENT))
    assert seen["W"] >= 0.15 * seen["B"]
    if name != "switch":  # Its branch depends on the input, and so does the choice of what the weights give.
        assert seen["I"] + seen["W"] <= 1.02 * seen["B"]
        assert not [shape for shape in seen["shapes"] if math.prod(shape[-2:]) > WIDTH * WIDTH // 2]


def ignoring_scan(w, x):
    return lax.scan(lambda _, rows: (None, jnp.sin(rows[0])), None, (w, x.T))[1]


def ignoring_cond(w, x):
    return lax.cond(w.sum() > 0, lambda w, _: jnp.sin(w), lambda w, _: jnp.cos(w), w, x)


def ignoring_shard_map(w, x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    return jax.shard_map(lambda w, _: jnp.sin(w), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(w, x)


@pytest.mark.parametrize("ignoring", [ignoring_scan, ignoring_cond, ignoring_shard_map])
def test_a_compound_op_that_takes_the_microbatch_but_gives_only_steady_values(ignoring):
    @jax.custom_vjp  # Hides the op from differentiation, which might drop the operand.
    def sine(w, x):
        return ignoring(w, x)

    sine.defvjp(lambda w, x: (ignoring(w, x), w), lambda w, g: (g * jnp.cos(w), None))
    stage = unrolled(lambda x, w, gain: block(x, sine(w, x), gain))
    passes = passes_of(stage, halves=True, prepares=True)
    ours = jax.jit(lambda *args: run_in_halves(passes, *args)[0])(WS, GAIN, X, COTANGENT)
    assert_trees_close(ours, jax.jit(lambda *args: jax.vjp(stage, *args)[1](COTANGENT))(WS, GAIN, X))


def test_casts_are_prepared_once_but_views_and_broadcasts_are_not():
    def stage(ws, gain, x):
        return (
            jnp.tanh(x.astype(jnp.bfloat16) @ ws[0].astype(jnp.bfloat16))
            @ ws[1].T
            * (gain + jnp.ones_like(x))
        )

    passes = passes_of(stage, prepares=True)
    prepared = [passes.prepare.avals[value] for value in passes.prepare.outputs]
    assert [(aval.shape, aval.dtype) for aval in prepared] == [((WIDTH, WIDTH), jnp.bfloat16)]


def test_the_gradient_of_a_gain_is_not_put_off():
    passes = passes_of(STAGES["unrolled"], halves=True)
    assert list(passes.backward["W"].gradients) == [passes.fixed[0]]


def test_side_effects_run_once():
    calls = []

    @jax.custom_vjp
    def noisy(x):
        return x

    def note(name, x):
        jax.debug.callback(lambda _: calls.append(name), x)
        return x

    noisy.defvjp(lambda x: (note("forward", x), None), lambda _, g: (note("backward", g),))
    passes = passes_of(scanned(lambda x, w, gain: noisy(block(x, w, gain))), halves=True, prepares=True)
    jax.block_until_ready(jax.jit(lambda *args: run_in_halves(passes, *args)[0])(WS, GAIN, X, COTANGENT))
    assert sorted(calls) == ["backward"] * 2 * LAYERS + ["forward"] * LAYERS  # The whole pass ran too.


def test_what_is_cheap_to_make_of_other_residuals_is_not_kept():
    def stage(ws, gain, x):
        return jax.nn.gelu(x @ ws[0]) @ ws[1]

    residuals = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(stage, WS, GAIN, X)[1]))
    assert len(passes_of(stage).kept) == 3 < sum(residual.shape == X.shape for residual in residuals)
