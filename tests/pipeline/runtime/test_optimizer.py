import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import remat
from remat import Pipeline
from remat.pipeline.runtime import mpmd
from tests.helpers import assert_trees_close
from tests.pipeline.models import layer, layer_params, squared_error

PIPE = Pipeline([layer] * 2, squared_error, microbatches=2)
CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(optax.linear_schedule(0.1, 0, 5)))
TRANSFORMATIONS = {
    "clipped adamw": CLIPPED_ADAMW,
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "apply_if_finite": optax.apply_if_finite(CLIPPED_ADAMW, 3),
    "MultiSteps": optax.MultiSteps(optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.sgd(0.1)), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_updates_equal_those_on_one_device_and_only_scalars_move(name, monkeypatch, compiles):
    moved = []

    def put(array, sharding):
        if array.sharding.device_set != sharding.device_set and array.committed:
            moved.append(array.size)
        return jax.device_put(array, sharding)

    monkeypatch.setattr(mpmd, "put", put)
    plain, spread = TRANSFORMATIONS[name], PIPE.optimizer(TRANSFORMATIONS[name])
    params, placed = layer_params(2), PIPE.place(layer_params(2))
    expected_state, state, update = jax.jit(plain.init)(params), spread.init(placed), jax.jit(plain.update)
    for step in range(3):
        first = len(compiles)
        grads = jax.tree.map(lambda p, step=step: np.sin(p * (step + 1)), params)
        if name == "apply_if_finite" and step == 1:
            grads[1]["b"][0] = np.inf
        expected, expected_state = update(grads, expected_state, params)
        updates, state = spread.update(PIPE.place(grads), state, placed)
        assert_trees_close(updates, expected)
        assert step == 0 or len(compiles) == first
    assert [own["w"].sharding for own in updates] == [own["w"].sharding for own in placed]
    assert max(moved) == 1


def test_frozen_parameters_do_not_decay_and_other_leaves_are_left_out():
    params = PIPE.place([{"w": jnp.ones(2), "act": "relu"}, {"w": remat.frozen(jnp.ones(2))}])
    grads = PIPE.place([{"w": jnp.zeros(2), "act": None}, {"w": remat.frozen(jnp.zeros(2))}])
    tx = PIPE.optimizer(optax.adamw(1.0, weight_decay=0.5))
    updates, _ = tx.update(grads, tx.init(params), params)
    assert [own["w"].tolist() for own in updates] == [[-0.5, -0.5], [0, 0]]


def test_misuse_is_named():
    with pytest.raises(TypeError, match="Give an optax transformation"):
        PIPE.optimizer(optax.adam)
    with pytest.raises(TypeError, match=r"cannot run under jax\.jit"):
        jax.jit(PIPE.optimizer(optax.sgd(1.0)).init)(layer_params(2))
