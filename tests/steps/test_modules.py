"""NNX and Equinox modules as the arguments of a whole step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import remat
from remat.testing import assert_compiles
from tests.steps.models import ADAM, X, assert_close

pytestmark = pytest.mark.slow


def test_nnx_state_changes_in_place_and_what_is_donated_stays_usable():
    def built():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(8, 64, rngs=rngs), nnx.BatchNorm(64, use_bias=False, rngs=rngs), jnp.tanh
        model = nnx.Sequential(*layers, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(64, 8, rngs=rngs))
        return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    def training(mark):
        def step(model, optimizer, x, scale):
            value, grads = nnx.value_and_grad(mark(lambda model: scale * (model(x) ** 2).mean()))(model)
            optimizer.update(model, grads)
            return value

        return step

    ours, theirs, plain = built(), built(), nnx.jit(training(lambda loss: loss))
    whole = remat.fit(training(remat.auto), memory="1GiB", donate_argnums=(0, 1)).plan_for(*ours, X, 1.0)
    memory = int(0.9 * whole.total_bytes)
    fitted = remat.fit(training(remat.auto), memory=memory, donate_argnums=(0, 1))
    plan, kernel = fitted.plan_for(*ours, X, 1.0), ours[0].layers[0].kernel[...]
    assert plan.total_bytes <= memory
    assert {"model", "optimizer"} <= {each.where for each in plan.expenses}
    assert plan.bytes_by_purpose["optimizer state"] >= 2 * kernel.nbytes
    for scale in (1.0, 2.0, 3.0):
        assert_close(fitted(*ours, X, scale), plain(*theirs, X, scale))
    assert kernel.is_deleted()
    for kind in (nnx.BatchStat, nnx.RngCount, nnx.All(nnx.Param, nnx.PathContains("kernel"))):
        assert_close(nnx.state(ours[0], kind), nnx.state(theirs[0], kind))


def test_equinox_modules_with_functions_and_shardings():
    def training(mark):
        def step(model, state, x):
            grads = eqx.filter_grad(mark(lambda model: (jax.vmap(model)(x) ** 2).mean()))(model)
            updates, state = ADAM.update(grads, state)
            return eqx.apply_updates(model, updates), state

        return step

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    rows, whole = jax.NamedSharding(mesh, jax.P("rows")), jax.NamedSharding(mesh, jax.P())
    model = eqx.nn.MLP(8, 8, 32, 2, jnp.tanh, key=jax.random.key(0))
    args = model, ADAM.init(eqx.filter(model, eqx.is_array)), X
    options = {"in_shardings": (whole, whole, rows), "out_shardings": whole}
    fitted = remat.fit(training(remat.auto), memory="1MiB", **options)
    got, want = fitted(*args), eqx.filter_jit(training(lambda loss: loss))(*args)
    assert_close(eqx.filter(got, eqx.is_array), eqx.filter(want, eqx.is_array))
    assert got[0].activation is jnp.tanh
    assert got[0].layers[0].weight.sharding == whole
    assert fitted.plan_for(*args).bytes_by_purpose["other arguments"] == X.nbytes // 2
    again = fitted(*got, X)
    with assert_compiles(at_most=0):
        fitted(*again, X)


def test_repeated_calls_follow_a_modules_settings_arrays_and_numbers():
    class Scale(eqx.Module):
        w: jax.Array
        by: float
        act: object

    def scaled(module, x):
        return {"y": module.act(module.w * x) / module.by, "module": module}

    fitted, w = remat.fit(scaled, memory="1MiB"), jnp.arange(1.0, 3.0)
    modules = [Scale(w, by, act) for by in (2.0, 0.0, -0.0, jnp.asarray(4.0)) for act in (jnp.sin, jnp.cos)]
    for x in (0.5, 0.25, np.float32(3), 2.0):
        for module in modules:
            module = eqx.tree_at(lambda m: m.w, module, w * x)
            got, want = fitted(module, x), scaled(module, x)
            assert list(got) == ["y", "module"]
            assert eqx.tree_equal(got["module"], module)
            np.testing.assert_allclose(got["y"], want["y"], rtol=1e-5)


def test_a_fitted_nnx_module_with_no_variables_follows_its_mode():
    dropout, x = nnx.Dropout(0.5), jnp.ones(16)
    fitted = remat.fit(lambda x, key: dropout(x, rngs=key), memory="1MiB")
    assert not fitted(x, jax.random.key(0)).all()
    dropout.eval()
    assert fitted(x, jax.random.key(0)).all()
