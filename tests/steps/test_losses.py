"""Marked losses take what the whole step leaves, wherever they stand in it."""

import jax
import numpy as np
import optax
import pytest
from jax import lax

import remat
from remat.testing import assert_compiles, assert_fits
from tests.steps.models import ADAM, WS, X, assert_close, loss, total_bytes, training

pytestmark = pytest.mark.slow


def check(around, *args, share=0.75, **options):
    """`around` makes a whole function from a way to mark a loss."""
    plain = jax.jit(around(lambda loss: loss), **options)
    memory = int(share * total_bytes(plain, *args))
    fitted = remat.fit(around(remat.auto), memory=memory, **options)
    assert total_bytes(fitted, *args) == fitted.plan_for(*args).total_bytes <= memory
    want = plain(*jax.tree.map(np.array, args))
    with assert_compiles(at_most=0):
        got = fitted(*jax.tree.map(np.array, args))
    assert_close(got, want)
    return fitted.plan_for(*args)


def test_a_training_step():
    plan = check(lambda mark: training(mark(loss)), WS, ADAM.init(WS), X, donate_argnums=(0, 1))
    spent, weights = plan.bytes_by_purpose, sum(w.nbytes for w in WS)
    assert sum(spent.values()) == plan.total_bytes
    assert (spent["parameters"], spent["optimizer state"]) == (weights, 2 * weights + 4)
    assert spent["other arguments"] == X.nbytes
    assert any("models.py:" in each.where for each in plan.expenses if each.purpose == "activations")
    assert "Plan for loss" in str(plan)


def test_two_losses_and_one_that_is_only_evaluated():
    def around(mark):
        def step(ws, x):
            first = jax.grad(jax.jit(mark(loss)))(ws, x)
            second = jax.grad(mark(lambda x, ws: 3 * loss(ws, x)))(x, first)
            return first, second, mark(loss)(ws[:1], x[:8])

        return step

    assert len(check(around, WS, X).decisions) == 2


def test_losses_that_differ_only_in_a_constant_keep_their_own():
    def around(mark):
        return lambda ws, x: [jax.grad(mark(lambda ws, k=k: k * loss(ws, x)))(ws) for k in (2.0, -5.0)]

    check(around, WS[:2], X, share=0.9)


def test_second_derivatives_in_a_mapped_loop():
    def around(mark):
        def descend(ws, x):
            curved = jax.jvp(lambda ws: jax.grad(mark(loss))(ws, x), (ws,), (ws,))[1]
            return jax.tree.map(lambda w, g: w - 0.1 * g, ws, curved), None

        return jax.vmap(lambda ws, xs: lax.scan(descend, ws, xs)[0], (0, None))

    check(around, [np.stack([w, -w]) for w in WS[:2]], X.reshape(2, -1, 8))


def test_per_example_gradients_of_a_marked_loss():
    def around(mark):
        def clipped(ws, x):
            grads = jax.vmap(jax.grad(mark(loss)), (None, 0))(ws, x)
            return optax.per_example_global_norm_clip(grads, 0.5)[0]

        return clipped

    with assert_compiles(at_most=4):
        check(around, WS[:1], X, share=0.3)


def test_the_largest_batch_in_a_few_compilations():
    def shapes(rows):
        return WS[:1], jax.ShapeDtypeStruct((rows, 8), "float32")

    fitted = remat.fit(jax.grad(remat.auto(loss)), memory="600KiB")
    with assert_compiles(at_most=7):
        rows = fitted.largest(shapes, multiple_of=2048)
    assert total_bytes(fitted, *shapes(rows)) <= 600 * 1024
    with pytest.raises(remat.BudgetError):
        fitted.plan_for(*shapes(rows + 2048))


@pytest.mark.parametrize("inside", ["jit", "shard_map", "shard_map with pmean"])
def test_shardings_that_only_jit_is_given(inside):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    rows, whole = jax.NamedSharding(mesh, jax.P("rows")), jax.NamedSharding(mesh, jax.P())

    def around(mark):
        if inside == "jit":
            return jax.grad(mark(loss))
        own = mark(lambda ws, x: lax.pmean(loss(ws, x), "rows")) if "pmean" in inside else mark(loss)
        return jax.shard_map(jax.grad(own), mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P())

    check(around, WS[:2], X, share=0.5, in_shardings=(whole, rows), out_shardings=whole)


def test_a_refusal_says_what_would_help_and_its_minimum_fits():
    args = WS[:2], ADAM.init(WS[:2]), X
    with pytest.raises(remat.BudgetError, match=r"(?s)optimizer state.*Donating params and state") as caught:
        remat.fit(training(remat.auto(loss)), memory="20KiB").plan_for(*args)
    least = caught.value.minimum_bytes
    assert remat.fit(training(remat.auto(loss)), memory=least).plan_for(*args).total_bytes <= least


def test_a_folder_saves_the_search_and_a_damaged_one_does_no_harm(tmp_path):
    memory = int(0.75 * total_bytes(jax.jit(jax.grad(loss)), WS, X))

    def planned():
        return remat.fit(jax.grad(remat.auto(loss)), memory=memory, cache_dir=tmp_path).plan_for(WS, X)

    first = planned().total_bytes
    with assert_compiles(at_most=1):
        assert planned().total_bytes == first
    with pytest.raises(AssertionError, match="does not fit as it is, but would under"):
        assert_fits(jax.grad(remat.auto(loss)), WS, X, memory=memory, cache_dir=tmp_path)
    for path in tmp_path.glob("*/*.json"):
        path.write_text("[1, 2, 3]")
    assert planned().total_bytes == first
