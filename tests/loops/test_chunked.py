import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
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
        return len(x), jnp.sum(1 / x), jnp.all(x > 3)

    count, total, slices = remat.chunked(measure, size=3, reduce="sum")(np.full(7, 4.0))
    assert (count, total, slices) == (7, 1.75, 3)
    assert remat.chunked(jnp.sin, size=3)(np.ones((0, 2))).shape == (0, 2)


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
