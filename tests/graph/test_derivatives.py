"""Custom rules are told that the same inputs are perturbed as without remat."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import remat
from remat import policies
from remat.graph.derivatives import varied_values
from remat.graph.ir import flatten
from tests.helpers import assert_trees_close

W, X = jnp.eye(8) + 0.1, jnp.linspace(0, 1, 256 * 8).reshape(256, 8)


@jax.custom_vjp
def timed(x, t):
    """Like a solver of differential equations, it has no derivative in time."""
    return jnp.sin(x) * t


def timed_forward(x, t):
    assert not t.perturbed
    return timed(x.value, t.value), jnp.cos(x.value) * t.value


timed.defvjp(timed_forward, lambda slope, g: (g * slope, None), symbolic_zeros=True)


@jax.custom_vjp
def product(a, b):
    """Its residuals have another structure for each set of perturbed inputs."""
    return a * b


def product_forward(a, b):
    kept = {name: other.value + 0 for name, x, other in (("a", a, b), ("b", b, a)) if x.perturbed}
    return a.value * b.value, kept


def product_backward(kept, g):
    return tuple(g * kept[name] if name in kept else None for name in "ab")


product.defvjp(product_forward, product_backward, symbolic_zeros=True)


def loss(w, x, scan=lax.scan, timed=timed, product=product):
    """`h` gets its tangent only on the second trip, and `t` never does."""

    def step(carry, _):
        h, t = carry
        return (timed(product(h, jnp.cos(w[0]) + 0 * t) @ w, t), t + 0.1), 2 * t

    (h, t), ts = scan(step, (x, jnp.ones_like(x)), length=9)
    return (timed(timed(h, t), ts[0] + jnp.floor(w[0])) ** 2).sum()


def gradient(f):
    return jax.jit(jax.value_and_grad(f))(W, X)


@functools.cache
def expected():
    return gradient(functools.partial(loss, timed=timed.fun, product=product.fun))


@pytest.mark.parametrize(
    "wrapped",
    [
        functools.partial(loss, scan=functools.partial(remat.scan, checkpoints=2)),
        functools.partial(loss, scan=functools.partial(remat.scan, checkpoints=6)),
        remat.checkpoint(loss, policy=policies.save_dots),
        remat.checkpoint(loss, policy=policies.selective(["custom_vjp_call"])),
    ],
    ids=["binomial", "nested", "replayed", "saved"],
)
def test_in_loops_and_regions(wrapped):
    assert_trees_close(gradient(wrapped), expected(), 1e-4)


def test_a_region_keeps_the_second_derivative_of_such_a_rule():
    def curvature(f):
        return jax.jit(jax.grad(jax.grad(lambda x: f(x, 2.0))))(0.5)

    assert_trees_close(curvature(remat.checkpoint(lambda x, t: timed(x, jnp.float32(t)))), -2 * jnp.sin(0.5))


def test_under_a_vmap_of_a_region():
    def slopes(checkpoint):
        batched = jax.vmap(checkpoint(lambda x: timed(x, jnp.float32(2))))
        return jax.grad(lambda x: batched(x).sum())(X[0])

    try:
        slopes(jax.checkpoint)
    except AssertionError:
        pytest.xfail("JAX's next checkpoint says that all inputs are perturbed, and vmap makes the op anew")
    assert_trees_close(slopes(remat.checkpoint), 2 * jnp.cos(X[0]))


def test_in_a_plan_that_shares_its_equations_with_plain_gradients():
    shared = jax.jit(loss)
    for f in (shared, remat.auto(shared, budget=0.7), lambda w, x: shared(w, x)):
        assert_trees_close(gradient(f), expected(), 1e-4)


def test_after_a_binomial_loop_in_a_plan():
    def deeper(w, x, scan):
        (h, t), _ = scan(lambda c, _: ((jnp.sin(c[0] @ w), c[1] + 0.1), None), (x[:1], 1.0), length=9)
        for _ in range(8):
            x = timed((x + h) @ w, t) / 4
        return x.sum()

    planned = remat.auto(
        functools.partial(deeper, scan=functools.partial(remat.scan, checkpoints=2)), budget=0.7
    )
    assert_trees_close(gradient(planned), gradient(functools.partial(deeper, scan=lax.scan)), 1e-4)


def test_an_op_can_be_differentiated_again_for_inputs_that_jax_has_seen():
    """A canary: this reaches into what JAX remembers of a forward rule."""
    graph = flatten(jax.make_jaxpr(jax.vmap(product))(X[0], X[1]))
    for argnum in (0, 1, 0):
        found = jax.grad(lambda a, b: graph(a, b)[0].sum(), argnum)(X[0], X[1])
        assert_trees_close(found, X[1 - argnum])


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, t: lax.scan(lambda c, _: ((c[0] * c[1], c[1] + 1), None), (x, t), length=2)[0],
        lambda x, t: lax.cond(t > 0, lambda: (x * t, t), lambda: (t, 2 * t)),
        lambda x, t: lax.while_loop(lambda c: c[1] < 3, lambda c: (c[0] * c[1], c[1] + 1), (x, t)),
        lambda x, t: (x * t, jnp.sign(x) + jnp.round(x) + jnp.ceil(x)),
    ],
    ids=["scan", "cond", "while", "flat"],
)
def test_only_the_first_result_is_varied(fun):
    graph = flatten(jax.make_jaxpr(fun)(1.0, 1.0))
    varied = varied_values(graph, graph.inputs[:1])
    assert [value in varied for value in graph.outputs] == [True, False]
