import jax
import jax.numpy as jnp
import pytest

from remat import ScheduleChunk, ScheduleNode
from tests.libraries import optional

nnx = optional("flax.nnx")

X = jnp.float32(1)


def scaled(params, x):
    return params["w"][...] * x


def squared(params, x):
    return params["w"][...] ** 2 * x


def after_one_pass(share=lambda variable: variable):
    """Nodes for `w ** 3` at 2, whose gradients are 4 and 8."""
    w = nnx.Param(jnp.float32(2))
    a, b = ScheduleNode(scaled, "a", params={"w": w}), ScheduleNode(squared, "b", params={"w": share(w)})
    chunk = ScheduleChunk([a, b])
    chunk.forward(X)
    chunk.backward()
    return a, b


def update(node, *gradients):
    node.params = jax.tree.map(lambda p, *gs: p - sum(gs) / 4, node.params, *gradients)


def test_updating_each_node_on_its_own_is_refused_and_their_sum_is_not():
    a, b = after_one_pass()
    update(a, a.param_grads, b.param_grads)
    assert a.forward(X) == -1
    with pytest.raises(ValueError, match=r"'b'\)\.params\['w'\] and .*'a'.*one shared NNX variable.*sum"):
        update(b, b.param_grads)
    with pytest.raises(ValueError, match="one shared NNX variable"):
        b.forward(X)
    update(b, a.param_grads, b.param_grads)
    assert b.forward(a.forward(X)) == -1
    update(a, a.param_grads)
    with pytest.raises(ValueError, match="one shared NNX variable"):
        update(b, b.param_grads)


def test_a_clone_is_a_parameter_of_its_own():
    a, b = after_one_pass(nnx.clone)
    update(a, a.param_grads)
    update(b, b.param_grads)
    assert (a.forward(X), b.forward(X)) == (1, 0)


def test_nodes_may_start_from_one_model_in_turn_or_be_given_one_update():
    params = {"w": nnx.Param(jnp.float32(2))}
    first = ScheduleNode(scaled, params=params)
    update(first, params)
    second, third = (ScheduleNode(scaled, params=params) for _ in range(2))
    update(second, params, params)
    third.params = second.params
    assert [node.forward(X) for node in (first, second, third)] == [1.5, 1, 1]


def test_a_node_sees_the_current_value_of_a_variable_that_it_closes_over():
    w = nnx.Param(jnp.float32(2))
    node = ScheduleNode(lambda x: w[...] * x)
    assert node.forward(X) == 2
    w[...] = jnp.float32(3)
    assert (node.forward(X), node.backward()) == (3, (3,))
