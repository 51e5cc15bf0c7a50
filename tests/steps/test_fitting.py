"""`fit` stands where `jax.jit` does."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.steps.sizes import edge
from remat.testing import assert_compiles, assert_fits
from tests.steps.models import WS, X, assert_close, loss, total_bytes


def scaled(x, factor, *, mode):
    return x * factor if mode == "times" else x / factor


@pytest.mark.slow
def test_a_function_that_fits_is_compiled_once_and_left_as_it_is():
    fitted, args = remat.fit(jax.grad(remat.auto(loss)), memory="1GiB"), jax.device_put((WS, X))
    with assert_compiles(at_most=1):
        results = [fitted(*args) for _ in range(12)]
        plan = fitted.plan_for(*args)
        assert_close(fitted.lower(*args).compile()(*args), results[-1])
    assert plan.is_unchanged
    plain = jax.jit(jax.grad(loss))
    assert plan.total_bytes == total_bytes(plain, *args)
    jax.tree.map(np.testing.assert_array_equal, results[-1], plain(*args))


def test_static_arguments_python_numbers_and_donation():
    fitted = remat.fit(scaled, memory="1MiB", static_argnames="mode", donate_argnums=0)
    arrays = [jnp.full(4, 6.0) for _ in range(12)]
    with assert_compiles(at_most=2):
        results = [fitted(x, n + 1.0, mode="times" if n < 10 else "over") for n, x in enumerate(arrays)]
    assert [float(y[0]) for y in results[8:]] == pytest.approx([54, 60, 6 / 11, 0.5])
    assert all(x.is_deleted() for x in arrays)


def test_a_run_of_calls_does_not_let_a_larger_one_through():
    fitted = remat.fit(jnp.negative, memory="1KiB")
    for _ in range(12):
        fitted(np.ones(8, "f"))
    with pytest.raises(remat.BudgetError, match="8000 bytes"):
        fitted(np.ones(1000, "f"))


def test_it_keeps_no_argument_alive():
    fitted, x = remat.fit(jnp.negative, memory="1MiB"), jnp.ones(5)
    fitted(x)
    gone = weakref.ref(x)
    del x
    gc.collect()
    assert gone() is None


def test_under_other_transformations_and_without_jit():
    fitted = remat.fit(jax.grad(remat.auto(lambda x: (x**3).sum())), memory="1MiB")
    x = jnp.arange(3.0)
    assert_close(jax.vmap(fitted)(x[None]), 3 * x[None] ** 2)
    assert_close(jax.grad(lambda x: fitted(x).sum())(x), 6 * x)
    assert_close(remat.fit(lambda x: -fitted(x), memory="1MiB")(x), -3 * x**2)
    assert fitted.eval_shape(x).shape == (3,)
    with jax.disable_jit():
        assert_close(fitted(x), 3 * x**2)


def test_a_function_that_needs_the_transformation_round_it_is_refused():
    fitted = remat.fit(lambda x: jax.lax.psum(x, "rows"), memory="1MiB")
    with pytest.raises(ValueError, match="Put fit outermost"):
        jax.vmap(fitted, axis_name="rows")(np.ones(3))


def test_a_closed_over_ref_is_written_once_and_the_bytes_add_up():
    count = jax.new_ref(np.zeros(4, "f"))
    fitted = remat.fit(lambda x: jax.ref.addupdate(count, ..., x), memory="1MiB")
    plan = fitted.plan_for(np.ones(4, "f"))
    fitted(np.ones(4, "f"))
    assert sum(plan.bytes_by_purpose.values()) == plan.total_bytes
    np.testing.assert_array_equal(count[...], 1)


@pytest.mark.slow
def test_a_closure_that_has_grown_is_measured_again_once_jax_forgets_it():
    sizes = [8]
    fitted = remat.fit(lambda x: jnp.full(sizes[-1], x), memory="1KiB")
    for _ in range(12):
        fitted(1.0)
    sizes.append(1000)
    jax.clear_caches()
    with pytest.raises(remat.BudgetError):
        fitted(1.0)


def test_as_a_decorator_on_a_method_and_pickled():
    class Scale:
        @remat.fit(memory="1MiB", static_argnums=0)
        def __call__(self, x):
            return 2 * x

    assert Scale()(2.0) == 4
    copy = pickle.loads(pickle.dumps(remat.fit(scaled, memory="1MiB", static_argnames="mode")))
    assert copy(2.0, 3, mode="times") == 6


def test_one_given_device():
    device = jax.devices()[3]
    assert remat.fit(jnp.negative, memory="1MiB", device=device)(np.ones(2)).devices() == {device}


def test_outside_a_fit_a_marked_loss_evaluates_and_its_gradient_says_what_to_do():
    marked = remat.auto(jnp.sum)
    assert marked(jnp.ones(3)) == 3
    for use in (jax.grad(marked), jax.grad(jax.jit(marked)), marked.plan_for):
        with pytest.raises(ValueError, match=r"no budget.*remat\.fit\(step\) in place of jax\.jit"):
            use(jnp.ones(3))


@pytest.mark.parametrize(
    ("use", "error", "match"),
    [
        (lambda: remat.fit(jnp.sin)(1.0), ValueError, "needs memory=.*the cpu states no limit"),
        (lambda: remat.fit(jnp.sin, memory="lots"), ValueError, "memory='lots'"),
        (lambda: remat.fit("8GiB"), TypeError, "memory= by keyword"),
        (lambda: remat.fit(jnp.sin, host_memory="8GiB"), ValueError, "offload=True"),
        (lambda: remat.fit(jnp.sin, donate=0), TypeError, "donate"),
        (lambda: remat.fit(jnp.sin, device="h100")(1.0), ValueError, "only compiled for"),
        (lambda: remat.fit(jnp.sin, memory=99, static_argnums=0)([1]), ValueError, "hashable"),
        (lambda: remat.fit(jnp.sin, memory=99).largest(np.ones), TypeError, "tuple of arguments"),
        (lambda: remat.fit(jnp.sin, memory=99).largest(np.ones, multiple_of=0), ValueError, "positive"),
        (lambda: remat.auto(jnp.sum, cache_dir="plans"), ValueError, "give cache_dir.* to that"),
    ],
)
def test_bad_input(use, error, match):
    with pytest.raises(error, match=match):
        use()


def test_the_assertion_counts_arguments_results_and_donation():
    x = jax.ShapeDtypeStruct((1000,), "float32")
    assert_fits(jnp.negative, x, memory=4000, donate_argnums=0)
    assert_fits(remat.fit(jnp.negative, memory=10, donate_argnums=0), x, memory=4000)
    with pytest.raises(AssertionError, match=r"(?s)8000 bytes.*Donating x .* up to 3\.91 KiB"):
        assert_fits(lambda x: -x, x, memory=4000)


def test_the_largest_size_in_a_few_compilations():
    def shapes(rows):
        return (jax.ShapeDtypeStruct((rows, 4), "float32"),)

    fitted = remat.fit(jnp.negative, memory=1_000_000)
    with assert_compiles(at_most=7):
        assert fitted.largest(shapes, multiple_of=8) == 1_000_000 // 32 // 8 * 8
    with pytest.raises(remat.BudgetError):
        fitted.largest(shapes, multiple_of=2**16)


@pytest.mark.parametrize(
    "size_of",
    [
        lambda n: 900 + n,
        lambda n: n * n,
        lambda n: 64 * (n // 64),
        lambda n: 5 if n < 777 else np.inf,
        np.exp2,
    ],
)
def test_the_search_for_a_size_ends_on_the_edge(size_of):
    for limit in (1, 1000, 123_456):
        asked = []
        n, beyond = edge(
            lambda n, asked=asked: asked.append(n) or size_of(min(n, 1000) if size_of is np.exp2 else n),
            limit,
        )
        assert (size_of(n) if n else 0) <= limit < size_of(beyond)
        assert n < beyond <= max(n + 1, 1.01 * n)
        assert len(asked) <= 30


def test_the_search_for_a_size_does_not_chase_noise():
    for limit in range(100_000, 1_000_000, 7919):
        asked = []
        edge(lambda n, asked=asked: asked.append(n) or 5000 + n * (200 + hash((n, 1)) % 5), limit)
        assert len(asked) <= 9
