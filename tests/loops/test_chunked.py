import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import remat
from remat.compat.versions import names_in_rules_are_saved
from tests.helpers import assert_trees_close, temp_bytes

RANDOM = np.random.default_rng(0)
W, X = RANDOM.normal(size=(3, 4)).astype("float32"), RANDOM.normal(size=(7, 3)).astype("float32")


def layer(w, batch, *, scale):
    y = scale * jnp.sin(batch["x"] @ w) * batch["mask"].T
    return {"rows": y, "columns": y.T, "unit": "m"}


@pytest.mark.parametrize("size", [1, 3, 100])
def test_joined_values_and_gradients(size):
    def loss(w, x, fun):
        result = fun(w, {"x": x, "mask": np.arange(28).reshape(4, 7) % 3}, scale=2.0)
        assert result.pop("unit") == "m"
        return jnp.sum(result["rows"] * result["columns"].T ** 2), result

    axes = {"in_axes": (None, {"x": 0, "mask": -1}), "out_axes": {"rows": 0, "columns": 1, "unit": None}}
    gradient = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True), static_argnums=2)
    assert_trees_close(gradient(W, X, remat.chunked(layer, size=size, **axes)), gradient(W, X, layer))


def test_sums_have_second_derivatives_and_batch():
    def loss(w, wrap):
        return wrap(lambda x: jnp.sum(jnp.sin(x @ w) ** 2))(X * w[0, 0])

    def derivatives(wrap):
        return jax.jit(jax.vmap(jax.hessian(lambda w: loss(w, wrap))))(np.stack([W, 2 * W]))

    assert_trees_close(
        derivatives(lambda f: remat.chunked(f, size=3, reduce="sum")), derivatives(lambda f: f)
    )


def test_the_last_slice_is_short_not_padded():
    def measure(x):
        return len(x), jnp.sum(1 / x)

    assert remat.chunked(measure, size=3, reduce="sum")(np.full(7, 4.0)) == (7, 1.75)
    assert remat.chunked(jnp.sin, size=3)(np.ones((0, 2))).shape == (0, 2)


@pytest.mark.parametrize(
    ("fun", "reduce", "message"),
    [
        (lambda x: x.mean(), "sum", "not a plain sum"),
        (lambda x: x.max(), "sum", "not by a sum"),
        (lambda x: (x > 0).all(), "sum", "not a plain sum"),
        (lambda x: x.sum() + (W**2).sum(), "sum", "not a plain sum"),
        (lambda x: jnp.sqrt((x**2).sum()), "sum", "not a plain sum"),
        (lambda x: x.sum().astype(int), "sum", "not a plain sum"),
        (lambda x: jax.nn.softmax(x, 0), None, "reduces over the rows"),
        (lambda x: x / len(x), None, "how many there are"),
        (lambda x: x + jnp.arange(len(x))[:, None], None, "position of each row"),
        (lambda x: x.sum(0), None, "rows"),
        (lambda x: x.T, None, "rows"),
        (lambda x: x.T.ravel(), None, "rows"),
        (lambda x: jax.random.normal(jax.random.key(0), x.shape), None, "same random numbers"),
    ],
)
def test_a_function_that_slices_would_change_is_refused(fun, reduce, message):
    with pytest.raises(ValueError, match=rf"(?s)test_chunked\.py:\d+.*{message}.*exact=False"):
        remat.chunked(fun, size=3, reduce=reduce)(X)


def test_an_argument_that_goes_whole_to_each_slice_cannot_be_joined():
    with pytest.raises(ValueError, match="returns an argument that is not sliced"):
        remat.chunked(lambda x, w: (2 * x, w), size=3, in_axes=(0, None))(X, W)


def test_slices_stand_alone_on_request():
    centred = remat.chunked(lambda x: x - x.mean(), size=2, exact=False)
    np.testing.assert_array_equal(centred(np.array([0.0, 2, 4, 8])), [-1, 1, -2, 2])


def test_an_op_with_no_rule_and_a_result_that_reads_no_row_are_accepted():
    def fun(x):
        return jax.pure_callback(np.negative, jax.typeof(x), x), jnp.ones_like(x), x

    assert_trees_close(remat.chunked(fun, size=3)(X), (-X, np.ones_like(X), X))


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_each_slice_draws_anew_and_a_shared_draw_stays_shared(make):
    closed_over = make(1)

    def noisy(x, *, key, shared):
        own = [x * jax.random.normal(each, x.shape) for each in (key, closed_over)]
        return *own, x * jax.random.normal(shared, x.shape[1:])

    def run(x):
        *own, same = remat.chunked(noisy, size=2)(x, key=make(0), shared=make(2))
        return own[0].sum(), (own, same)

    gradient, (own, same) = jax.jit(jax.grad(run, has_aux=True))(np.ones((5, 2), "float32"))
    assert len(np.unique(np.array(own))) == 20
    assert_trees_close((gradient, same), (own[0], jnp.tile(jax.random.normal(make(2), (2,)), (5, 1))))


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_key_that_a_jitted_function_closes_over_is_folded_or_refused(make):
    key, x = make(0), np.zeros(4, "float32")
    noisy = jax.jit(lambda x: x + jax.random.normal(key, x.shape))
    assert len(np.unique(remat.chunked(noisy, size=2)(x))) == 4
    with pytest.raises(ValueError, match=r"test_chunked\.py:\d+.*Pass the key"):
        remat.chunked(lambda x: jax.checkpoint(noisy)(x), size=2)(x)


