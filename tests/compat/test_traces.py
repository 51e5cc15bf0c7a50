import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import AxisType, Mesh, NamedSharding

from remat.compat import traces

X = np.ones(2, np.float32)


def mesh_of(axis_type=AxisType.Auto):
    return Mesh(np.array(jax.devices()[:2]), ("x",), (axis_type,))


@pytest.mark.parametrize(
    "differentiate",
    [jax.vjp, jax.linearize, lambda f, x: jax.jvp(f, (x,), (x,)), lambda f, x: jax.vjp(jax.grad(f), x)],
    ids=["vjp", "linearize", "jvp", "twice"],
)
def test_a_derivative_tracer_holds_its_primal(differentiate):
    seen, x = [], jnp.float32(2)
    differentiate(lambda y: seen.append(traces.innermost(y)) or y, x)
    assert seen[0] is x


@pytest.mark.parametrize("transform", [jax.make_jaxpr, jax.vmap])
def test_no_other_tracer_has_a_primal(transform):
    seen = []
    transform(lambda x: seen.append(traces.innermost(x) is x) or x)(X)
    assert seen == [True]


def test_only_a_placed_array_is_committed():
    placed = jax.device_put(X, jax.devices()[1])
    assert [traces.committed_sharding(x) for x in (X, jnp.asarray(X), placed)] == [
        None,
        None,
        placed.sharding,
    ]


def test_a_type_shows_its_memory_space():
    jaxpr = jax.make_jaxpr(lambda x: (x, jax.device_put(x, jax.memory.Space.Host)))(X)
    assert list(map(traces.is_in_host_memory, jaxpr.out_avals)) == [False, True]


def test_an_abstract_mesh_remembers_its_kind_of_device():
    assert traces.device_kind_of(mesh_of().abstract_mesh) == "cpu"
    assert traces.device_kind_of(jax.sharding.AbstractMesh((2,), ("x",))) is None


def test_a_constraint_names_its_mesh():
    sharding = NamedSharding(mesh_of(), jax.P("x"))
    jaxpr = jax.make_jaxpr(jax.jit(lambda x: jax.lax.with_sharding_constraint(x, sharding)))(X)
    assert sharding.mesh in set(traces.named_meshes(jaxpr))


@pytest.mark.parametrize(("check", "needed"), [(checkify.check, True), (checkify.debug_check, False)])
def test_a_check_says_whether_it_is_for_debugging(check, needed):
    assert traces.needs_checkify(jax.make_jaxpr(lambda x: check(x > 0, "negative"))(1.0)) is needed


def test_zeros_keep_an_explicit_sharding():
    aval = jax.typeof(jax.device_put(X, NamedSharding(mesh_of(AxisType.Explicit), jax.P("x"))))
    assert jax.make_jaxpr(lambda: traces.zeros_like(aval))().out_avals == [aval]


def test_a_batching_rule_is_told_the_size_of_the_axis(monkeypatch):
    sizes, probe = [], Primitive("probe")

    def rule(axis, operands, dims):
        sizes.append(axis.size)
        return *operands, *dims

    monkeypatch.setitem(batching.fancy_primitive_batchers, probe, rule)
    jax.vmap(probe.bind)(X)
    assert sizes == [2]
