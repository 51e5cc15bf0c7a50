import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.compat.versions import names_in_rules_are_saved
from remat.graph.ir import flatten
from remat.regions.saving import bind_saved
from tests.helpers import assert_trees_close
from tests.regions.meters import kept, runs

X = jnp.linspace(0.5, 1.5, 4)


@jax.custom_jvp
def softmax(x):
    return (e := jnp.exp(x)) / e.sum()


@softmax.defjvp
def _(primals, tangents):
    y, (t,) = softmax(*primals), tangents
    return y, y * (t - (y * t).sum())


@jax.custom_vjp
def exp(x):
    return jnp.exp(x)


exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda y, g: (g * y,))


@jax.custom_vjp
def softplus(x):
    return jnp.log1p(jnp.exp(x))


softplus.defvjp(lambda x: (jnp.log1p(e := jnp.exp(x)), e), lambda e, g: (g * e / (1 + e),))


def pair(fun, **options):
    """A loss that uses `fun`, plain and in a checkpoint that saves the one op of `fun`."""
    graph = flatten(jax.make_jaxpr(fun)(X))
    (op,) = graph.ops

    def saved(x):
        env = graph.environment([x])
        return bind_saved(op, [env[value] for value in op.inputs], "kept", **options)[0]

    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return lambda x: jnp.sin(fun(x)).sum(), jax.checkpoint(lambda x: jnp.sin(saved(x)).sum(), policy=policy)


@pytest.mark.parametrize(
    ("fun", "costly"),
    [(jnp.exp, "exp"), (jnp.tanh, "tanh"), (jax.lax.rsqrt, "rsqrt"), (softmax, "exp"), (exp, "exp")],
)
def test_the_op_runs_once_and_only_its_result_is_kept(fun, costly):
    plain, ours = pair(fun)
    assert runs(ours, X)[costly] == 1
    assert kept(ours, X) == [X.shape]
    assert_trees_close(jax.grad(ours)(X), jax.grad(plain)(X))


@pytest.mark.parametrize("fun", [jnp.tanh, softmax, lambda x: 2 / x])
def test_other_transformations_agree(fun):
    def results(f):
        return jax.jvp(f, [X], [X]), jax.hessian(f)(X), jax.vmap(jax.grad(f))(jnp.stack([X, 2 * X]))

    plain, ours = pair(fun)
    assert_trees_close(*jax.jit(lambda: (results(ours), results(plain)))())


def test_a_custom_vjp_keeps_its_second_derivative():
    def second(f):
        return jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum())(X)

    plain, ours = pair(exp)
    assert_trees_close(*jax.jit(lambda: (second(ours), second(plain)))())


def test_other_residuals_are_kept_on_request():
    assert runs(pair(softplus)[1], X)["exp"] == (1 if names_in_rules_are_saved() else 2)
    assert kept(pair(softplus, residuals=False)[1], X) == [X.shape]


def test_a_zero_derivative_stays_symbolic():
    (op,) = flatten(jax.make_jaxpr(jnp.floor)(X)).ops
    _, tangent = jax.jvp(lambda x: jnp.sqrt(bind_saved(op, [x], "kept")[0]), [X], [X])
    assert tangent.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "largest"), [("reduce_max", jnp.max), ("max", lambda x: jnp.maximum(x, 0).sum())]
)
def test_a_saved_maximum_is_never_compared_with_a_replayed_operand(name, largest):
    """The compiler may fuse a replay in another way, and so round it otherwise. A callback stands in."""
    scales = iter([1.0, 1.0 + 2**-22])
    wobbly = jax.custom_jvp(
        lambda x: jax.pure_callback(lambda x: np.asarray(x) * np.float32(next(scales)), x, x)
    )
    wobbly.defjvp(lambda primals, tangents: (wobbly(*primals), *tangents))
    region = remat.checkpoint(lambda x: largest(wobbly(x)) ** 2, policy=remat.policies.selective([name]))
    x = jnp.array([-1.0, 3.0, 2.0])
    assert_trees_close(
        jax.jit(jax.value_and_grad(region))(x), jax.value_and_grad(lambda x: largest(x) ** 2)(x)
    )
