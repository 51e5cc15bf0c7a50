import threading

import jax
import jax.numpy as jnp
import pytest

import remat
from remat import is_in_recompute, policies, recompute_context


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


def test_derivative_rules_and_callbacks_see_false():
    seen = {}

    @jax.custom_vjp
    def identity(x):
        return x

    def backward(_, g):
        seen["backward"] = is_in_recompute()
        return (g,)

    def f(x):
        jax.debug.callback(lambda: seen.update(callback=is_in_recompute()))
        return jnp.sin(identity(x))

    identity.defvjp(lambda x: (x, None), backward)
    jax.grad(remat.checkpoint(f))(1.0)
    jax.effects_barrier()
    assert seen == {"backward": False, "callback": False}
