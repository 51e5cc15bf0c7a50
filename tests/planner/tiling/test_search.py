import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from remat.graph.toolkit import free_values
from remat.planner.tiling.groups import tile_counts
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, first_refusal, normal, tiled, tilings_of

BATCH, TOKENS, HEADS, WIDTH, VOCAB = 2, 40, 4, 8, 200
PARAMS = {
    "x": normal(BATCH, TOKENS, WIDTH),
    "up": normal(WIDTH, 4 * WIDTH) / 3,
    "embed": normal(VOCAB, WIDTH) / 3,
    "table": normal(HEADS, 2 * TOKENS),
}


def transformer(p, make_bias=lambda p: 0.0):
    x, mask, bias = p["x"], jnp.tri(TOKENS, dtype=bool), make_bias(p)
    for _ in range(3):
        q = (x @ p["up"][:, :WIDTH]).reshape(BATCH, TOKENS, HEADS, -1)
        scores = jnp.where(mask, jnp.einsum("bthd,bshd->bhts", q, q) + bias, -1e9)
        x += jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), q).reshape(x.shape) / 4
        x += jnp.tanh(x @ p["up"]) @ p["up"].T / 4
    return jax.nn.logsumexp(x @ p["embed"].T, -1).mean()


def shapes(tilings):
    return [tilings.graph.avals[group.largest].shape for group in tilings.groups]


SCORES, HIDDEN, LOGITS = (BATCH, HEADS, TOKENS, TOKENS), (BATCH, TOKENS, 4 * WIDTH), (BATCH, TOKENS, VOCAB)


@pytest.mark.parametrize("min_bytes", [1, 10_000])
def test_scores_hidden_states_and_logits_are_groups_of_their_own(min_bytes):
    tilings = tilings_of(transformer, PARAMS, min_bytes=min_bytes)
    assert shapes(tilings) == [SCORES, HIDDEN] * 3 + [LOGITS]
    assert [group.ends_in_loss for group in tilings.groups] == [False] * 6 + [True]
    assert all(a.stop <= b.start for a, b in itertools.pairwise(tilings.groups))
    assert [way.length for way in tilings.groups[0].ways] == [HEADS, BATCH, TOKENS]


def test_each_group_makes_the_shared_mask_itself():
    tilings = tilings_of(transformer, PARAMS, min_bytes=10_000)
    graph = tilings.graph
    for group in tilings.groups:
        inputs = free_values(graph.ops[group.start : group.stop])
        assert all(graph.avals[value].shape[-2:] != (TOKENS, TOKENS) for value in inputs)
    assert not tilings.refusals
    assert_trees_close(
        compiled(graph, *jax.tree.leaves(PARAMS))(*jax.tree.leaves(PARAMS))[0], jax.jit(transformer)(PARAMS)
    )


def test_a_learned_bias_does_not_join_the_layers_that_share_it():
    def bias(p):
        distance = jnp.arange(TOKENS)[:, None] - jnp.arange(TOKENS) + TOKENS
        return p["table"][:, distance].cumsum(0) * jnp.ones((BATCH, 1, 1, 1))

    def loss(p):
        return transformer(p, bias)

    ours = tiled(loss, PARAMS, min_bytes=20_000)
    assert shapes(ours.tilings) == [SCORES] * 3 + [LOGITS]
    assert_trees_close(*(compiled(jax.grad(f), PARAMS)(PARAMS) for f in (ours, loss)))


def test_a_sharded_axis_is_never_tiled():
    graph = tilings_of(transformer, PARAMS, min_bytes=2**30).graph

    def batch_or_heads(value, axis):
        return graph.avals[value].shape[axis] in (BATCH, HEADS)

    tilings = tilings_of(transformer, PARAMS, min_bytes=20_000, is_sharded=batch_or_heads)
    assert [[way.length for way in group.ways] for group in tilings.groups] == [[TOKENS]] * 4

    tilings = tilings_of(transformer, PARAMS, min_bytes=20_000, is_sharded=lambda value, axis: True)
    assert not tilings.groups
    assert "the axis is sharded" in first_refusal(tilings)


@pytest.mark.parametrize(
    ("mix", "words"),
    [
        (
            lambda h: jax.nn.softmax(h - h.mean((0, 1))),
            r"axis 0 or 1, reduce_sum at \S*test_search.py:\d+ adds",
        ),
        (lambda h: jax.pure_callback(jnp.sin, h, h), "has no axis rule"),
        (lambda h: (jax.debug.callback(len, h), h)[1], "has side effects"),
    ],
    ids=["batch statistics", "unknown primitive", "callback"],
)
def test_a_refusal_names_the_cause(mix, words):
    tilings = tilings_of(lambda p: jnp.sin(mix(p["x"] @ p["embed"].T)).sum(), PARAMS, min_bytes=20_000)
    assert not tilings.groups
    assert re.search(words, first_refusal(tilings))


