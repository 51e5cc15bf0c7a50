from types import SimpleNamespace

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.errors import TraceContextError

import remat
from tests.helpers import assert_trees_close
from tests.libraries import optional

nnx = optional("flax.nnx")

H = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
XS = np.stack([H * i for i in range(4)])


def python_scan(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, jnp.stack(ys)


class EquinoxCell(eqx.Module):
    w: jax.Array
    activation: object = jnp.tanh
    repeats: int = 2

    def __call__(self, h, x):
        for _ in range(self.repeats):
            h = self.activation(h * self.w + x)
        return h, h.sum()


@pytest.mark.parametrize("role", ["function", "carry", "inputs"])
def test_an_equinox_module_with_settings(role):
    def carried(state, x):
        h, y = state[0](state[1], x)
        return (state[0], h), y

    def loss(cell):
        if role == "function":
            return remat.scan(cell, H, XS)[0].sum()
        if role == "carry":
            (same, h), _ = remat.scan(carried, (cell, H), XS)
            assert (same.activation, same.repeats) == (jnp.tanh, 2)
            return h.sum()
        stacked = EquinoxCell(jnp.stack([cell.w] * len(XS)))
        return remat.scan(lambda h, layer: layer[0](h, layer[1]), H, (stacked, XS))[0].sum()

    cell = EquinoxCell(jnp.full(3, 0.5))
    expected = eqx.filter_jit(eqx.filter_grad(lambda cell: python_scan(cell, H, XS)[0].sum()))(cell)
    assert_trees_close(eqx.filter_jit(eqx.filter_grad(loss))(cell), expected)


class NnxCell(nnx.Module):
    def __init__(self, seed=0):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=seed))
        self.calls = nnx.Variable(0)

    def step(self, h, x):
        self.calls.set_value(self.calls.get_value() + 1)
        h = self.dropout(jnp.tanh(self.norm(h + x)))
        return h, h


def state_of(cell):
    return (
        cell.norm.mean[...],
        cell.norm.var[...],
        cell.dropout.rngs.count[...],
        jnp.asarray(cell.calls.get_value()),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("role", "checkpoints"), [("method", None), ("method", 2), ("carry", None)])
def test_nnx_state_is_updated_once_per_step(role, checkpoints):
    def carried(state, x):
        h, y = state[0].step(state[1], x)
        return (state[0], h), y

    def loss(cell):
        if role == "method":
            return jnp.sum(remat.scan(cell.step, H, XS, checkpoints=checkpoints)[1] * XS)
        (same, _), ys = remat.scan(carried, (cell, H), XS)
        assert same is cell
        return jnp.sum(ys * XS)

    ours, plain = NnxCell(), NnxCell()
    expected = nnx.jit(nnx.grad(lambda cell: jnp.sum(python_scan(cell.step, H, XS)[1] * XS)))(plain)
    assert_trees_close(nnx.jit(nnx.grad(loss))(ours), expected, rtol=1e-4)
    assert_trees_close(state_of(ours), state_of(plain))


def test_stacked_nnx_layers_each_update_their_own_state():
    layers = nnx.vmap(lambda _: nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0)))(jnp.arange(2))
    remat.scan(lambda h, layer: (layer(h) + 4, None), H, layers)
    np.testing.assert_allclose(layers.mean[...], [H.mean(0) / 2, [2, 2, 2]], atol=1e-6)


def test_an_nnx_counter_that_starts_as_a_python_number():
    cell = NnxCell()
    remat.scan(lambda h, x: cell.step(h, x), H, XS)
    assert cell.calls.get_value() == len(XS)


def test_nnx_state_is_carried_from_a_closed_over_dict():
    direct, held = NnxCell(), {"cell": NnxCell()}
    expected = remat.scan(direct.step, H, XS)
    assert_trees_close(remat.scan(lambda h, x: held["cell"].step(h, x), H, XS), expected)
    assert_trees_close(nnx.state(held["cell"], nnx.BatchStat), nnx.state(direct, nnx.BatchStat))


def test_nnx_state_that_cannot_be_carried_raises():
    cell = NnxCell()
    hidden = SimpleNamespace(cell=cell)
    with pytest.raises(TraceContextError):
        remat.scan(lambda h, x: hidden.cell.step(h, x), H, XS)
    with pytest.raises(ValueError, match="cannot carry a model's state"):
        remat.chunked(cell.step, size=2)(H, H)


class LinenRnn(nn.Module):
    scan: object
    extra: object = None

    @nn.compact
    def __call__(self, xs):
        dense, norm = nn.Dense(3), nn.BatchNorm(use_running_average=False, momentum=0.5)

        def step(h, x):
            h = jnp.tanh(norm(dense(h) + x))
            return h, self.extra(self, h) if self.extra else h

        return jnp.sum(self.scan(step, H, xs)[1] * xs)


def test_linen_keeps_its_names_and_mutable_collections():
    def results(scan):
        model = LinenRnn(scan)
        variables = jax.jit(model.init)(jax.random.key(0), XS)

        def loss(params):
            return model.apply({**variables, "params": params}, XS, mutable=["batch_stats"])

        (value, state), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(variables["params"])
        return variables, value, state, grads["Dense_0"]["kernel"]

    assert_trees_close(results(remat.scan), results(python_scan), rtol=1e-3)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda _, h: nn.Dropout(0.5, deterministic=False)(h), "same numbers"),
        (lambda module, h: h * module.sow("activations", "h", h), "activations/h"),
    ],
)
def test_linen_state_that_cannot_be_carried_raises(extra, message):
    rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(LinenRnn(remat.scan, extra).init, rngs, XS)
