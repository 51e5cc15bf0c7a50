import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from remat import frozen, requires_grad, thaw
from tests.helpers import assert_trees_close
from tests.libraries import optional

nnx, train_state = optional("flax.nnx"), optional("flax.training.train_state")

X = jnp.array([[1.0, 2.0], [3.0, 4.0]])

product = jax.custom_jvp(lambda a, b: jax.lax.mul(a, b))
product.defjvps(lambda dot, _, a, b: jax.lax.mul(dot, b), lambda dot, _, a, b: jax.lax.mul(a, dot))

USES = {
    "operators": lambda w, x: (w + 1) * (2 - w) / (x**w) + (-w) @ x + x @ w + abs(w) % 3 + w * w,
    "numpy operand": lambda w, x: np.ones(2, "float32") * w + x,
    "comparisons": lambda w, x: jnp.where((w > 2) | (w == 1), w, x),
    "methods": lambda w, x: w.T.reshape(-1).astype("float32").sum() * w[0] * w.at[0].set(0) * x,
    "iteration": lambda w, x: sum(w) * len(w) * x,
    "functions": lambda w, x: jnp.dot(w, jnp.tanh(w)) * jnp.einsum("ij,jk", w, x) * jnp.mean(w),
    "sequences": lambda w, x: jnp.concatenate([w, x]).sum() * jnp.stack([w, x]) * jnp.array([w, x]),
    "conversions": lambda w, x: jnp.asarray(w) * jnp.array(w) * jnp.ones_like(w) * jnp.transpose(w) * x,
    "shapes": lambda w, x: jnp.reshape(w, (2, 2)) * jnp.broadcast_to(w, (1, 2, 2)) * jnp.take(w, 1) * x,
    "custom rules": lambda w, x: jax.nn.relu(w) * jax.nn.softmax(w) * jnp.linalg.pinv(w) * x,
    "mixed custom rule": lambda w, x: product(w, x),
    "jit": lambda w, x: jax.jit(lambda w: jax.nn.gelu(w) * jnp.logaddexp(w, 1))(w) * x,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_frozen_array_computes_the_same_and_gets_no_gradient(use):
    step = jax.jit(jax.value_and_grad(lambda w, x: use(w, x).sum(), (0, 1)))
    value, (_, x_grad) = step(X, X)
    assert_trees_close(step(frozen(X), X), (value, (frozen(0 * X), x_grad)))


def test_no_custom_rule_gives_a_frozen_array_a_derivative():
    doubled = jax.custom_vjp(lambda w: 2 * w)
    doubled.defvjp(lambda w: (2 * w, None), lambda _, cotangent: (frozen(2 * cotangent),))
    assert not jax.grad(lambda w: doubled(w).sum())(frozen(X)).any()
    assert not jax.jvp(jax.nn.logsumexp, (frozen(X),), (frozen(X),))[1].any()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap, jax.checkpoint], ids=["eager", "vmap", "checkpoint"])
def test_a_custom_rule_that_calls_lax_takes_a_frozen_array(wrap):
    use = wrap(lambda w, x: product(jax.nn.relu(w), x) + product(a=w, b=x))
    assert_trees_close(use(frozen(X), X), 2 * X * X)
    assert_trees_close(jax.grad(lambda *xs: use(*xs).sum(), (0, 1))(frozen(X), X), (frozen(0 * X), 2 * X))


def test_it_looks_like_its_array():
    w = frozen(X)
    assert (w.shape, w.dtype, w.ndim, w.sharding) == (X.shape, X.dtype, 2, X.sharding)
    assert np.asarray(w).tolist() == w.tolist() == X.tolist()
    assert (float(frozen(X[0, 0])), f"{frozen(X[0, 0]):.1f}") == (1, "1.0")
    assert_trees_close([copy.deepcopy(w), pickle.loads(pickle.dumps(w))], [w, w])


