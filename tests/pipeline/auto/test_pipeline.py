import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import remat
from tests.helpers import assert_trees_close
from tests.libraries import optional
from tests.pipeline.auto.models import (
    WIDTH,
    check,
    lm_loss,
    lm_params,
    mlp,
    mlp_params,
    normal,
    pipeline,
    tokens,
)

nnx = optional("flax.nnx")

X = normal(7, 4, WIDTH)


def mlp_loss(params, x):
    return (mlp(params, x) ** 2).mean()


@pytest.mark.parametrize("schedule", ["zb-h1", "zb-v"])
def test_schedules_place_each_stage_on_its_rank(schedule):
    pipe, placed = check(lm_loss(), lm_params(6), tokens(), schedule=schedule)
    for stage, tree in enumerate(placed):
        devices = {device for leaf in jax.tree.leaves(tree) for device in leaf.devices()}
        assert devices <= {jax.devices()[pipe.schedule.rank_of(stage)]}
    assert sum(leaf.size for leaf in jax.tree.leaves(placed)) == sum(
        a.size for a in jax.tree.leaves(lm_params(6))
    )


def test_skip_connections_and_batch_inputs_reach_their_readers():
    def loss(params, batch):
        skip = jnp.tanh(batch["x"] @ params[0])
        choice = skip.argmax(1)
        y = mlp(params[1:3], skip) + batch["middle"]
        y = mlp(params[3:], y) * skip + batch["scale"] * jax.nn.one_hot(choice, WIDTH)
        return ((y - batch["x"]) ** 2).mean()

    batch = {"x": X, "middle": normal(8, 4, WIDTH), "scale": np.float32(0.5), "unused": np.arange(4)}
    _, placed = check(loss, mlp_params(4), batch, ranks=4)
    assert [len(jax.tree.leaves(stage)) for stage in placed] == [1, 1, 1, 1]


def test_more_devices_than_layers():
    check(mlp_loss, mlp_params(2), X, ranks=4)


def test_training_with_clipping_matches_the_unsplit_model():
    loss, params, ids = lm_loss(), lm_params(3), tokens()
    tx = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9))
    pipe = pipeline(loss)
    placed = pipe.place(params, ids)
    spread = pipe.optimizer(tx)
    state, placed_state = tx.init(params), spread.init(placed)

    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params, ids), state)
        return optax.apply_updates(params, updates), state

    for _ in range(2):
        params, state = step(params, state)
        updates, placed_state = spread.update(pipe.value_and_grad(placed, ids)[1], placed_state)
        placed = optax.apply_updates(placed, updates)
    assert_trees_close(pipe.gather((placed, placed_state)), (params, state))


@pytest.mark.slow
def test_placed_parameters_serve_other_batch_shapes_and_each_is_traced_once():
    traced = []

    def loss(params, ids):
        traced.append(ids.shape)
        return lm_loss()(params, ids)

    params, pipe, reference = lm_params(3), pipeline(loss), jax.jit(jax.value_and_grad(lm_loss()))
    placed = pipe.place(params, tokens())
    for ids in (tokens(3, 40), tokens(3, 40)):
        value, gradients = pipe.value_and_grad(placed, ids)
        assert_trees_close((value, pipe.gather(gradients)), reference(params, ids))
    assert sorted(traced) == sorted([(4, 5), (2, 5), (3, 40), (2, 40), (1, 40)])


def test_frozen_unused_and_integer_parameters():
    def loss(params, x):
        return mlp_loss([params["first"], params["second"]], x[:, params["order"]])

    first, second = mlp_params()
    params = {"second": second, "first": remat.frozen(first), "order": np.arange(WIDTH)[::-1], "spare": first}
    pipe = pipeline(loss)
    gradients = pipe.gather(pipe.value_and_grad(pipe.place(params, X), X, loss_scale=128.0)[1])
    expected = jax.grad(lambda w: loss(params | {"second": w}, X))(second)
    assert_trees_close(
        gradients, {"first": remat.frozen(0 * first), "second": expected, "order": None, "spare": 0 * first}
    )
    assert list(gradients) == list(params)


