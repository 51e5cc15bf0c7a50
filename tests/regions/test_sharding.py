import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import remat
from remat import policies
from tests.helpers import assert_trees_close
from tests.regions.meters import runs

W, X = (
    np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4),
    np.linspace(0, 1, 8, dtype="float32").reshape(2, 4),
)
POLICIES = pytest.mark.parametrize("policy", [None, policies.selective(["exp"])], ids=repr)


def placed(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)
    return mesh, jax.device_put(
        (W, X), (NamedSharding(mesh, P(None, "model")), NamedSharding(mesh, P("data")))
    )


def layer(w, x):
    return jnp.sin(jnp.exp(x @ w))


def step(f):
    return lambda w, x: (f(w, x), jax.grad(lambda w, x: f(w, x).sum(), (0, 1))(w, x))


def assert_same(ours, plain):
    assert_trees_close(ours, plain)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@POLICIES
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_results_and_gradients_keep_their_shardings(kind, policy):
    mesh, args = placed(kind)
    ours = remat.checkpoint(layer, policy=policy)
    assert_same(ours(*args), layer(*args))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(step(ours))(*args), jax.jit(step(layer))(*args))


@POLICIES
@pytest.mark.parametrize("region_outside", [False, True])
def test_with_shard_map_and_collectives(region_outside, policy):
    mesh, args = placed(AxisType.Auto)

    def body(w, x):
        return jax.lax.psum(jax.lax.map(lambda x: layer(w, x), x), "model")

    mapped = jax.shard_map(mesh=mesh, in_specs=(P(None, "model"), P("data")), out_specs=P("data"))
    region = remat.checkpoint(policy=policy)
    ours = region(mapped(body)) if region_outside else mapped(region(body))
    assert_same(jax.jit(step(ours))(*args), jax.jit(step(mapped(body)))(*args))
    assert runs(lambda w, x: ours(w, x).sum(), *args)["exp"] == (1 if policy is not None else 2)
