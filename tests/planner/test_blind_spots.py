"""Where a trace hides what the compiler will be given, the budget still holds or remat raises."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import remat
from remat.compat.versions import FATAL_ELEMENTS_ON_CPU, names_in_rules_are_saved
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


def train(f):
    def steps(ws, x):
        return jax.lax.scan(lambda ws, _: (jax.grad(f)(ws, x), None), ws, length=2)[0]

    return steps


def summed(f):
    return lambda ws, xs: f(ws, xs).sum()


def mapped(f):
    return jax.vmap(f, (None, 0))


UNDER_VMAP = {
    "vmap of grad": lambda f: mapped(jax.grad(f)),
    "grad of vmap": lambda f: jax.grad(summed(mapped(f))),
    "vmap of jit of grad": lambda f: mapped(jax.jit(jax.grad(f))),
    "vmap of grad of jit": lambda f: mapped(jax.grad(jax.jit(f))),
    "grad of vmap of jit": lambda f: jax.grad(summed(mapped(jax.jit(f)))),
    "vmap of a training scan": lambda f: mapped(train(f)),
}
BATCHED = WS[:2], jnp.stack([X, 2 * X])


@pytest.fixture(scope="module")
def fitted():
    return auto(chain, budget=1.0)


@pytest.mark.parametrize("name", UNDER_VMAP)
def test_a_gradient_under_an_outer_vmap_is_refused(fitted, name):
    with pytest.raises(remat.BudgetError, match=r"test_blind_spots\.py:\d+, is under a vmap of 2"):
        jax.jit(UNDER_VMAP[name](fitted)).lower(*BATCHED)


NO_BATCHED_GRADIENT = {
    "evaluation": mapped,
    "forward mode": lambda f: mapped(lambda ws, x: jax.jvp(lambda x: f(ws, x), (x,), (x,))),
    "hessian": lambda f: lambda ws, xs: jax.hessian(f)(ws, xs[0]),
    "lax.map": lambda f: lambda ws, xs: jax.lax.map(lambda x: jax.grad(f)(ws, x), xs),
    "a batch of one": lambda f: lambda ws, xs: mapped(jax.grad(f))(ws, xs[:1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_BATCHED_GRADIENT)
def test_other_uses_of_vmap_are_right(fitted, name):
    assert_trees_close(*(jax.jit(NO_BATCHED_GRADIENT[name](f))(*BATCHED) for f in (fitted, chain)))


def test_a_budget_with_room_for_the_whole_batch_is_not_refused(fitted):
    with pytest.raises(remat.BudgetError) as refusal:
        jax.jit(mapped(jax.grad(fitted))).lower(*BATCHED)
    budget = refusal.value.minimum_bytes
    step = jax.jit(mapped(jax.grad(auto(chain, budget=budget)))).lower(*BATCHED).compile()
    assert step.memory_analysis().temp_size_in_bytes <= budget
    assert_trees_close(step(*BATCHED), jax.jit(mapped(jax.grad(chain)))(*BATCHED))


def test_a_gradient_that_jit_hid_only_in_part_is_measured_too():
    planned = auto(lambda gain, ws: gain * chain(ws, X), budget=1.0)
    with pytest.raises(remat.BudgetError, match="hid from the plan"):
        temp_bytes(lambda gain, ws: jax.jit(lambda ws: planned(gain, ws))(ws), 1.0, WS, argnums=(0, 1))


def test_a_loss_that_closes_over_a_tracer_leaks_nothing():
    def loss(ws, x):
        return auto(lambda ws: chain(ws, x), budget="1GiB")(ws)

    with jax.checking_leaks():
        assert_trees_close(jax.jit(jax.grad(jax.jit(loss)))(WS[:1], X), jax.grad(chain)(WS[:1], X))


def test_a_planned_loss_is_the_same_program_as_a_plain_one():
    plan = remat.plan(chain, WS[:1], X, budget="1GiB")
    assert_trees_close(jax.jit(plan.apply(auto(chain, budget="1GiB")))(WS[:1], X), chain(WS[:1], X))


@pytest.mark.slow
def test_a_gradient_that_jit_hid_is_measured_when_it_shows():
    def loss(gain, ws, x):
        return gain * chain(ws, x)

    args = jnp.float32(1), *ARGS
    budget = int(0.7 * temp_bytes(loss, *args, argnums=1))
    with pytest.raises(remat.BudgetError, match=r"args\[1\]\[0\] is differentiated\. Set argnums"):
        temp_bytes(jax.jit(auto(loss, budget=budget)), *args, argnums=1)
    for planned, limit in (auto(loss, budget=budget, argnums=1), budget), (auto(loss, budget="1GiB"), 2**30):
        # Under JAX_REMAT3, plain `jax.checkpoint` leaks if it keeps a named value.
        with jax.check_tracer_leaks(names_in_rules_are_saved()):
            assert_promises_kept(jax.jit(planned), loss, *args, budget=limit, argnums=1)


def test_a_gradient_is_exported_only_for_the_platform_that_was_measured(fitted):
    def exported(fun, *platforms):
        return jax.export.export(jax.jit(fun), platforms=platforms)(WS[:2], X)

    assert_trees_close(exported(jax.grad(fitted), "cpu").call(WS[:2], X), jax.grad(chain)(WS[:2], X))
    assert exported(fitted, "tpu").platforms == ("tpu",)
    for platforms, words in ((["cuda"], "for gpu"), (["cpu", "tpu"], "for cpu and tpu")):
        with pytest.raises(ValueError, match=f"{words}, but its budget was measured on cpu"):
            exported(jax.grad(fitted), *platforms)


@pytest.mark.parametrize("specs", [((), ()), (("data",), ()), ((), (None, "data"))], ids=str)
def test_other_shardings_than_the_examples_cost_only_the_resharded_arguments(specs):
    mesh = mesh_of(AxisType.Auto)

    def placed(*specs):
        return jax.device_put(ARGS, tuple(jax.NamedSharding(mesh, jax.P(*spec)) for spec in specs))

    planned = auto(chain, budget=0.7)
    plan = planned.plan_for(*placed((), ("data",)))
    resharded = sum(w.nbytes for w in WS) * bool(specs[0]) + X.nbytes // 2
    assert_promises_kept(planned, chain, *placed(*specs), budget=plan.budget_bytes + resharded)


def test_a_collective_over_an_outer_axis_is_refused():
    planned = auto(lambda w, x: jax.lax.pmean(chain([w], x), "data"), budget=1.0)
    mapped = jax.shard_map(
        planned, mesh=mesh_of(AxisType.Auto), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
    )
    for call in (jax.jit(mapped), lambda w, x: jax.vmap(planned, (None, 0), axis_name="data")(w, x[None])):
        with pytest.raises(ValueError, match="the function that contains the shard_map or vmap"):
            jax.vjp(call, WS[0], X)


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
        jax.jit(jax.grad(planned))(WS[:1], x)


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
