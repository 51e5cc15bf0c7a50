import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import remat
from remat.pipeline.runtime.updates import mpmd
from tests.helpers import assert_trees_close
from tests.libraries import optional

nnx = optional("flax.nnx")

X = np.ones((4, 6), "float32")


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def loss(params, x):
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w) @ w.T, None), x + params["bias"], params["layers"])
    return jnp.mean(x * params["gain"])


PARAMS = {
    "bias": normal(0, 6),
    "gain": normal(1, 6),
    "layers": normal(2, 5, 6, 8) * np.arange(1, 6, dtype="float32")[:, None, None],
}


@functools.cache
def pipeline():
    return remat.auto_pipeline(loss, devices=jax.devices()[:2], microbatches=2)


def by_path(params):
    return jax.tree.map_with_path(lambda path, _: "still" if path[0].key == "bias" else "trained", params)


def sorted_rows():
    """It mixes the layers, so it needs the whole leaf in one place."""
    return optax.stateless(lambda updates, _: jax.tree.map(lambda u: jnp.sort(u, 0), updates))


TRANSFORMATIONS = {
    "lamb with a mask": optax.lamb(0.1, weight_decay=0.5, mask={"bias": False, "gain": True, "layers": True}),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "labels by path": optax.apply_if_finite(
        optax.multi_transform({"trained": optax.novograd(0.1), "still": optax.set_to_zero()}, by_path), 3
    ),
    "sorted": sorted_rows(),
}


def assert_steps_alike(pipe, tx, params):
    """Returns the placed state."""
    placed, spread, update = pipe.place(params, X), pipe.optimizer(tx), jax.jit(tx.update)
    state, expected_state = spread.init(placed), jax.jit(tx.init)(params)
    for step in range(2):
        grads = jax.tree.map(lambda p, step=step: np.sin(p + step) * p, params)
        expected, expected_state = update(grads, expected_state, params)
        updates, state = spread.update(pipe.place(grads, X), state, placed)
        assert_trees_close(pipe.gather((updates, state)), (expected, expected_state), rtol=1e-4)
        assert [u.sharding for u in jax.tree.leaves(updates)] == [p.sharding for p in jax.tree.leaves(placed)]
    return state


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_updates_and_state_are_those_of_the_own_tree_and_no_layer_moves(name, monkeypatch):
    moved = [0]

    def put(array, sharding):
        if array.sharding.device_set != sharding.device_set and array.committed:
            moved.append(array.size)
        return jax.device_put(array, sharding)

    monkeypatch.setattr(mpmd, "put", put)
    state = assert_steps_alike(pipeline(), TRANSFORMATIONS[name], PARAMS)
    assert sorted(len(own["layers"]) for own in pipeline().place(PARAMS, X)) == [2, 3]
    assert all(leaf.size < PARAMS["layers"].size for leaf in jax.tree.leaves(state))
    assert max(moved) <= {"adafactor": 5 * 8, "sorted": 3 * 6 * 8}.get(name, 1)


def test_an_average_in_the_state_is_placed_as_parameters_are_and_a_gathered_state_resumes():
    pipe, tx = pipeline(), pipeline().optimizer(optax.ema(0.5, debias=False))
    placed = pipe.place(PARAMS, X)
    state = tx.update(placed, tx.init(placed))[1]
    assert_trees_close(state.ema, jax.tree.map(lambda p: p / 2, placed))
    assert_trees_close(tx.update(placed, pipe.gather(state)), tx.update(placed, state))


def test_a_frozen_stack_stays_and_its_labels_compile_once(compiles):
    labelled = optax.multi_transform({"trained": optax.adamw(0.1), "still": optax.set_to_zero()}, by_path)
    pipe, params = pipeline(), PARAMS | remat.frozen({"bias": PARAMS["bias"], "layers": PARAMS["layers"]})
    placed, tx = pipe.place(params, X), pipe.optimizer(labelled)
    updates, state = tx.update(placed, tx.init(placed), placed)
    before = len(compiles)
    updates, state = tx.update(placed, state, placed)
    assert len(compiles) == before
    moves = {name: update.any() for name, update in remat.thaw(pipe.gather(updates)).items()}
    assert moves == {"bias": False, "gain": True, "layers": False}
    assert [x.shape for x in jax.tree.leaves(pipe.gather(state))] == [(), *[PARAMS["gain"].shape] * 2]


def test_an_nnx_model_keeps_its_paths_and_counts_a_shared_variable_once():
    class Model(nnx.Module):
        def __init__(self):
            self.bias = self.gain = nnx.Param(jnp.asarray(PARAMS["bias"]))
            self.layers = nnx.Param(jnp.asarray(PARAMS["layers"]))

    def decayed(mask):
        return optax.chain(optax.masked(optax.lamb(0.1), mask), optax.clip_by_global_norm(0.1))

    pipe = remat.auto_pipeline(
        lambda model, x: loss({name: getattr(model, name)[...] for name in PARAMS}, x),
        devices=jax.devices()[:2],
        microbatches=2,
    )
    placed = pipe.place(Model(), X)
    tx = pipe.optimizer(decayed(jax.tree.map_with_path(lambda path, _: path[0].name == "layers", Model())))
    updates = pipe.gather(tx.update(placed, tx.init(placed), placed)[0])
    plain, once = (
        decayed({"bias": False, "layers": True}),
        {name: PARAMS[name] for name in ("bias", "layers")},
    )
    expected = jax.jit(lambda p: plain.update(p, plain.init(p), p)[0])(once)
    assert updates.bias is updates.gain
    assert_trees_close({"bias": updates.bias[...], "layers": updates.layers[...]}, expected)