def test_each_slice_draws_anew_from_a_sampler_that_reads_the_rows():
    sample = remat.chunked(lambda shape, key: jax.random.gamma(key, shape), size=2, in_axes=(0, None))
    first, second = sample(np.ones(4, "float32"), jax.random.key(0)).reshape(2, 2)
    assert not np.array_equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("check", [checkify.check, checkify.debug_check])
def test_checks_survive_differentiation(check):
    def loss(w, x):
        check(jnp.all(x < 100), "too large")
        return jax.nn.relu(x @ w).sum()

    ours = jax.grad(remat.chunked(loss, size=3, in_axes=(None, 0), reduce="sum"))
    step = jax.jit(checkify.checkify(ours, checkify.all_checks))
    assert step(W, X)[0].get() is None
    for row in (0, 6):
        assert "too large" in step(W, jnp.asarray(X).at[row].set(200))[0].get()
    assert_trees_close(ours(W, X), jax.grad(loss)(W, X))


@pytest.mark.parametrize("closed_over", [False, True])
def test_sums_and_gradients_accumulate_in_float32(closed_over):
    def loss(w, x):
        fun = lambda own, x: jnp.sum((w if closed_over else own) * x)  # noqa: E731
        return remat.chunked(fun, size=1, in_axes=(None, 0), reduce="sum")(w, x)

    # In bfloat16, 256 + 1 is 256.
    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.bfloat16(1), jnp.ones(1024, jnp.bfloat16))
    assert (value, gradient, value.dtype, gradient.dtype) == (1024, 1024, jnp.bfloat16, jnp.bfloat16)


@pytest.mark.parametrize("rows", [4096, 4096 + 255])
def test_the_backward_pass_holds_one_slice(rows):
    def head(w, x):
        return jax.nn.logsumexp(jnp.tanh(x @ w), axis=-1).sum()

    w, x, one_slice = (jax.ShapeDtypeStruct(s, "float32") for s in [(16, 2048), (rows, 16), (256, 16)])
    ours = remat.chunked(head, size=256, in_axes=(None, 0), reduce="sum")
    assert temp_bytes(ours, w, x) <= 1.25 * temp_bytes(head, w, one_slice) < temp_bytes(head, w, x) / 8


@pytest.mark.parametrize(
    ("fun", "options", "error", "message"),
    [
        (jnp.dot, {"size": 0}, ValueError, "size must be at least 1"),
        (jnp.dot, {"reduce": "mean"}, ValueError, "reduce must be None"),
        (jnp.dot, {}, ValueError, r"args\[1\] has 3 and args\[0\] has 7"),
        (jnp.dot, {"in_axes": (0,)}, ValueError, "in_axes must be one axis or a prefix"),
        (jnp.dot, {"in_axes": (2, None)}, ValueError, r"args\[0\] has shape \(7, 3\), so it lacks axis 2"),
        (jnp.dot, {"in_axes": ("x", None)}, TypeError, "integers and None"),
        (jnp.dot, {"in_axes": None}, ValueError, "selects no array"),
        (jnp.dot, {"in_axes": (0, None), "out_axes": None}, ValueError, "joined or added"),
        (lambda x, w: x.sum(), {"in_axes": (0, None)}, ValueError, "give reduce='sum'"),
    ],
)
def test_bad_calls(fun, options, error, message):
    with pytest.raises(error, match=message):
        remat.chunked(fun, **{"size": 2, **options})(X, W)


@pytest.mark.slow
def test_a_gradient_of_a_gradient_holds_one_slice_too():
    def loss(energy):
        return lambda w, x: jnp.sum(jax.grad(lambda x: jnp.tanh(energy(w, x)))(x) ** 2)

    def energy(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T).sum()

    ours, plain = loss(remat.chunked(energy, size=64, in_axes=(None, 0), reduce="sum")), loss(energy)
    w, x = jnp.linspace(-0.1, 0.1, 512).reshape(2, 256), jnp.linspace(-1e-3, 2e-3, 4000).reshape(2000, 2) / 9
    mapped = loss(
        lambda w, x: jax.lax.map(jax.checkpoint(lambda r: energy(w, r)), x.reshape(-1, 64, 2)).sum()
    )
    assert temp_bytes(ours, w, x[:1984]) < 1.3 * temp_bytes(mapped, w, x[:1984])
    if names_in_rules_are_saved():  # Under JAX_REMAT3=1, no checkpoint's replay is itself a checkpoint.
        assert temp_bytes(ours, w, x) < temp_bytes(plain, w, x) / 8
    assert_trees_close(jax.jit(jax.grad(ours))(w, x), jax.jit(jax.grad(plain))(w, x), 1e-3)
