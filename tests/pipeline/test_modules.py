import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

from remat import Pipeline, ScheduleNode
from tests.helpers import assert_trees_close
from tests.libraries import optional
from tests.pipeline.models import WIDTH, assert_matches_whole_batch, batch, squared_error

nn, nnx = optional("flax.linen"), optional("flax.nnx")


def call(module, x):
    return module(x)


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


def test_nnx_and_linen_modules_work_as_they_are():
    dense = nn.Dense(WIDTH)
    params = [nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), dense.init(jax.random.key(0), batch()[0])]
    pipe = Pipeline([call, dense.apply], squared_error, microbatches=2)
    assert_matches_whole_batch(pipe, squared_error, params, *batch())


def test_a_stage_that_mutates_state_is_refused():
    norm = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))
    pipe = Pipeline([lambda _, x: x, call], squared_error, microbatches=2)
    with pytest.raises(ValueError, match=r"stage 1.*mutates module state"):
        pipe.value_and_grad([None, norm], *batch())
    assert not norm.mean[...].any()


def test_a_node_sees_the_current_weights_of_its_module():
    linear = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    for node in (ScheduleNode(linear), ScheduleNode(linear.__call__)):
        for value in (1, 2):
            linear.kernel[...] = jnp.full((2, 2), float(value), jnp.float32)
            node.forward(jnp.ones(2))
            assert node.backward()[0].tolist() == [2 * value] * 2
