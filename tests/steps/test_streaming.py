"""State on the host. A CPU has no memory apart from that, so tests/cuda checks the bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import remat
from remat.graph.ir import flatten
from remat.steps import streaming
from remat.steps.state import read_early, successors
from tests.steps.models import ADAM, X, assert_close, loss, normal, training

WS = [normal(0, 8, 16, scale=0.2), normal(1, 8, 16, scale=0.2)]
OPTIMIZERS = {
    "clipped adamw": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2, eps=1e-3)),
    "lamb": optax.lamb(1e-2, eps=1e-3),
    "MultiSteps": optax.MultiSteps(ADAM, 2),
    "apply_if_finite": optax.apply_if_finite(optax.sgd(0.1, 0.9, nesterov=True), 3),
    "muon": optax.contrib.muon(1e-2),
}


def on_host(tree, count=1, spec=()):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:count]), ("device",))
    host = jax.NamedSharding(mesh, jax.P(*spec), memory_kind="pinned_host")
    return jax.tree.map(lambda x: jax.device_put(np.array(x), host) if x.ndim else np.array(x), tree)


def kinds(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.ndim}


@pytest.fixture(autouse=True)
def _slices_of_three_rows(monkeypatch):
    monkeypatch.setattr(streaming, "_LEAST_SLICE_BYTES", 1)
    monkeypatch.setattr(streaming, "_MOST_SLICES", 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_stays_on_the_host_and_the_steps_are_the_same(name):
    tx, ws = OPTIMIZERS[name], [normal(2, 11, 16, scale=0.2)]
    x, plain = normal(3, 32, 11), jax.jit(training(loss, tx))
    fitted = remat.fit(training(remat.auto(loss), tx), memory="1GiB", offload=True, donate_argnums=(0, 1))
    ours, theirs = (ws, on_host(tx.init(ws))), (ws, tx.init(ws))
    for _ in range(3):
        ours, theirs = fitted(*ours, x)[:2], plain(*theirs, x)[:2]
        assert (kinds(ours[0]), kinds(ours[1])) == ({"device"}, {"pinned_host"})
        assert_close(jax.tree.map(np.array, ours), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [("device",), (None, "device")])
def test_sharded_state(spec):
    state = on_host(ADAM.init(WS), 2, spec)
    device = jax.NamedSharding(state[0].mu[0].sharding.mesh, jax.P(*spec))
    got = remat.fit(training(loss), memory="1GiB", offload=True)(jax.device_put(WS, device), state, X)
    assert got[1][0].nu[1].sharding == state[0].nu[1].sharding
    assert_close(got, jax.jit(training(loss))(WS, ADAM.init(WS), X))


@pytest.mark.slow
def test_a_call_moves_the_state_that_its_plan_has_on_the_host():
    fitted = remat.fit(training(loss), memory="1GiB", offload=True, donate_argnums=1)
    plan = fitted.plan_for(WS, on_host(ADAM.init(WS)), X)
    assert plan.on_host == tuple(f"state[0].{moment}[{n}]" for moment in ("mu", "nu") for n in (0, 1))
    got = fitted(WS, state := ADAM.init(WS), X)
    assert state[0].mu[0].is_deleted()
    assert kinds(got[1]) == {"pinned_host"}
    assert_close(got, jax.jit(training(loss))(WS, ADAM.init(WS), X))


def test_state_is_known_by_its_path_and_by_when_it_is_read():
    def step(w, state, x):
        moment = 0.9 * state["m"] + jax.grad(lambda w: jnp.sin(w.astype("float16") * x).sum())(w)
        return {"m": moment}, w - moment

    graph = flatten(jax.make_jaxpr(step)(np.ones(3), {"m": np.ones(3)}, 1.0))
    assert successors(graph, ["w", "state['m']", "x"], ["[0]['m']", "[1]"]) == {0: 1, 1: 0}
    assert read_early(graph) == {0, 2}
