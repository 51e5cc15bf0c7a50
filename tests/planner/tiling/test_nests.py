"""Graphs rewritten into nests of loops, with no planner to choose among the limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from remat.compat.jaxprs import all_eqns
from remat.graph.costs import eqn_cost
from remat.planner.tiling import nested
from remat.planner.trace.normalise import opened
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal

LIMIT = 4096


def in_nests(fun, *args, limit=LIMIT):
    graph, tree = opened(jax.make_jaxpr(fun)(*args))[0], jax.tree.structure(jax.eval_shape(fun, *args))
    graph = nested(graph, limit, varied=graph.inputs)
    return lambda *args: tree.unflatten(graph(*jax.tree.leaves(args)))


def step(fun, *args):
    return compiled(jax.value_and_grad(fun, tuple(range(len(args)))), *args)


def temp(program):
    return program.memory_analysis().temp_size_in_bytes


def count(name, fun, *args):
    return sum(eqn.primitive.name == name for eqn in all_eqns(jax.make_jaxpr(fun)(*args)))


def wide(w, x):
    return jnp.tanh(x @ w)


def batch_norm(w, x):
    h = wide(w, x)
    return jnp.sin((h - h.mean(0)) / h.std(0) + h).sum()


def both_ways(w, x):
    scores = x @ wide(w[:, :4], x).T
    return (jax.nn.log_softmax(scores, 0) * jax.nn.softmax(scores, 1)).sum()


def with_its_transpose(w, x):
    scores = x @ wide(w[:, :4], x).T
    return jnp.sin(scores * scores.T).sum()


def tied_extremes(w, x):
    h = jnp.round(3 * lax.stop_gradient(wide(w, x))) + (wide(w, x) - lax.stop_gradient(wide(w, x)))
    return jnp.sin(jnp.sort(h, 1).max(0)).sum() + h.min() ** 2 + jnp.any(h > 2)


def neighbours(w, x):
    return (jnp.diff(jnp.cumsum(wide(w, x), 1), axis=0) ** 2).sum()


def messages(w, x):
    senders, receivers = np.arange(len(x)) * 7 % 9, np.arange(len(x)) * 5 % 11 - 1  # Some are out of range.

    def energy(nodes):
        sent = jnp.sort(wide(w, nodes.at[senders].get(mode="fill", fill_value=0.5) * x), 1)
        return jnp.tanh(jax.ops.segment_sum(sent, receivers, 8) / 16).sum()

    return (jax.grad(energy)(x[:8]) ** 2).sum()


def rollout(w, x, reverse=False):
    def advance(state, row):
        state = jnp.tanh(jnp.roll(state, 1) + row)
        return state, state

    last, states = lax.scan(advance, w[0], x @ w, reverse=reverse)
    return (jnp.sin(states) ** 2).sum() + last[0]


def reversed_rollout(w, x):
    return rollout(w, x, reverse=True)


def made_outside(w, x):
    costs = x @ wide(w[:, :4], x).T / 4

    def advance(g, _):
        return -jax.nn.logsumexp(costs.T - jax.nn.logsumexp(g + costs, 1), 1), None

    return jnp.sin(lax.scan(advance, x[:, 0], length=2)[0]).sum()


def dropout(w, x):
    h = wide(w, x)
    return jnp.sin(jnp.where(jax.random.bernoulli(jax.random.key(1), 0.7, h.shape), h, 0).sum(1)).sum()


def merged_axes(w, x):
    h = jnp.stack([wide(w, x), wide(w, -x) ** 2]).reshape(-1, w.shape[1])
    return jax.nn.logsumexp(h).sum() + jnp.sin(h.sum(1)).sum()


LOSSES = [
    *(batch_norm, both_ways, with_its_transpose, tied_extremes, neighbours, messages),
    *(rollout, reversed_rollout, made_outside, dropout, merged_axes),
]


@pytest.mark.parametrize(
    ("loss", "rows"), [*((loss, 251) for loss in LOSSES), (both_ways, 256), (rollout, 256)]
)
@pytest.mark.slow
def test_the_gradient_is_the_same_in_less_memory(loss, rows):
    args = normal(4, 128), normal(rows, 4)
    ours, plain = step(in_nests(loss, *args), *args), step(loss, *args)
    assert_trees_close(ours(*args), plain(*args), 2e-4)
    assert temp(ours) < temp(plain) / (1.5 if "rollout" in loss.__name__ else 3)


def test_statistics_take_a_pass_each():
    args = normal(4, 128), normal(256, 4)

    def centred(w, x):
        h = jnp.sort(wide(w, x), 1)
        return jnp.sin(h - h.mean(0)).sum()

    assert count("scan", in_nests(centred, *args), *args) == 2
    assert count("scan", in_nests(centred, *args, limit=2**20), *args) == 0


@pytest.mark.parametrize("loss", [both_ways, tied_extremes, rollout])
@pytest.mark.slow
def test_other_derivatives_are_the_same(loss):
    args = normal(4, 32), normal(67, 4)

    def derivatives(fun):
        gradient = jax.grad(fun, (0, 1))
        return compiled(lambda *xs: (jax.jvp(fun, xs, xs), jax.jvp(gradient, xs, xs)), *args)(*args)

    assert_trees_close(derivatives(in_nests(loss, *args, limit=1024)), derivatives(loss), 2e-4)


def test_a_bitwise_reduction_keeps_the_bits_of_every_tile():
    def bits(flags):
        return jnp.bitwise_or.reduce(1 << jnp.sort(flags % 31, 1), axis=(0, 1))

    flags = np.arange(64 * 64, dtype=np.int32).reshape(64, 64) // 150
    assert in_nests(bits, flags)(flags) == bits(flags) == 2**28 - 1


def test_an_empty_row_of_a_logsumexp_has_a_finite_tangent():
    def loss(w, x):
        return jnp.logaddexp(jax.nn.logsumexp(wide(w, x), 1, where=x[:, :1] > 0), 0).sum()

    args = normal(4, 64), normal(64, 4)
    ours, plain = (
        compiled(lambda *xs, f=f: jax.jvp(f, xs, xs), *args)(*args) for f in (in_nests(loss, *args), loss)
    )
    assert_trees_close(ours, plain, 1e-4)


def attention(mask, fill):
    def loss(q, k, v):
        return jnp.sin(jax.nn.softmax(jnp.where(mask(q), jnp.tanh(q @ k.T), fill)) @ v).sum()

    return loss


def causal(q):
    return jnp.tri(len(q), dtype=bool)


def documents(q):
    ids = jnp.cumsum(q[:, 0] > 2)
    return (ids[:, None] == ids) & (q[:, 1:2] < 2)  # A few rows are masked whole.


@pytest.mark.parametrize(
    ("mask", "fill", "spoiled"),
    [(causal, -jnp.inf, 1), (causal, -jnp.inf, None), (documents, -1e9, 2), (documents, 0.5, None)],
)
@pytest.mark.slow
def test_hidden_tiles_keep_the_plain_results(mask, fill, spoiled):
    args = [normal(256, 4), normal(4, 256).T.copy(), normal(256, 6)]
    if spoiled:
        args[spoiled][-1, 0] = np.nan
    ours = in_nests(loss := attention(mask, fill), *args)
    assert (count("scan", ours, *args), count("cond", ours, *args)) == (2, 1)
    assert_trees_close(step(ours, *args)(*args), step(loss, *args)(*args), 1e-4)


@pytest.mark.parametrize("order", [jnp.less, lambda a, b: ~(a < b) & True])
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.slow
def test_an_order_of_integers_is_tested_at_its_corners(order, is_sorted):
    def mask(q):
        times = (100 * q[:, 0]).astype(int)
        times = jnp.sort(times) if is_sorted else times
        return lax.select(
            flags := order(times[:, None] - 3, times), jnp.ones_like(flags), jnp.zeros_like(flags)
        )

    args = normal(256, 4), normal(4, 256).T.copy(), normal(256, 6)
    ours = in_nests(loss := attention(mask, -1e9), *args)
    tests = [eqn for eqn in all_eqns(jax.make_jaxpr(ours)(*args)) if eqn.primitive.name == "reduce_and"]
    assert (2, 2) in {eqn.invars[0].aval.shape for eqn in tests}
    assert_trees_close(step(ours, *args)(*args), step(loss, *args)(*args), 1e-4)


def test_a_hidden_tile_runs_no_matmul_of_its_size():
    args = normal(256, 4), normal(256, 4), normal(256, 6)
    eqns = all_eqns(jax.make_jaxpr(in_nests(attention(causal, -1e9), *args))(*args))
    (cond,) = (eqn for eqn in eqns if eqn.primitive.name == "cond")
    shown, hidden = (sum(eqn_cost(eqn).matmul_flops for eqn in each.eqns) for each in cond.params["branches"])
    assert shown > 100 * hidden


def test_a_batched_matmul_has_its_operands_in_order_before_its_loop():
    def loss(q, k):
        return jnp.sin(jnp.einsum("thd,dsh->hts", q, k)).sum()

    args = normal(64, 2, 4), normal(4, 96, 2)
    ours = in_nests(loss, *args)
    (loop,) = (eqn for eqn in jax.make_jaxpr(ours)(*args).eqns if eqn.primitive.name == "scan")
    eqns = list(all_eqns(loop.params["jaxpr"]))
    (numbers,) = {eqn.params["dimension_numbers"] for eqn in eqns if eqn.primitive.name == "dot_general"}
    assert numbers == (((2,), (2,)), ((0,), (0,)))
    assert temp(step(ours, *args)) < temp(step(loss, *args)) / 2
    assert_trees_close(step(ours, *args)(*args), step(loss, *args)(*args), 1e-4)


@pytest.mark.slow
def test_narrow_gradients_are_added_in_float32():
    w, x = jnp.ones((1, 64), jnp.bfloat16), jnp.ones((4096, 1), jnp.bfloat16)

    def loss(w, x):
        return jnp.cumsum(x @ w, 1)[:, -1].sum()

    ours = in_nests(loss, w, x, limit=512)
    assert count("scan", ours, w, x) == 1
    value, (gradient, _) = step(ours, w, x)(w, x)
    assert (value, *np.unique(gradient)) == (4096 * 64, 4096)


@pytest.mark.slow
def test_a_metric_with_no_finite_derivative_leaves_the_gradient_alone():
    args = normal(4, 128), normal(256, 4)

    def loss(w, x):
        h = jnp.sort(wide(w, x), 1)
        return (h**2).sum(), jnp.sqrt(0 * h).sum()

    ours, plain = (jax.grad(fun, has_aux=True) for fun in (remat.auto(loss, budget=0.2, has_aux=True), loss))
    assert_trees_close(jax.jit(ours)(*args), plain(*args))


def test_a_backward_rule_that_clips_gets_its_whole_cotangent():
    clipped = jax.custom_vjp(lambda h: h)
    clipped.defvjp(lambda h: (h, None), lambda _, g: (g.clip(-0.1, 0.1),))

    def loss(w, x):
        h = clipped(wide(w, x))
        return jnp.sin(jnp.sort(h - h.mean(0), 1)).sum()

    args = normal(4, 64), normal(64, 4)
    assert_trees_close(step(in_nests(loss, *args), *args)(*args), step(loss, *args)(*args), 1e-4)
