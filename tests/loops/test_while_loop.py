import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from tests.helpers import temp_bytes
from tests.loops.helpers import run_in_own_thread

BOTH_SCHEDULES = pytest.mark.parametrize("checkpoints", [None, 2])


def power(x, max_steps=40, **options):
    return remat.while_loop(lambda p: p < 32, lambda p: p * x, 1, max_steps=max_steps, **options)


@BOTH_SCHEDULES
def test_value_gradient_and_second_derivative(checkpoints):
    f = functools.partial(power, checkpoints=checkpoints)
    assert jax.jit(jax.value_and_grad(f))(2.0) == (32, 80)
    assert jax.jit(jax.hessian(f))(2.0) == 160


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(jax.jacfwd, 80), (lambda f: jax.grad(jax.grad(f)), 160)],
    ids=["jvp", "grad of grad"],
)
def test_other_modes_need_nested_scans(mode, expected):
    with pytest.raises(TypeError, match="checkpoints=11 or more"):
        jax.jit(mode(functools.partial(power, checkpoints=10)))(2.0)
    assert jax.jit(mode(power))(2.0) == expected


@BOTH_SCHEDULES
def test_lanes_of_a_vmap_stop_separately_and_poison_no_gradient(checkpoints):
    def shrink(w, start):
        # One step past the end takes the root of a negative number.
        step = lambda h: w * jnp.sqrt(h) - 2  # noqa: E731
        return remat.while_loop(lambda h: h > 0, step, start, max_steps=9, checkpoints=checkpoints)

    starts = jnp.array([-1.0, 1.0, 9.0])
    total = jax.value_and_grad(lambda w: jax.vmap(shrink, (None, 0))(w, starts).sum())
    assert jax.jit(total)(1.0) == (-1 - 1 - 1, 0 + 1 + (1 + 3 / 2))


@BOTH_SCHEDULES
@pytest.mark.parametrize("batched", [False, True])
def test_the_work_follows_the_steps_taken(checkpoints, batched):
    steps = []

    def double(h):
        jax.debug.callback(lambda: steps.append(1))
        return 2 * h

    def loss(h):
        return remat.while_loop(lambda h: h < 8, double, h, max_steps=10**6, checkpoints=checkpoints)

    gradient = jax.vmap(jax.grad(loss)) if batched else jax.grad(loss)
    assert jax.jit(gradient)(jnp.ones(1) if batched else 1.0) == 8
    jax.effects_barrier()
    assert 3 <= len(steps) <= 3 * 8


@pytest.mark.parametrize(("checkpoints", "most"), [(None, 2 * 64 + 16), (32, 2 * 32 + 16), (2, 2 * 2 + 16)])
def test_carries_held(checkpoints, most):
    def loss(w, h):
        step = lambda h: jnp.tanh(jnp.sin(w * h))  # noqa: E731
        return remat.while_loop(lambda h: h[0] < 1, step, h, max_steps=4096, checkpoints=checkpoints).sum()

    h = jax.ShapeDtypeStruct((2**14,), "float32")
    assert temp_bytes(loss, h, h) <= most * 4 * h.size


@BOTH_SCHEDULES
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: lambda x: jax.jit(jax.vmap(f))(jnp.array([x, 40])),
    ],
    ids=["eager", "gradient", "vmap"],
)
def test_running_out_of_steps_is_an_error(transform, checkpoints):
    with pytest.raises(RuntimeError, match="max_steps=4 steps and its condition is still true"):
        run_in_own_thread(transform(functools.partial(power, max_steps=4, checkpoints=checkpoints)), 2.0)


@BOTH_SCHEDULES
def test_the_bound_is_exact_and_the_error_optional(checkpoints):
    assert jax.jit(functools.partial(power, max_steps=5, checkpoints=checkpoints))(2.0) == 32
    cut_short = functools.partial(power, max_steps=3, checkpoints=checkpoints, throw=False)
    assert jax.jit(jax.value_and_grad(cut_short))(2.0) == (8, 12)


def test_no_steps():
    assert power(2.0, max_steps=0, throw=False) == 1
    assert remat.while_loop(lambda _: False, jnp.sin, 3.0, max_steps=2) == 3


def test_keys_and_counters_in_the_carry():
    def draw(carry):
        return jax.random.fold_in(carry[0], carry[1]), carry[1] + 1

    init, go_on = (jax.random.key(0), 0), lambda carry: carry[1] < 3
    key, count = jax.jit(lambda: remat.while_loop(go_on, draw, init, max_steps=4))()
    assert (key, count) == jax.lax.while_loop(go_on, draw, init)


def test_bad_calls():
    with pytest.raises(TypeError, match="cond must return one boolean"):
        remat.while_loop(lambda h: h < 1, jnp.sin, np.ones(2), max_steps=3)
    with pytest.raises(ValueError, match="max_steps must be at least 0"):
        power(2.0, max_steps=-1)
    with pytest.raises(TypeError, match="max_steps fixes the size of the program"):
        jax.jit(power)(2.0, 5)