def test_an_equinox_model():
    def loss(model, x):
        return (jax.vmap(model)(x) ** 2).mean()

    model = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, depth=1, key=jax.random.key(0))
    pipe = pipeline(loss)
    placed = pipe.place(model, X)
    assert [stage.layers[1].bias is None for stage in placed] == [True, False]
    assert_trees_close(pipe.gather(pipe.value_and_grad(placed, X)[1]), eqx.filter_grad(loss)(model, X))
    assert_trees_close(loss(pipe.gather(placed), X), loss(model, X))


class Shared(nnx.Module):
    def __init__(self):
        self.first, self.middle = (nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(seed)) for seed in range(2))
        self.last = self.first


def test_an_nnx_model_with_a_shared_layer():
    def loss(model, x):
        return (model.last(model.middle(jnp.tanh(model.first(x)))) ** 2).mean()

    model, pipe = Shared(), pipeline(loss)
    gradients = pipe.gather(pipe.value_and_grad(pipe.place(model, X), X)[1])
    assert gradients.last is gradients.first
    graphdef, state = nnx.split(model, graph=True)
    expected = jax.grad(lambda state: loss(nnx.merge(graphdef, state), X))(state)
    assert_trees_close(gradients.first.kernel.get_value(), expected["first"]["kernel"].get_value())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_stages_on_sub_meshes(axis_type):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("stage", "data", "model"), axis_types=(axis_type,) * 3)
    params, batch = {"w": normal(0, 4, WIDTH, WIDTH), "gain": normal(1, WIDTH)}, normal(2, 8, WIDTH)

    def loss(params, x):
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["w"])
        return (x * params["gain"]).sum() / (x.size + 1)

    pipe = remat.auto_pipeline(loss, devices=mesh, microbatches=2)
    x = jax.device_put(batch, NamedSharding(mesh, jax.P("data")))
    placed = pipe.place(
        params | {"gain": jax.device_put(params["gain"], NamedSharding(mesh, jax.P("model")))}, x
    )
    assert placed[1]["gain"].addressable_shards[0].data.shape == (WIDTH // 2,)
    value, gradients = pipe.value_and_grad(placed, x)
    assert_trees_close((value, pipe.gather(gradients)), jax.value_and_grad(loss)(params, batch))


def test_parameters_that_were_not_placed_are_refused():
    pipe = pipeline(mlp_loss)
    with pytest.raises(ValueError, match=r"Call place\(params, batch\) first"):
        pipe.value_and_grad(mlp_params(), X)
    placed = pipe.place(mlp_params(), X)
    for wrong in (mlp_params(), placed[::-1], placed[:1], jax.tree.map(lambda w: w[:1], placed)):
        with pytest.raises(ValueError, match="must be what `place` returned"):
            pipe.value_and_grad(wrong, X)
    with pytest.raises(ValueError, match="already placed"):
        pipe.place(placed, X)


@pytest.mark.parametrize(
    ("loss", "batch", "options", "message"),
    [
        (mlp, X, {}, r"must be a scalar, but it is float32\[4, 8\]"),
        (lambda p, x: (mlp_loss(p, x), x), X, {}, "pass has_aux=True"),
        (mlp_loss, X, {"has_aux": True}, r"must return \(loss, metrics\)"),
        (mlp_loss, X, {"reduction": "weighted"}, r"must return \(sum, weight\)"),
        (mlp_loss, X, {"reduction": "max"}, "reduction='max'"),
        (mlp_loss, {"a": X, "b": X[:3]}, {}, r"batch\['b'\] has 3 rows, but batch\['a'\] has 4"),
        (mlp_loss, X, {"chunks": 2}, "1 stage on each rank"),
    ],
)
def test_bad_input_is_explained(loss, batch, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pipeline(loss, **options).place(mlp_params(), batch)


def test_a_loss_of_too_many_ops_is_refused_before_it_is_flattened():
    def doubled(f):
        return jax.jit(lambda x: f(f(x)))

    deep = functools.reduce(lambda f, _: doubled(f), range(18), jnp.sin)
    with pytest.raises(ValueError, match="more than 250,000 ops"):
        pipeline(lambda params, x: deep(mlp(params, x)).mean()).place(mlp_params(), normal(0, 4, WIDTH))
