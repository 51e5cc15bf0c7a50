"""Both promises, on graphs of many kinds: the same gradients, and a peak within the budget."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import remat
from benchmarks import meters, models
from remat import CheckpointPolicy, policies
from tests.helpers import assert_trees_close, compiled_gradient

WIDTH, ROWS, DEPTH = 16, 512, 6


def mlp_args():
    draw = np.random.default_rng(0).normal
    weights = [
        [draw(size=shape) / 6 for shape in ((WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH))] for _ in range(DEPTH)
    ]
    return jax.tree.map(jnp.float32, (weights, draw(size=(ROWS, WIDTH))))


def block(p, x, activation=jnp.tanh):
    return x + activation(x @ p[0]) @ p[1]


def stack(layer):
    def loss(params, x):
        for p in params:
            x = layer(p, x)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    return loss


def scanned(layer):
    def loss(params, x):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)
        x, means = lax.scan(lambda x, p: (layer(p, x), x.mean()), x, stacked, reverse=True)
        return jnp.mean(x**2) + means.sum()

    return loss


def with_dropout(params, x):
    for p, key in zip(params, jax.random.split(jax.random.key(0), DEPTH), strict=True):
        x = block(p, x, lambda h, key=key: jnp.tanh(h) * jax.random.bernoulli(key, 0.8, h.shape))
    return jnp.mean(x**2)


@jax.custom_vjp
def halved_gradient(x):
    return jnp.tanh(x)


halved_gradient.defvjp(lambda x: (jnp.tanh(x), jnp.cosh(x)), lambda cosh, g: (0.5 * g / cosh**2,))

mystery_p = Primitive("mystery")
mystery_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(mystery_p, mlir.lower_fun(jnp.sin, multiple_results=False))
ad.defjvp(mystery_p, lambda tangent, x: tangent * jnp.cos(x))


def simulation(params, x):
    return jnp.mean(lax.scan(lambda x, _: (jnp.sin(x * params[0][0][0, 0]) + x / 2, None), x, length=101)[0])


def unrolled_simulation(params, x):
    for _ in range(14):
        x = jnp.sin(x * params[0][0][0, 0]) + x / 2
    return jnp.mean(x)


def convolutions_with_skips(params, x):
    def convolved(x, weight):
        kernel = weight[:, :48].reshape(WIDTH, 3, WIDTH)
        return jax.nn.relu(
            lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=("NWC", "IWO", "NWC"))
        )

    x, skips = x[None], []
    for first, second in params[:2]:
        skips.append(convolved(convolved(x, first), second.T))
        x = skips[-1][:, ::2]
    for first, second in params[2:4]:
        x = convolved(convolved(x.repeat(2, axis=1), first) * skips.pop(), second.T)
    return jnp.mean(x**2)


def encoder_read_by_every_layer(params, x):
    memory = block(params[0], x)
    return stack(lambda p, x: x + jnp.tanh((x * memory) @ p[0]) @ p[1])(params[1:], x)


KINDS = {
    "unrolled": (stack(block), 0.4),
    "scanned": (scanned(block), 0.5),
    "convolutions with skips": (convolutions_with_skips, 0.85),
    "encoder read by every layer": (encoder_read_by_every_layer, 0.6),
    "dropout": (with_dropout, 0.6),
    "cond in each layer": (stack(lambda p, x: lax.cond(x[0, 0] > 0, block, lambda p, x: x, p, x)), 0.6),
    "cond round the model": (
        lambda p, x: lax.cond(x[0, 0] > 0, stack(block), lambda p, x: x.sum(), p, x),
        0.5,
    ),
    "inner jit": (jax.jit(stack(jax.jit(block))), 0.5),
    "custom_vjp": (stack(functools.partial(block, activation=halved_gradient)), 0.5),
    "custom_jvp": (stack(functools.partial(block, activation=jax.nn.softplus)), 0.5),
    "users' checkpoints": (stack(remat.checkpoint(block, policy=policies.save_everything)), 0.5),
    "jax's checkpoints": (stack(jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable)), 0.6),
    "long loop": (simulation, 0.15),
    "no matmuls": (unrolled_simulation, 0.7),
}


def check_both_promises(loss, args, share, rtol=1e-5):
    """Returns the plan and its compiled step."""
    planned = remat.auto(loss, budget=share)
    plain, ours = compiled_gradient(loss, *args), compiled_gradient(planned, *args)
    plan = planned.plan_for(*args)
    assert meters.temp_bytes(ours) == plan.peak_bytes <= share * meters.temp_bytes(plain)
    assert_trees_close(ours(*args), plain(*args), rtol)
    return plan, ours


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_each_kind_of_graph(kind):
    loss, share = KINDS[kind]
    check_both_promises(loss, mlp_args(), share)


@pytest.mark.slow
def test_a_transformer_is_tiled_below_the_floor_of_checkpointing():
    model = models.Gpt(blocks=1, width=16, heads=2, vocab=2048, batch=1, tokens=128)
    params, ids = jax.eval_shape(model.args)
    draw = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: np.float32(draw.normal(0, 0.3, leaf.shape)), params)
    plan, _ = check_both_promises(model.loss(), (params, draw.integers(0, 2048, ids.shape, np.int32)), 0.5)
    assert "float32[1,128,2048] in" in next(row.detail for row in plan.rows if row.action == "tile")


@pytest.mark.slow
def test_mixed_precision():
    def loss(params, x):
        return stack(block)(*jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (params, x)))

    check_both_promises(loss, mlp_args(), 0.6, rtol=3e-2)


def test_an_unknown_primitive_gets_a_visible_guess():
    plan, _ = check_both_promises(stack(functools.partial(block, activation=mystery_p.bind)), mlp_args(), 0.6)
    assert "The cost of mystery is unknown" in str(plan)


@pytest.mark.slow
def test_extra_flops_are_what_the_compiler_runs():
    loss, args = stack(block), mlp_args()
    plan = remat.plan(loss, *args, budget=0.5)
    extra = [meters.matmul_flops(compiled_gradient(f, *args)) for f in (plan.apply(loss), loss)]
    assert extra[0] - extra[1] == pytest.approx(plan.extra_flops, rel=0.1)
    # A block's second matmul is never needed again, and the last blocks can keep their first.
    assert 0 < extra[0] - extra[1] < DEPTH * 2 * ROWS * WIDTH * 4 * WIDTH


def at_its_floor(loss, *args):
    with pytest.raises(remat.BudgetError) as refusal:
        remat.plan(loss, *args, budget=16)
    return remat.plan(loss, *args, budget=refusal.value.minimum_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("repeat", [stack, scanned])
def test_side_effects_are_never_replayed(repeat):
    calls = []

    def noisy(p, x):
        hidden = jnp.tanh(x @ p[0])
        jax.debug.callback(calls.append, hidden[0, 0])
        return x + jnp.sin(hidden) @ p[1]

    loss, args = repeat(noisy), mlp_args()
    plan = at_its_floor(loss, *args)
    jax.block_until_ready(jax.jit(jax.value_and_grad(plan.apply(loss)))(*args))
    jax.effects_barrier()
    assert len(calls) == DEPTH


def with_policy(answer):
    def choose(ctx, op, *args, **params):
        return answer if op.name == "dot_general" else CheckpointPolicy.PREFER_SAVE

    return stack(remat.checkpoint(block, policy=policies.selective(choose)))


def replayed_matmuls(loss, args):
    flops = [meters.matmul_flops(compiled_gradient(f, *args)) for f in (loss, stack(block))]
    return (flops[0] - flops[1]) / (2 * ROWS * WIDTH * 4 * WIDTH)


@pytest.mark.slow
def test_must_save_is_kept_and_prefer_save_is_overruled():
    args = mlp_args()
    must, prefer = with_policy(CheckpointPolicy.MUST_SAVE), with_policy(CheckpointPolicy.PREFER_SAVE)
    kept, free = at_its_floor(must, *args), remat.plan(prefer, *args, budget=0.4)
    assert replayed_matmuls(kept.apply(must), args) == 0
    assert replayed_matmuls(free.apply(prefer), args) > 0
    assert free.peak_bytes < kept.peak_bytes


def test_must_recompute_is_never_kept():
    def choose(ctx, op, *args, **params):
        return CheckpointPolicy.MUST_RECOMPUTE if op.name == "tanh" else CheckpointPolicy.PREFER_SAVE

    def layer(p, x):
        return block(
            p,
            x,
            lambda h: jnp.sin(h) * jnp.tanh(h),
        )

    plan = remat.plan(
        stack(remat.checkpoint(layer, policy=policies.selective(choose))), *mlp_args(), budget=0.95
    )
    replayed = sum(row.flops for row in plan.rows if row.action == "recompute" and "tanh" in row.code)
    assert replayed >= DEPTH * ROWS * 4 * WIDTH
