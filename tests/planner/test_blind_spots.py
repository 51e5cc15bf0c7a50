"""Where a trace hides what the compiler will be given, remat warns or raises, and the way round works."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import remat
from remat._compat import FATAL_ELEMENTS_ON_CPU
from tests.helpers import assert_trees_close, temp_bytes
from tests.planner.toys import assert_promises_kept, chain, chain_args, work

ARGS = WS, X = chain_args()
auto = functools.partial(remat.auto, tile=False)


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("data",), axis_types=(axis_type,))


def test_closed_over_tracers_are_differentiated_within_the_budget():
    budget = int(0.7 * temp_bytes(chain, *ARGS))

    def loss(ws, x):
        return auto(lambda x: chain(ws, x), budget=budget)(x)

    assert_promises_kept(loss, chain, *ARGS, budget=budget)


def test_a_closed_over_batch_gets_no_gradient():
    budget = int(0.7 * temp_bytes(chain, *ARGS))

    def loss(ws, x):
        return auto(lambda ws: chain(ws, x), budget=budget)(ws)

    assert temp_bytes(loss, *ARGS) <= budget


@pytest.mark.parametrize("grad_outside", [False, True])
def test_an_outer_vmap_warns_and_stays_right(grad_outside):
    def step(f):
        if grad_outside:
            return jax.grad(lambda ws, xs: jax.vmap(f, (None, 0))(ws, xs).sum())
        return jax.vmap(jax.grad(f), (None, 0))

    args = WS[:2], jnp.stack([X, 2 * X])
    with pytest.warns(remat.RematWarning, match="Move the vmap inside") as caught:
        grads = jax.jit(step(auto(chain, budget=1.0)))(*args)
    assert_trees_close(grads, jax.jit(step(chain))(*args))
    assert caught[0].filename == __file__


def test_a_collective_over_an_outer_axis_is_refused():
    planned = auto(lambda w, x: jax.lax.pmean(chain([w], x), "data"), budget=1.0)
    mapped = jax.shard_map(
        planned, mesh=mesh_of(AxisType.Auto), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
    )
    for call in (jax.jit(mapped), lambda w, x: jax.vmap(planned, (None, 0), axis_name="data")(w, x[None])):
        with pytest.raises(ValueError, match="the function that contains the shard_map or vmap"):
            call(WS[0], X)


def test_symbolic_shapes_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), "f")
    with pytest.raises(ValueError, match=r"symbolic shapes.*remat\.checkpoint"):
        jax.export.export(jax.jit(jax.grad(auto(chain, budget=0.5))))(WS, x)
    with pytest.raises(ValueError, match="symbolic shapes"):
        remat.report(chain, WS, x)


def test_auto_axes_need_example_arguments():
    mesh = mesh_of(AxisType.Auto)
    args = jax.device_put(ARGS, (jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))))
    planned = auto(chain, budget=0.7)
    planned.plan_for(WS, X[:64])  # no example of these shapes
    with pytest.raises(ValueError, match=r"needs example arguments.*plan_for"):
        temp_bytes(planned, *args)
    budget = planned.plan_for(*args).budget_bytes
    with work() as done:
        assert_promises_kept(planned, chain, *args, budget=budget)
    assert done() == (0, 0)
    assert budget < 0.4 * temp_bytes(chain, *ARGS)


def test_an_example_lends_its_shardings_to_another_gradient():
    mesh = mesh_of(AxisType.Auto)
    args = jax.device_put(ARGS, (jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))))
    planned = auto(chain, budget=(budget := int(0.8 * temp_bytes(chain, *args))))
    planned.plan_for(*args)
    assert temp_bytes(planned, *args, argnums=(0, 1)) <= budget


def test_a_plan_is_not_trusted_for_a_mesh_that_it_never_saw():
    planned = remat.plan(chain, WS[:1], X, budget="1GiB").apply(chain)
    x = jax.device_put(X, jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("data")))
    with pytest.raises(ValueError, match="needs example arguments"):
        jax.jit(planned)(WS[:1], x)


def test_a_ref_is_updated_once():
    def loss(ws, x, calls):
        calls[...] += 1
        return chain(ws, x)

    calls = jax.new_ref(jnp.zeros((), int))
    planned = auto(loss, budget=0.7)
    assert_trees_close(jax.jit(jax.grad(planned))(*ARGS, calls), jax.grad(chain)(*ARGS))
    assert calls[...] == 1


@pytest.mark.skipif(FATAL_ELEMENTS_ON_CPU is None, reason="this compiler takes any size")
def test_a_size_that_kills_the_cpu_compiler_is_refused():
    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    w, x = (jax.ShapeDtypeStruct(shape, "f") for shape in [(8, 2**18), (2**18, 8)])
    with pytest.raises(ValueError, match=r"float32\[262144,262144\].*can crash"):
        remat.plan(loss, w, x, budget=0.5)
    assert remat.report(loss, w, x.update(shape=(2**18 + 16, 8))).peak_bytes > 2**38
