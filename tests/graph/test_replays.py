"""What is replayed or put in a loop prints once, keeps its checks, and obeys its derivative rules."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify

import remat
from tests.helpers import assert_trees_close

W, X = jnp.eye(8) / 2, jnp.linspace(0, 1, 256 * 8).reshape(256, 8)


def scanned(step, h, scan=lax.scan, **options):
    return scan(lambda h, _: (step(h), None), h, length=9, **options)[0]


def looped(step, h, checkpoints):
    return remat.while_loop(
        lambda c: c[0] < 9, lambda c: (c[0] + 1, step(c[1])), (0, h), max_steps=9, checkpoints=checkpoints
    )[1]


def unrolled(step, h):
    return functools.reduce(lambda h, _: step(h), range(9), h)


LOOPS = {
    "one level": functools.partial(scanned, scan=remat.scan, checkpoints=9),
    "nested": functools.partial(scanned, scan=remat.scan, checkpoints=6),
    "binomial": functools.partial(scanned, scan=remat.scan, checkpoints=2),
    "while": functools.partial(looped, checkpoints=9),
    "binomial while": functools.partial(looped, checkpoints=2),
    "in a region": lambda step, h: remat.recompute(lambda h: jnp.sin(scanned(step, h)), h),
}


def heard(run):
    """What `run(say)` says."""
    said = []
    jax.block_until_ready(run(lambda x: jax.debug.callback(lambda x: said.append(x.sum()), x, ordered=True)))
    jax.effects_barrier()
    return jnp.array(said)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_each_step_prints_once_and_in_order(loop):
    def run(loop, say):
        return jax.jit(jax.grad(functools.partial(loop, lambda h: say(h) or jnp.sin(h))))(1.0)

    assert_trees_close(heard(functools.partial(run, loop)), heard(functools.partial(run, unrolled)))


def test_each_element_of_a_batch_prints_once():
    def run(say):
        return jax.vmap(jax.grad(functools.partial(LOOPS["nested"], lambda h: say(h) or jnp.sin(h))))(
            X[0, :2]
        )

    assert len(heard(run)) == 18


def test_a_derivative_rule_prints_once_in_a_plan_and_in_a_region():
    def run(wrap, say):
        act = jax.custom_vjp(jnp.sin)
        act.defvjp(lambda x: (say(x) or jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
        return jax.jit(jax.grad(wrap(lambda w, x: unrolled(lambda h: act(h @ w), x).sum())))(W, X)

    for wrap in (remat.checkpoint, remat.auto(budget=0.7)):
        assert len(heard(functools.partial(run, wrap))) == 9


rounded = jax.custom_jvp(lambda x: jnp.round(x))
rounded.defjvp(lambda x, dx: (rounded(*x), *dx))


def quantised(h):
    return jnp.sin(rounded(3 * h)) * h + 0.5


def curvature(f, *args):
    return jax.jit(jax.grad(jax.grad(f)))(0.7, *args)


@pytest.mark.parametrize("name", ["one level", "nested", "while"])
def test_second_derivatives_obey_a_straight_through_rule(name):
    found, expected = (curvature(functools.partial(loop, quantised)) for loop in (LOOPS[name], unrolled))
    assert_trees_close(found, expected, 1e-4)


def test_so_do_those_of_a_planned_scan():
    def loss(loop, h, x):
        return loop(quantised, h * x).sum()

    planned = remat.auto(functools.partial(loss, scanned), budget=0.5)
    assert_trees_close(curvature(planned, X), curvature(functools.partial(loss, unrolled), X), 1e-4)


def checked(w, x):
    x = unrolled(lambda h: jnp.tanh(h @ w), x)
    checkify.check(w.max() < 100, "{largest} is too large", largest=w.max())
    return jnp.tanh(x @ w).sum()


def test_a_plan_keeps_checks_in_either_order_of_grad_and_checkify():
    planned = remat.auto(checked, budget=0.7)
    outside = jax.jit(checkify.checkify(jax.grad(planned)))
    inside = jax.jit(jax.grad(lambda *args: checkify.checkify(planned)(*args)[::-1], has_aux=True))
    for step in (outside, lambda *args: inside(*args)[::-1]):
        error, gradient = step(W, X)
        assert error.get() is None
        assert_trees_close(gradient, jax.grad(checked)(W, X))
        assert step(W + 200, X)[0].get().startswith("200.5 is too large")


def test_a_report_measures_the_checked_step_even_if_only_a_rule_checks():
    act = jax.custom_vjp(jnp.sin)
    act.defvjp(
        lambda x: (jnp.sin(x), x), lambda x, g: (checkify.check(g.max() < 9, "steep") or g * jnp.cos(x),)
    )

    def loss(w, x):
        return act(act(x @ w) @ w).sum()

    compiled = jax.jit(checkify.checkify(jax.value_and_grad(loss))).lower(W, X).compile()
    assert remat.report(loss, W, X).peak_bytes == compiled.memory_analysis().temp_size_in_bytes
