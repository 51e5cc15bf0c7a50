import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.testing import assert_equivalent
from tests.libraries import optional

nn, nnx = optional("flax.linen"), optional("flax.nnx")

X = np.linspace(-1, 2, 12, dtype="float32").reshape(4, 3)
PARAMS = {"b": np.ones(3, "float32"), "w": np.linspace(0, 1, 9, dtype="float32").reshape(3, 3)}


def layer(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def scaled_gradient(x, factor):
    return x + (factor - 1) * (x - jax.lax.stop_gradient(x))


def test_a_checkpoint_is_equivalent():
    def loss(params, x, mode, *, scale):
        return scale * layer(params, x).sum(), {"mode": mode, "rows": len(x), "key": jax.random.key(0)}

    assert_equivalent(remat.checkpoint(loss), loss, PARAMS, X, "train", kwargs={"scale": 2.0}, has_aux=True)


def test_the_worst_leaf_is_named():
    def wrong(params, x):
        return layer({"b": scaled_gradient(params["b"], 1.001), "w": scaled_gradient(params["w"], 1.1)}, x)

    with pytest.raises(
        AssertionError, match=r"2 of 4 .* worst is the gradient of args\[0\]\['w'\].*Also.*'b'"
    ):
        assert_equivalent(wrong, layer, PARAMS, X)
    assert_equivalent(wrong, layer, PARAMS, X, argnums=1)
    assert_equivalent(wrong, layer, PARAMS, X, rtol=0.2)


@pytest.mark.parametrize(
    ("fun", "reference", "message"),
    [
        (lambda x: x.at[1, 2].add(0.01), lambda x: x, r"the result: at \[1, 2\]"),
        (lambda x: x.at[0, 0].add(jnp.nan), lambda x: x, "it is nan"),
        (lambda x: x.astype("bfloat16"), lambda x: x, r"bfloat16\[4, 3\], not float32"),
        (lambda x: x.astype("bfloat16").astype("float32"), lambda x: x, "leaves differ"),
        (lambda x: x[None], lambda x: x, r"float32\[1, 4, 3\], not"),
        (lambda x: [x], lambda x: (x,), "the reference's is"),
        (lambda x: (x, "a"), lambda x: (x, "b"), r"the result\[1\]: it is a, not b"),
        (lambda x: (x, 2**30), lambda x: (x, 2**30 + 1), r"the result\[1\]"),
        (lambda x: 1e-9 * scaled_gradient(x, 1.01).sum(), lambda x: 1e-9 * x.sum(), "gradient"),
        (lambda x: jax.nn.softmax(jax.lax.stop_gradient(x)), jax.nn.softmax, "gradient"),
    ],
    ids=["value", "nan", "dtype", "precision", "shape", "tree", "static", "integer", "tiny", "normalised"],
)
def test_differences_are_caught(fun, reference, message):
    with pytest.raises(AssertionError, match=message):
        assert_equivalent(fun, reference, X)


def test_tolerances_follow_each_leafs_dtype():
    def off_by_a_percent(name):
        return lambda tree: tree | {name: 1.01 * tree[name]}

    tree = {"coarse": jnp.asarray(X, "bfloat16"), "fine": X}
    assert_equivalent(off_by_a_percent("coarse"), dict, tree)
    with pytest.raises(AssertionError, match="'fine'"):
        assert_equivalent(off_by_a_percent("fine"), dict, tree)


def test_a_gradient_that_is_only_rounding_error_passes():
    def centred(params, x):
        h = x @ params["w"] + params["b"]
        return jnp.sin(h - h.mean(0)).sum()

    assert_equivalent(lambda params, x: centred(params, x[::-1]), centred, PARAMS, X)
    with pytest.raises(AssertionError, match="'b'"):
        assert_equivalent(lambda params, x: centred(params, x[::-1]), centred, PARAMS, X, rtol=1e-3)


def test_nnx_state_is_compared_and_left_alone():
    def loss(model, x):
        return jnp.sin(model(x)).sum()

    model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    assert_equivalent(remat.checkpoint(loss), loss, model, X)
    assert_equivalent(remat.checkpoint(model), model, X)
    with pytest.raises(AssertionError, match=r"the new state of args\[0\]\.mean"):
        assert_equivalent(jax.checkpoint(loss), loss, model, X)
    with pytest.raises(AssertionError, match=r"the new state of the function's own modules\[0\]\.mean"):
        assert_equivalent(lambda x: (model(x), model(x))[0], model, X)
    assert not model.mean[...].any()


def test_linen_collections_are_compared():
    norm = nn.BatchNorm(use_running_average=False)

    def step(variables, x):
        return norm.apply(variables, x, mutable=["batch_stats"])

    def forgetful(variables, x):
        return step(variables, x)[0], {"batch_stats": variables["batch_stats"]}

    with pytest.raises(AssertionError, match="'batch_stats'"):
        assert_equivalent(forgetful, step, jax.jit(norm.init)(jax.random.key(0), X), X, has_aux=True)


def test_an_equinox_model_is_differentiated_as_a_function_too():
    class Scale(eqx.Module):
        w: jax.Array
        through: object

        def __call__(self, x):
            return self.through(self.w) * x

    model = Scale(X, jnp.asarray)
    assert_equivalent(remat.checkpoint(model), model, X)
    with pytest.raises(AssertionError, match="the gradient of the function's own"):
        assert_equivalent(Scale(X, jax.lax.stop_gradient), model, X)
