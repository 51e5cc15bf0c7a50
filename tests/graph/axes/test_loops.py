"""Splits inside a real loop, whose last tile repeats rows, and inside a nest of two."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.sparse.linalg import cg

from remat.graph.axes import Cut, Mixing, Prover, Tile
from remat.graph.ir import flatten
from tests.graph.axes.helpers import in_a_loop, one_tile, separate_batch
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal

X, W = normal(7, 5, 3), normal(3, 3) / 4
IDS = np.array([2, 0, 9, 1, 1, -1, 2])


def with_backward(backward, function=lambda x, w: jnp.tanh(x @ w)):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x, w: (function(x, w), (x, w)), lambda kept, g: backward(*kept, g))
    return custom


def outer(x, g):
    return jnp.einsum("abi,abj->ij", x, g)


def fixed_point(step, z):
    def moves(state):
        return abs(state[0] - state[1]).max() > 1e-4

    return lax.while_loop(moves, lambda state: (step(state[0]), state[0]), (z, z + 1))[0]


def implicit(x, w):
    def solution(x, w):
        return fixed_point(lambda z: jnp.tanh(z @ w + x), x)

    def backward(x, w, g):
        _, pull = jax.vjp(lambda z, x, w: jnp.tanh(z @ w + x), solution(x, w), x, w)
        return pull(fixed_point(lambda u: g + pull(u)[0], g))[1:]

    return jax.vmap(jax.vmap(with_backward(backward, solution), (0, None)), (0, None))(x, w)


def by_root(x, w):
    def root(x):
        def solve(f, z):
            return fixed_point(lambda z: z - f(z), z)

        def linear_solve(g, y):
            return jnp.linalg.solve(jax.jacobian(g)(y), y)

        return lax.custom_root(lambda z: z - jnp.tanh(z @ w + x), x, solve, linear_solve)

    return jax.vmap(root)(x[:, 0])


def by_descent(x, w):
    """The solver divides zero by zero, if it is given zeros."""

    def solve(a, b):
        return b * (b @ b) / (b @ a(b))

    return jax.vmap(lambda b: lax.custom_linear_solve(lambda v: v @ w @ w.T, b, solve, symmetric=True))(
        x[:, 0]
    )


def with_descent_in_its_rule(x, w):
    function = jax.custom_jvp(lambda x, w: x[:, 0])
    function.defjvp(lambda xs, dots: (function(*xs), by_descent(dots[0], xs[1])))
    return function(x, w)


def layers(step, init=0.0):
    return lambda x, w: lax.scan(lambda c, w: step(*c, w), (x, jnp.float32(init)), jnp.stack([w, w.T]))


def summed_by_rule(x, w):
    total = jax.custom_jvp(lambda x: jnp.sin(x).sum())
    total.defjvp(lambda xs, dots: (total(*xs), (xs[0] * dots[0]).sum() / 2))
    return total(x @ w)


clipped = with_backward(lambda x, w, g: (g.clip(-0.3, 0.3), outer(x, g.clip(-0.3, 0.3)) / 2))

# Their backward passes need each row's own cotangent.
NONLINEAR = {
    "implicit layer": implicit,
    "clipped rows": clipped,
    "gradient of no cotangent": with_backward(lambda x, w, g: (g + x, outer(x, g + 1))),
    "normalised rows": with_backward(lambda x, w, g: ((n := g / abs(g).sum(2, keepdims=True)), outer(x, n))),
    "a sum": with_backward(lambda x, w, g: (g * x, g * outer(x, x)), lambda x, w: (x @ w).sum()),
    "in a scan": lambda x, w: layers(lambda h, c, w: ((clipped(h, w), c), None))(x, w)[0][0],
    "in a cond": lambda x, w: lax.cond(w[0, 0] < 9, clipped, jnp.matmul, x, w),
    "ODE solves": lambda x, w: jax.vmap(lambda y: odeint(lambda y, t: jnp.tanh(y @ w), y, jnp.arange(2.0)))(
        x
    ),
    "conjugate gradients": lambda x, w: jax.vmap(lambda b: cg(lambda v: v + v @ w @ w.T, b)[0])(x[:, 0]),
    "descent": by_descent,
}
turned = with_backward(lambda x, w, g: (g @ w, outer(g, x)))
LINEAR = {
    "root": by_root,
    "search": lambda x, w: jnp.interp(x, jnp.arange(-1.0, 2.0), w[0]),
    "exponents": lambda x, w: jnp.ldexp(*jnp.frexp(x @ w)),
    "a rule in a scan": lambda x, w: layers(lambda h, c, w: ((turned(h, w), c), None))(x, w)[0][0],
    "a rule on the weight": lambda x, w: lax.cond(w[0, 0] < 9, lambda: x @ turned(w[None], w)[0], lambda: x),
    "a sum for each layer": lambda x, w: layers(lambda h, c, w: ((h @ w, c), jnp.sin(h).mean()))(x, w)[1],
    "a carried sum": lambda x, w: layers(lambda h, c, w: ((h @ w, c / 2 + (h**2).sum()), None))(x, w)[0][1],
    "a sum in a cond": lambda x, w: lax.cond(w[0, 0] < 9, lambda: jnp.cos(x @ w).mean(), lambda: 0.0),
    "a sum by a rule": summed_by_rule,
    "a weight's gradient": lambda x, w: jax.grad(
        lambda w: lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0].sum()
    )(w),
    "added to the weight": lambda x, w: w.at[IDS].add(x[:, 0] @ w).at[IDS[::-1]].subtract(x[:, 1]),
    "every other entry": lambda x, w: (x[:, :4] @ w).reshape(-1, 3)[1::2],
    "spread out": lambda x, w: lax.pad((x @ w).reshape(-1, 3), w[0, 0], ((1, 1, 2), (0, 0, 0))),
    "positions": lambda x, w: (x @ w).swapaxes(0, 1).ravel() * jnp.arange(x.size, dtype=x.dtype) / 50,
    "dropout": lambda x, w: x @ w * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
}


def step(function):
    return jax.value_and_grad(lambda *args: 3 * jnp.sin(function(*args)).sum(), (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", NONLINEAR | LINEAR)
def test_a_loop_has_the_same_gradient(name):
    function = (NONLINEAR | LINEAR)[name]
    ours = in_a_loop(function, X, W, size=3)
    assert any(split.nonlinear for split in ours.splits.values()) == (name in NONLINEAR)
    assert_trees_close(*(compiled(step(f), X, W)(X, W) for f in (ours, function)), rtol=1e-4)


MIXING = {
    "clipped sum": with_backward(lambda x, w, g: (g, outer(x, g).clip(-1, 1))),
    "clipped by the whole norm": with_backward(lambda x, w, g: (g / abs(g).sum(), None)),
    "weight decay": with_backward(lambda x, w, g: (g, outer(x, jnp.tanh(g)) + w)),
    "sum read by the rows": with_backward(lambda x, w, g: (jnp.tanh(g) @ outer(x, g), None)),
    "one test for all rows": with_backward(lambda x, w, g: (fixed_point(lambda u: g + u @ w, g), None)),
    "a carry that starts at one": layers(lambda h, c, w: ((h @ w, c + h.sum()), None), 1.0),
    "a carry that counts trips": layers(lambda h, c, w: ((h @ w, c + h.sum() + 1), None)),
    "a carry that the rows read": layers(lambda h, c, w: ((h * c, c + h.sum()), None)),
    "a squared carry": layers(lambda h, c, w: ((h, c * c + h.sum()), None)),
    "a product of sums": layers(lambda h, c, w: ((h, c + h.sum()), c * h.sum())),
    "a rounded count": layers(lambda h, c, w: ((h, c), lax.div((h > 0).sum(), 2))),
    "a constant branch": lambda x, w: lax.cond(w[0, 0] < 9, x.sum, lambda: 1.0),
    "a sum that stops a loop": lambda x, w: lax.while_loop(lambda c: c < 9, lambda c: c + abs(x).sum(), 0.0),
    "a clipped weight": lambda x, w: lax.cond(w[0, 0] < 9, lambda: x @ clipped(w[None], w)[0], lambda: x),
    "a solver that only the rule shows": with_descent_in_its_rule,
    "a stride across the rows": lambda x, w: x.reshape(-1, 3)[::2],
    "uneven padding": lambda x, w: lax.pad(x, 0.0, ((0, 0, 1), (0, 0, 0), (0, 0, 0))),
    "shifted padding": lambda x, w: lax.pad(x, 0.0, ((2, -1, 1), (0, 0, 0), (0, 0, 0))),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_near_miss_is_refused(name):
    graph = flatten(jax.make_jaxpr(MIXING[name])(X, W))
    found = separate_batch(graph, {graph.inputs[0]: 0})
    assert isinstance(found, Mixing) or any(split.drawback for split in found.splits.values())


def test_a_tile_gives_no_gradient_to_what_a_rule_closes_over():
    def function(x, w):
        scaled = jax.custom_vjp(lambda x: x * w[0])
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g,))
        return scaled(x)

    for each in (jax.jit(function), in_a_loop(function, X, W, size=3)):
        with pytest.raises(Exception, match="closed-over value"):
            jax.eval_shape(step(each), X, W)


NESTED = {
    "sum": lambda x, w: jnp.cos(x @ w).sum(0),
    "mask": lambda x, w: x @ w * jnp.tri(7, 5)[..., None],
    "merged rows": lambda x, w: jnp.sin(x.reshape(-1, 3) @ w).reshape(x.shape).sum(0),
    "tally": lambda x, w: jax.ops.segment_sum(x @ w, IDS, 3),
    "picked": lambda x, w: (x @ w)[np.arange(7), :, IDS % 3],
    "softmax": lambda x, w: jax.nn.softmax(jax.nn.relu(x @ w)),
    **{name: LINEAR[name] for name in ("dropout", "a carried sum", "a sum by a rule", "a rule in a scan")},
    **{name: NONLINEAR[name] for name in ("implicit layer", "a sum")},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NESTED)
def test_a_tile_splits_again(name):
    place = jnp.int32(4), None if name == "implicit layer" else jnp.int32(2)

    def body(x, w, start):
        return tile(x, start, place[1], w)

    tile = one_tile(NESTED[name], X, W, size=3)
    nest, args = in_a_loop(body, X, W, place[0], size=2, axis=1), (X, W, place[0])
    assert_trees_close(*(compiled(step(f), *args)(*args) for f in (nest, body)), rtol=1e-4)
    if name in ("dropout", "mask"):
        made = flatten(jax.make_jaxpr(body)(*args)).ops
        assert {"remat_threefry", "iota"}.intersection(op.name for op in made) <= {
            o.name for o in nest.splits
        }
        assert all(7 not in op.shapes[-1] for op in made)


def test_a_stride_is_followed_back_from_its_result():
    graph = flatten(jax.make_jaxpr(lambda x: lax.slice(x, (2,), (12,), (3,)))(np.zeros(12)))
    split, x, tile = Prover(graph).split(graph.ops[0], 1, Cut(0)), jnp.arange(12.0), Tile(1, 2)
    assert split.apply(tile, [split.inputs[0].take(x, tile)])[0].tolist() == [5, 8]
