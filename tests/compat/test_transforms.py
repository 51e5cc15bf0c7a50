"""Canaries: what transformations tell a primitive's rules, and standing between them and the user's code."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import batching, partial_eval

from remat.compat.primitives import at_front
from remat.compat.transforms import cotangent_type, interposed, is_staging, known_values


def test_only_a_compiler_stages():
    seen = []
    for transform in (lambda f: f, jax.grad, jax.jit):
        transform(lambda x: seen.append(is_staging()) or x)(1.0)
    assert seen == [False, False, True]


def test_a_batching_rule_can_bring_the_batch_to_the_front():
    add = Primitive("add_at_front")
    batching.fancy_primitive_batchers[add] = lambda *args: (lax.add(*at_front(*args)), 0)
    assert jax.vmap(add.bind, (1, None))(jnp.ones((2, 3)), jnp.ones(2)).shape == (3, 2)


def test_a_partial_evaluation_rule_can_tell_what_is_known():
    times = Primitive("times")
    partial_eval.custom_partial_eval_rules[times] = lambda trace, *xs: known_values(trace, xs)[0]
    times.def_abstract_eval(lambda x, y: x)
    assert jax.linear_transpose(lambda x: x * times.bind(x, jnp.float32(3)), 1.0)(1.0) == (3,)


def test_a_plain_array_s_cotangent_has_its_type():
    assert cotangent_type(jax.typeof(jnp.ones(2))) == jax.typeof(jnp.ones(2))


@pytest.mark.parametrize("transform", [jax.grad, jax.jit, jax.vmap])
def test_an_interposer_sees_each_op_and_leaves_flax_the_same_trace(transform):
    seen = []

    def fun(x):
        before = get_opaque_trace_state()
        with interposed(lambda eqn: seen.append(eqn.primitive) or eqn, contextlib.nullcontext):
            assert get_opaque_trace_state() == before
            return lax.reduce_sum(lax.sin(x), [0])

    transform(fun)(jnp.ones((2, 2) if transform is jax.vmap else 2))
    fun(jnp.ones(2))
    assert seen == [lax.sin_p, lax.reduce_sum_p]
