"""Whole steps with the real CUDA compiler. Everything here is compiled, and nothing runs on a GPU."""

import jax
import numpy as np
import optax
import pytest

import remat
from tests.helpers import MIB
from tests.steps.models import loss, total_bytes, training

WS, X = [jax.ShapeDtypeStruct((2048, 4096), "f")] * 6, jax.ShapeDtypeStruct((256, 2048), "f")
WEIGHTS = 6 * 32 * MIB
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
ARGS = WS, jax.eval_shape(ADAMW.init, WS), X
STEP = training(loss, ADAMW)


@pytest.mark.parametrize(("donated", "copies"), [((0, 1), 2.5), ((1,), 3.5)])
def test_the_moments_wait_on_the_host(donated, copies):
    options = {"memory": int(copies * WEIGHTS), "device": "h100", "donate_argnums": donated}
    fitted = remat.fit(STEP, offload=True, **options)
    plan = fitted.plan_for(*ARGS)
    assert total_bytes(fitted, *ARGS) == plan.total_bytes <= copies * WEIGHTS
    assert (len(plan.on_host), plan.host_bytes) == (12, 2 * WEIGHTS)
    assert plan.bytes_by_purpose["optimizer state"] < 1024


def test_host_memory_bounds_what_is_moved():
    options = {"device": "h100", "donate_argnums": (0, 1), "offload": True, "host_memory": WEIGHTS}
    plan = remat.fit(STEP, memory=int(3.5 * WEIGHTS), **options).plan_for(*ARGS)
    assert (len(plan.on_host), plan.host_bytes) == (6, WEIGHTS)
    with pytest.raises(remat.BudgetError, match=r"More host_memory would keep state on the host.* 192 MiB"):
        remat.fit(STEP, memory=int(2.5 * WEIGHTS), **options).plan_for(*ARGS)


def test_sharded_moments_wait_on_the_host():
    mesh = jax.sharding.Mesh(np.array(remat.devices("h100", 2)), ("data",))
    specs = jax.tree.map(lambda x: jax.NamedSharding(mesh, jax.P(*[None, "data"][: x.ndim])), ARGS)
    options = {"in_shardings": specs, "donate_argnums": (0, 1)}
    plan = remat.fit(STEP, memory=int(1.4 * WEIGHTS), offload=True, **options).plan_for(*ARGS)
    assert plan.host_bytes == WEIGHTS


def test_an_assertion_for_a_named_device():
    remat.testing.assert_fits(STEP, *ARGS, device="l4")
    with pytest.raises(AssertionError, match="step does not fit in 512 MiB"):
        remat.testing.assert_fits(remat.fit(STEP, donate_argnums=0), *ARGS, device="l4", memory="512MiB")


def test_memory_defaults_to_what_the_allocator_would_offer():
    fitted = remat.fit(lambda x: -x, device="h100")
    offered = int(0.75 * 84_942_979_072)
    assert fitted.plan_for(X).memory_bytes == offered
    rows = fitted.largest(lambda n: (jax.ShapeDtypeStruct((n, 2**20), "f"),))
    assert rows == offered // (8 * 2**20)
