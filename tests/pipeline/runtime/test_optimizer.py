import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import remat
from remat import Pipeline
from remat.pipeline.runtime.updates import mpmd
from tests.helpers import assert_trees_close
from tests.pipeline.models import batch, layer, layer_params, squared_error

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


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cut", "auto"])
def test_a_branch_that_is_not_taken_does_not_run(how):
    """A loop that never ends, unless it is the step for it, stands for work that is due every few steps."""

    def update(updates, step, _):
        def costly(u):
            return jax.lax.while_loop(lambda c: c[0] % 3 != 0, lambda c: (c[0] + 3, 2 * c[1]), (step, u))[1]

        def refreshed(updates):
            return jax.tree.map(lambda u: costly(jnp.sort(u)) / optax.tree.norm(updates), updates)

        return jax.lax.cond(step % 3 == 0, refreshed, lambda updates: updates, updates), step + 1

    def loss(params, x):
        return jax.lax.scan(lambda x, own: (layer(own, x), None), x, params)[0].mean()

    plain, params = optax.GradientTransformation(lambda _: jnp.array(0), update), layer_params(2)
    if how == "cut":
        pipe, placed = PIPE, PIPE.place(params)
    else:
        pipe = remat.auto_pipeline(loss, devices=jax.devices()[:2], microbatches=2)
        placed = pipe.place(params := jax.tree.map(lambda *xs: np.stack(xs), *params), batch()[0])
    tx = pipe.optimizer(plain)
    state = tx.init(placed)
    for step in range(2):
        updates, state = tx.update(placed, state)
        assert_trees_close(pipe.gather(updates), jax.jit(update)(params, step, None)[0])


@pytest.mark.slow
def test_a_new_hyperparameter_compiles_nothing(compiles):
    tx, params = PIPE.optimizer(optax.inject_hyperparams(optax.sgd)(1.0)), PIPE.place(layer_params(2))
    state, counts = tx.init(params), []
    for rate in (0.5, 0.25, 0.125, 2.0):
        state.hyperparams["learning_rate"] = rate
        updates, state = tx.update(params, state)
        counts.append(len(compiles))
        assert_trees_close(updates, jax.tree.map(lambda p, rate=rate: -rate * p, layer_params(2)))
    assert counts[1] == counts[-1]


@pytest.mark.slow
def test_frozen_parameters_get_no_moments_but_stay_in_a_copy_of_the_model():
    params = [remat.frozen(layer_params(1)[0]), layer_params(1)[0]]
    placed, matrices = PIPE.place(params), jax.tree.map(lambda p: p.ndim > 1, params)
    plain = optax.adamw(0.1, weight_decay=0.5, mask=matrices)
    tx = PIPE.optimizer(plain)
    updates, state = tx.update(placed, tx.init(placed), placed)
    assert sum(x.size for x in jax.tree.leaves(state)) == 1 + 2 * sum(p.size for p in params[1].values())
    assert_trees_close(updates[1], plain.update(params, plain.init(params), params)[0][1])
    tx = PIPE.optimizer(optax.contrib.schedule_free_sgd(0.1))
    grads = PIPE.value_and_grad(placed, *batch())[1]
    assert_trees_close(tx.update(grads, tx.init(placed), placed)[1].z[0], params[0])


def test_misuse_is_named():
    with pytest.raises(TypeError, match="Give an optax transformation"):
        PIPE.optimizer(optax.adam)
    with pytest.raises(TypeError, match=r"cannot run under jax\.jit"):
        jax.jit(PIPE.optimizer(optax.sgd(1.0)).init)(layer_params(2))