def test_side_effects_keep_their_order():
    def loss(p):
        logits = p["x"] @ p["embed"].T
        jax.debug.print("first {}", logits.max(-1), ordered=True)
        jax.debug.print("second", ordered=True)
        return jnp.tanh(logits).sum()

    tilings = tilings_of(loss, PARAMS, min_bytes=20_000)
    assert len(tilings.groups) == 1
    assert [len(op.inputs) for op in tilings.graph.ops if op.has_side_effects] == [1, 0]


def test_pairwise_distances_need_no_matmul():
    def energy(points):
        return jnp.exp(-((points[:, None] - points) ** 2).sum(-1)).sum()

    points = normal(50, 3)
    ours = tiled(energy, points, min_bytes=5_000)
    assert not ours.tilings.refusals
    assert_trees_close(*(compiled(jax.grad(f), points)(points) for f in (ours, energy)))


def test_a_student_and_a_deeper_teacher_share_one_group():
    def loss(p):
        deep = p["x"]
        for _ in range(3):
            deep = jnp.tanh(deep @ p["up"][:, :WIDTH])
        student = jax.nn.log_softmax(p["x"] @ p["embed"].T)
        return -student[..., 0].mean() - (jax.nn.softmax(deep @ p["embed"].T) * student).mean()

    tilings = tilings_of(loss, PARAMS, min_bytes=20_000)
    assert [group.ends_in_loss for group in tilings.groups] == [True]
    assert not tilings.refusals


def test_a_custom_vjp_is_tiled_only_on_the_way_to_the_loss():
    skewed = jax.custom_vjp(jnp.sin)
    skewed.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * x,))

    def loss(p):
        return (skewed(p["x"] @ p["embed"].T) ** 2).mean()

    def second(function):
        return jax.grad(lambda p: jnp.sin(jax.grad(lambda p: 99 * function(p))(p)["embed"]).sum())

    ours = tiled(loss, PARAMS, min_bytes=20_000, tiles=3)
    assert [group.ends_in_loss for group in ours.tilings.groups] == [True]
    assert_trees_close(*(compiled(second(f), PARAMS)(PARAMS) for f in (ours, loss)), rtol=1e-4)

    recomputed = tilings_of(loss, PARAMS, min_bytes=20_000, is_loss=False)
    assert not recomputed.groups
    assert "custom_vjp" in first_refusal(recomputed)


def with_rules(function, forward, backward):
    function = jax.custom_vjp(function)
    function.defvjp(forward, backward)
    return function


clipped = with_rules(lambda x: x, lambda x: (x, None), lambda _, g: (g.clip(-0.01, 0.01),))
leaky = with_rules(lambda *xs: xs, lambda *xs: (xs, None), lambda _, g: (g[0] + g[1], g[1]))
own = with_rules(jnp.sin, lambda x: (own(x), own(x)), lambda y, g: (g * y,))
scaled = with_rules(jnp.multiply, lambda x, s: (x * s, clipped(s)), lambda s, g: (g * s, None))
HIDDEN_RULES = {
    "clipped in a cond": lambda z, s: lax.cond(s > 0, lambda: z * clipped(s), lambda: z),
    "clipped in a scan": lambda z, s: lax.scan(lambda z, _: (z * clipped(s), None), z, length=2)[0],
    "clipped in a rule": scaled,
    "whole result": lambda z, s: lax.cond(s > 0, lambda: jnp.multiply(*leaky(z, s)), lambda: z),
    "recursive in a scan": lambda z, s: lax.scan(lambda z, _: (own(z), None), z, length=2)[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HIDDEN_RULES)
def test_a_custom_vjp_inside_another_op_is_followed(name):
    def loss(p):
        return jnp.sin(HIDDEN_RULES[name](p["x"] @ p["embed"].T, p["s"])).mean()

    def two_orders(function):
        return jax.value_and_grad(lambda p: sum(jnp.sin(g).sum() for g in jax.grad(function)(p).values()))

    params = PARAMS | {"s": jnp.float32(0.3)}
    functions = tiled(loss, params, min_bytes=20_000, tiles=3), loss
    assert_trees_close(*(compiled(two_orders(f), params)(params) for f in functions), rtol=1e-4)


def test_a_tiled_custom_vjp_with_an_auxiliary_output_can_be_vmapped():
    def loss(p):
        rows = own(p["x"] @ p["embed"].T).mean(-1)
        return rows.mean(), rows

    def gradient(function):
        return jax.grad(lambda p: sum(jnp.sin(out).sum() for out in jax.vmap(function)(p)))

    ours, both = tiled(loss, PARAMS, min_bytes=20_000, tiles=3), jax.tree.map(lambda x: x[None], PARAMS)
    assert ours.tilings.groups
    assert_trees_close(*(compiled(gradient(f), both)(both) for f in (ours, loss)), rtol=1e-4)


@pytest.mark.parametrize("length", [2, 3, 17, 61, 100, 1023, 1024, 50257])
def test_tile_counts_rise_and_have_no_empty_tile(length):
    counts = tile_counts(length)
    assert list(counts) == sorted(set(counts))
    assert counts[0] == 2
    assert counts[-1] >= min(length, 768)
    assert all((count - 1) * -(-length // count) < length for count in counts)