def test_marks_go_on_arrays_once_and_come_off():
    tree = {"w": X, "others": ["text", None, 3]}
    twice = frozen(frozen(tree))
    assert twice["others"] == tree["others"]
    assert thaw(twice)["w"] is X
    assert list(twice) == list(thaw(twice)) == list(requires_grad(twice)) == ["w", "others"]


def test_requires_grad():
    wanted = [X, X.astype("bfloat16"), 1j * X, np.ones(2), jax.ShapeDtypeStruct((), "float32")]
    others = [frozen(X), jnp.arange(2), X > 1, jax.random.key(0), "text", 1.0, np.array(["a"])]
    assert requires_grad((wanted, others)) == ([True] * 5, [False] * 7)
    assert jax.jit(requires_grad)([X, frozen(X)]) == [True, False]


def test_the_mask_keeps_weight_decay_off_frozen_arrays():
    params = {"base": frozen(X), "head": X}
    for tx in (optax.masked(optax.adamw(0.1), requires_grad(params)), optax.adamw(0.1, mask=requires_grad)):
        gradient = jax.grad(lambda p: (p["base"] @ p["head"]).sum())(params)
        new = optax.apply_updates(params, tx.update(gradient, tx.init(params), params)[0])
        assert_trees_close(new["base"], params["base"], rtol=0)
        assert (new["head"] < X).all()


def test_the_leaves_of_a_frozen_array_have_no_gradient():
    def penalty(p):
        by_path = sum((w**2).sum() for _, w in jax.tree.leaves_with_path(p))
        return by_path + optax.tree.norm(p, squared=True) + sum(jax.tree.leaves(jax.tree.map(jnp.sum, p)))

    for loss in (penalty, jax.jit(penalty)):
        assert_trees_close(jax.grad(loss)([frozen(X), X]), [frozen(0 * X), 4 * X + 1])


def test_marking_adds_nothing_to_a_trace():
    assert not jax.make_jaxpr(lambda x: thaw(frozen({"w": x})))(X).eqns


NOISY = optax.chain(optax.add_noise(1.0, 0.0, key=0), optax.adamw(0.1, weight_decay=0.5))


def product_loss(p):
    return (p["base"] @ p["head"]).sum()


@pytest.mark.parametrize("apply", [optax.apply_updates, eqx.apply_updates], ids=["optax", "equinox"])
@pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_no_update_moves_a_frozen_array(apply, stage):
    params = {"base": frozen(X), "head": X}
    assert_trees_close(stage(apply)(params, params), {"base": frozen(X), "head": 2 * X}, rtol=0)


def test_weight_decay_gives_a_frozen_array_no_update():
    params, tx = {"base": frozen(X), "head": X}, optax.add_decayed_weights(0.5)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    assert_trees_close(updates, {"base": frozen(0 * X), "head": X / 2})


def test_a_frozen_array_stays_in_a_train_state():
    state = train_state.TrainState.create(apply_fn=None, params={"base": frozen(X), "head": X}, tx=NOISY)
    state = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(product_loss)(s.params)))(state)
    assert_trees_close(state.params["base"], frozen(X), rtol=0)
    assert (state.params["head"] != X).all()


@pytest.mark.parametrize("how", ["the value", "the module"])
def test_a_frozen_array_stays_under_an_nnx_optimizer(how):
    model = nnx.Sequential(*(nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(seed)) for seed in range(2)))
    before = [layer.kernel[...] for layer in model.layers]
    if how == "the value":
        model.layers[0].kernel = nnx.Param(frozen(before[0]))
    else:
        model.layers[0] = frozen(model.layers[0])
    optimizer = nnx.Optimizer(model, NOISY, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(X).sum())(model))

    step(model, optimizer)
    step(model, optimizer)
    assert_trees_close(model.layers[0].kernel.get_raw_value(), frozen(before[0]), rtol=0)
    assert (model.layers[1].kernel[...] != before[1]).all()
