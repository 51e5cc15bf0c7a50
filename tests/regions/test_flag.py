import functools
import threading

import jax
import jax.numpy as jnp
import pytest

import remat
from remat import is_in_recompute, policies, recompute_context
from tests.helpers import assert_trees_close


@pytest.mark.parametrize("policy", [None, policies.save_everything], ids=repr)
def test_it_is_set_only_inside_a_region(policy):
    inside = remat.checkpoint(is_in_recompute, policy=policy)
    assert [is_in_recompute(), inside(), is_in_recompute()] == [False, True, False]


def test_the_context_nests_and_resets_on_exceptions():
    with recompute_context as context:
        with pytest.raises(ZeroDivisionError), recompute_context:
            _ = 1 / 0
        assert context.active
    with pytest.raises(ZeroDivisionError):
        remat.recompute(lambda: 1 / 0)
    assert not recompute_context.active


def test_the_decorator_passes_arguments_and_results_through():
    @recompute_context
    def f(*args, **kwargs):
        return args, kwargs, is_in_recompute()

    assert (f(1, b=2), f.__name__, is_in_recompute()) == (((1,), {"b": 2}, True), "f", False)


def test_other_threads_do_not_see_it():
    seen = []

    def look():
        seen.append(is_in_recompute())
        with recompute_context:
            seen.append(is_in_recompute())

    with recompute_context:
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        assert is_in_recompute()
    assert seen == [False, True]


@pytest.mark.parametrize("order", [(False, True, False), (True, False, True)])
def test_a_jitted_helper_is_right_in_either_order(order):
    helper = jax.jit(lambda x: x * (2 if is_in_recompute() else 1))
    for inside in order:
        f = remat.checkpoint(helper) if inside else helper
        assert jax.value_and_grad(f)(1.0) == (1 + inside,) * 2


def scaled(x):
    return x * (2 if is_in_recompute() else 1)


with_vjp, with_jvp = jax.custom_vjp(scaled), jax.custom_jvp(scaled)
with_vjp.defvjp(lambda x: (scaled(x), None), lambda _, g: (scaled(g),))
with_jvp.defjvp(lambda x, dx: (with_jvp(*x), scaled(*dx)))


@pytest.mark.parametrize("policy", [None, policies.save_dots, policies.save_everything], ids=repr)
@pytest.mark.parametrize("ruled", [with_vjp, with_jvp], ids=["vjp", "jvp"])
def test_derivative_rules_see_what_their_function_sees(ruled, policy):
    helper = jax.jit(lambda x: jax.lax.cond(x > 0, ruled, jnp.sin, x))
    region = remat.checkpoint(helper, policy=policy)
    assert jax.value_and_grad(lambda x: helper(region(x)))(jnp.float32(3)) == (6, 2)


def test_a_second_derivative_s_rules_see_it():
    region = remat.checkpoint(lambda x: with_jvp(x) ** 2)
    assert jax.jit(jax.grad(jax.grad(region)))(3.0) == 8


def test_derivative_rules_see_it_when_a_plan_has_dissolved_the_region():
    def loss(layer, ws, x):
        for w in ws:
            x = jnp.tanh(layer(x @ w))
        return x.sum()

    args = [jnp.eye(8) / 2] * 8, jnp.full((256, 8), 0.1)
    plain = functools.partial(loss, lambda x: 2 * x)
    planned = remat.auto(functools.partial(loss, remat.checkpoint(with_vjp)), budget=0.7)
    assert planned.plan_for(*args).rows
    assert_trees_close(*(jax.jit(jax.value_and_grad(f))(*args) for f in (planned, plain)))


def test_callbacks_see_false():
    seen = []
    remat.recompute(jax.debug.callback, lambda: seen.append(is_in_recompute()))
    jax.effects_barrier()
    assert seen == [False]


def in_block(fun):
    def flagged(x):
        with recompute_context:
            return fun(x)

    return flagged


INSIDE = {
    "alone": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
    "scan": lambda f: lambda x: jax.lax.map(f, x[None])[0],
    "shard_map": lambda f: jax.shard_map(
        f, mesh=jax.sharding.Mesh(jax.devices()[:1], "d"), in_specs=jax.P(), out_specs=jax.P()
    ),
}


@pytest.mark.parametrize("inside", INSIDE.values(), ids=INSIDE)
@pytest.mark.parametrize("ruled", [with_vjp, with_jvp], ids=["vjp", "jvp"])
def test_rules_see_the_context_that_their_function_saw(ruled, inside):
    for flagged in (recompute_context(inside(ruled)), jax.jit(in_block(inside(ruled)))):
        assert jax.value_and_grad(lambda x, f=flagged: ruled(f(x)))(jnp.float32(3)) == (6, 2)


def test_the_context_traces_nothing():
    @recompute_context
    def f(x):
        return with_jvp(x) ** 2 if x > 0 else x

    assert jax.grad(jax.grad(f))(3.0) == 8


def test_a_jaxpr_among_a_foreign_primitive_s_data_keeps_its_identity():
    jaxpr, seen = jax.make_jaxpr(jax.nn.relu)(1.0), []
    foreign = jax.extend.core.Primitive("foreign")
    foreign.def_abstract_eval(lambda x, static: x)
    jax.interpreters.ad.defjvp(foreign, lambda dot, x, static: seen.append(static[1]) or dot)
    loss = remat.checkpoint(lambda x: foreign.bind(jnp.sin(x), static=("data", jaxpr)))
    jax.make_jaxpr(jax.grad(loss))(1.0)
    assert seen
    assert all(each is jaxpr for each in seen)
