import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

from remat import Pipeline, ScheduleNode, frozen
from tests.helpers import assert_trees_close
from tests.libraries import optional
from tests.pipeline.models import WIDTH, assert_matches_whole_batch, batch, squared_error

nn, nnx = optional("flax.linen"), optional("flax.nnx")


def call(module, x):
    return module(x)


@pytest.mark.slow
def test_equinox_modules_train_as_they_are():
    def stage(module, x):
        return jax.vmap(module)(x)

    modules = [eqx.nn.MLP(WIDTH, WIDTH, 4, 1, key=jax.random.key(seed)) for seed in range(2)]
    pipe, (x, labels) = Pipeline([stage] * 2, squared_error, microbatches=2), batch()
    params = pipe.place(modules)
    loss, grads = pipe.value_and_grad(params, x, labels)
    whole = eqx.filter_value_and_grad(lambda m: squared_error(stage(m[1], stage(m[0], x)), labels))
    assert_trees_close((loss, grads), eqx.filter_jit(whole)(modules))
    tx = pipe.optimizer(optax.sgd(0.1))
    params = eqx.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert pipe.value_and_grad(params, x, labels)[0] < loss


def test_an_equinox_state_among_the_params_gets_what_filter_grad_gives_it_unless_frozen():
    def stage(pair, x):
        return x * pair[1].get(pair[0])

    pair, (x, labels) = eqx.nn.make_with_state(eqx.nn.StateIndex)(jnp.ones(WIDTH)), batch()
    pipe = Pipeline([stage], squared_error, microbatches=2)
    expected = eqx.filter_grad(lambda pair: squared_error(stage(pair, x), labels))(pair)
    assert_trees_close(*map(jax.tree.leaves, (pipe.value_and_grad([pair], x, labels)[1], expected)))
    (gradient,) = jax.tree.leaves(pipe.value_and_grad([(pair[0], frozen(pair[1]))], x, labels)[1])
    assert not gradient.any()


def test_nnx_and_linen_modules_work_as_they_are():
    dense = nn.Dense(WIDTH)
    params = [nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), dense.init(jax.random.key(0), batch()[0])]
    pipe = Pipeline([call, dense.apply], squared_error, microbatches=2)
    assert_matches_whole_batch(pipe, squared_error, params, *batch())


def test_a_node_sees_the_current_weights_of_its_module():
    linear = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    for node in (ScheduleNode(linear), ScheduleNode(linear.__call__)):
        for value in (1, 2):
            linear.kernel[...] = jnp.full((2, 2), float(value), jnp.float32)
            node.forward(jnp.ones(2))
            assert node.backward()[0].tolist() == [2 * value] * 2


def tied_layers():
    """Three layers with one kernel: two in the first stage, and one in the second."""
    a, b, c = (nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(seed)) for seed in range(3))
    b.kernel = c.kernel = a.kernel
    return nnx.Sequential(nnx.Sequential(a, jnp.tanh, b), c)


def trained_by_flax(tx, x, labels):
    model = tied_layers()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: squared_error(m(x), labels))(m)))
    for _ in range(2):
        step(model, optimizer)
    return model


def test_a_variable_that_is_shared_within_and_between_stages_trains_as_one():
    plain, (x, labels) = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, 0.9)), batch()
    pipe = Pipeline([call] * 2, squared_error, microbatches=2)
    params, tx = pipe.place(list(tied_layers().layers)), pipe.optimizer(plain)
    state = tx.init(params)
    for _ in range(2):
        updates, state = tx.update(pipe.value_and_grad(params, x, labels)[1], state, params)
        params = optax.apply_updates(params, updates)
    first, second = pipe.gather(params)
    assert first.layers[0].kernel is first.layers[2].kernel is second.kernel
    assert_trees_close([first, second], list(trained_by_flax(plain, x, labels).layers))


@pytest.mark.parametrize("update", ["by a map", "in place"])
def test_a_node_trains_a_shared_variable_as_one(update):
    model, (x, labels) = tied_layers(), batch()
    node = ScheduleNode(lambda m, x: squared_error(m(x), labels), params=model)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(2):
        for _ in range(2):
            node.forward(x)
            node.backward()
        if update == "in place":
            optimizer.update(model, node.param_grads)
        else:
            node.params = jax.tree.map(lambda p, g: p - 0.1 * g, node.params, node.param_grads)
        node.clear_grads()
    assert_trees_close(node.params, trained_by_flax(optax.sgd(0.2), x, labels))
    apart = jax.tree.map(jnp.copy, node.params)
    apart.layers[1].kernel[...] += 1
    with pytest.raises(ValueError, match="one shared variable"):
        node.params = apart


def test_each_place_of_a_shared_input_gets_its_whole_gradient():
    weight, plain = nnx.Param(jnp.float32(3)), jnp.float32(5)
    node = ScheduleNode(lambda xs: xs[0][...] * xs[2][...] + xs[1] * xs[3])
    node.forward([weight, plain, weight, plain])
    assert node.backward() == (6, 5, 6, 5)
