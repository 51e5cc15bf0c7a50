"""A call that takes no derivative never fails, or waits, for a gradient's sake."""

import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

import remat
from tests.helpers import assert_trees_close, temp_bytes
from tests.planner.toys import assert_promises_kept, chain, chain_args, head, head_args, normal, work

ARGS = WS, X = chain_args(layers=4)


def has_loop(fun, *args):
    return "stablehlo.while" in jax.jit(fun).lower(*args).as_text()


def halved_until_small(ws, x):
    return lax.while_loop(lambda loss: loss > 1e-3, lambda loss: loss / 2, chain(ws, x))


NO_PLAN = {
    "over the budget": (chain, remat.BudgetError, "smallest plan"),
    "no scalar": (lambda ws, x: x @ ws[0], TypeError, "real scalar"),
    "no reverse derivative": (halved_until_small, ValueError, "Reverse-mode"),
}


@pytest.mark.parametrize("name", NO_PLAN)
def test_the_error_waits_for_a_derivative(name, caplog):
    fun, error, words = NO_PLAN[name]
    lean = remat.auto(fun, budget=100, tile=False)
    with caplog.at_level(logging.INFO, "remat"):
        assert_trees_close((jitted := jax.jit(lean))(*ARGS), fun(*ARGS))
    assert "with no plan" in caplog.text
    for called in (lean, jitted):
        with pytest.raises(error, match=words):
            jax.vjp(lambda ws, called=called: called(ws, X), WS)


def test_eager_evaluation_does_not_search_again():
    lean = remat.auto(chain, budget=100, tile=False)
    with work() as done:
        values = [lean(WS, X * scale) for scale in (1, 2)]
    assert done()[0] == 1
    assert_trees_close(values, [chain(WS, X), chain(WS, 2 * X)])


def test_a_remembered_refusal_holds_no_arguments():
    lean, x = remat.auto(head, budget=100, tile=False), 2 * head_args()[1]
    for _ in range(2):
        lean(head_args()[0], x)
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None


def test_a_symbolic_batch_is_exported():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), "f")
    exported = jax.export.export(jax.jit(remat.auto(chain, budget=0.5)))(WS, rows)
    assert_trees_close(exported.call(*ARGS), chain(*ARGS))


def test_evaluation_needs_no_example_shardings():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    for lean in (remat.auto(chain, budget=0.5), remat.plan(chain, *ARGS, budget=1.0).apply(chain)):
        assert_trees_close(jax.jit(lean)(WS, x), chain(*ARGS))


def test_state_changes_once_with_no_plan():
    def loss(norm, x):
        return (norm(x) ** 2).mean()

    ours, theirs = (nnx.BatchNorm(8, rngs=nnx.Rngs(0)) for _ in range(2))
    assert_trees_close(nnx.jit(remat.auto(loss, budget=2))(ours, X), loss(theirs, X))
    assert_trees_close(nnx.state(ours), nnx.state(theirs))


def printing(w, x):
    jax.debug.callback(lambda first: None, x[0, 0])
    return head(w, x)


@pytest.mark.parametrize("fun", [head, printing])
def test_eval_shape_compiles_nothing_and_its_trace_is_still_planned(fun):
    args = w, x = head_args()
    lean = jax.jit(remat.auto(fun, budget=(budget := temp_bytes(fun, *args) // 4)))
    with work() as done:
        assert jax.eval_shape(lean, *args).shape == ()
        assert jax.eval_shape(jax.vmap(lean, (None, 0)), w, jnp.stack([x, x])).shape == (2,)
    assert done() == (0, 0)
    assert has_loop(lean, *args)
    assert not has_loop(fun, *args)
    assert_trees_close(lean(*args), fun(*args))
    assert_trees_close(jax.vmap(lean, (None, 0))(w, jnp.stack([x, x])), jnp.stack([fun(*args)] * 2))
    assert_promises_kept(lean, fun, *args, budget=budget)
    assert remat.report(lean, *args).peak_bytes <= budget


def test_a_trace_from_eval_shape_sees_what_is_closed_over():
    def outer(wrap):
        return jax.jit(lambda ws, x: wrap(lambda x: remat.checkpoint(chain)(ws, x))(x))

    lean = outer(remat.auto(budget="1MiB"))
    jax.eval_shape(lean, *ARGS)
    assert_promises_kept(lean, chain, *ARGS, budget=2**20)


def test_with_jit_disabled_the_function_sees_values():
    def loss(w, x):
        return head(w, x) if x[0, 0] != 0 else 0.0

    args = normal(8, 16), normal(32, 8)
    with jax.disable_jit():
        assert_trees_close(jax.grad(remat.auto(loss, budget=100))(*args), jax.grad(head)(*args))


def test_planning_is_the_same_with_jit_disabled():
    plan = remat.plan(head, *head_args(), budget=0.2)
    with jax.disable_jit():
        assert remat.plan(head, *head_args(), budget=0.2) == plan


def test_mapped_evaluation_does_not_search_again():
    lean = jax.vmap(remat.auto(chain, budget=100, tile=False), (None, 0))
    with work() as done:
        values = [lean(WS[:1], X[None]) for _ in range(2)]
    assert done()[0] == 1
    assert_trees_close(values, [chain(WS[:1], X)[None]] * 2)


def test_with_jit_disabled_a_frozen_array_is_still_an_array():
    lean = remat.auto(lambda ws, x: (lax.dot(x, ws[0]) @ ws[1]).sum(), budget="1MiB")
    args = [remat.frozen(WS[0]), WS[1]], X
    with jax.disable_jit():
        got = jax.grad(lean)(*args)
    assert_trees_close(got, jax.grad(lean)(*args))


def test_a_call_with_no_plan_leaks_no_tracer():
    with jax.checking_leaks():
        assert jax.jit(remat.auto(lambda ws, x: x @ ws[0], budget=100))(*ARGS).shape == X.shape
