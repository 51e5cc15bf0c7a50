import functools

import jax
import jax.numpy as jnp
import pytest

import remat
from tests.helpers import assert_trees_close
from tests.pipeline.auto.models import (
    block,
    check,
    indexed,
    lm_loss,
    lm_params,
    pipeline,
    scanned,
    tokens,
)


def iterated(blocks, x):
    for w, b in zip(blocks["w"], blocks["b"], strict=True):
        x = block({"w": w, "b": b}, x)
    return x


def scaled_first(blocks, x):
    return scanned(jax.tree.map(lambda stack: 2 * stack, blocks), x)


def in_two_scans(blocks, x):
    x = scanned(jax.tree.map(lambda stack: stack[:2], blocks), x)
    return scanned(jax.tree.map(lambda stack: stack[2:], blocks), x)


def with_outputs(blocks, x):
    def layer(x, xs):
        return block(xs[0], x) * xs[1], x

    x, earlier = jax.lax.scan(layer, x, (blocks, jnp.linspace(1, 2, len(blocks["w"]))))
    return x + earlier[1]


BODIES = {
    "scanned": scanned,
    "indexed": indexed,
    "iterated": iterated,
    "scaled first": scaled_first,
    "two scans": in_two_scans,
    "other inputs and outputs": with_outputs,
    "checkpointed layers": functools.partial(scanned, block=remat.checkpoint(block)),
    "one checkpoint round all": jax.checkpoint(jax.jit(indexed)),
}


def layers_per_stage(placed, axis=0):
    return [0 if (w := stage["blocks"]["w"]) is None else w.shape[axis] for stage in placed]


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_a_stack_is_cut_unevenly_to_make_room_for_the_head(body):
    params = lm_params(5)
    pipe, placed = check(lm_loss(BODIES[body]), params, tokens())
    assert layers_per_stage(placed) in ([3, 2], [4, 1])
    assert_trees_close(pipe.gather(placed), params, rtol=0)


def test_a_reversed_scan_gives_the_last_rows_to_the_first_stage():
    params = lm_params(5)
    _, placed = check(lm_loss(functools.partial(scanned, reverse=True)), params, tokens())
    assert_trees_close(placed[0]["blocks"]["w"][-1], params["blocks"]["w"][-1], rtol=0)


def test_layers_stacked_along_another_axis():
    params = lm_params(5)
    params["blocks"] = jax.tree.map(lambda stack: stack.swapaxes(0, 1), params["blocks"])
    loss = lm_loss(lambda blocks, x: scanned(jax.tree.map(lambda stack: stack.swapaxes(0, 1), blocks), x))
    assert sum(layers := layers_per_stage(check(loss, params, tokens())[1], axis=1)) == 5 > max(layers)


def test_rows_read_out_of_order_stay_together():
    def shuffled(blocks, x):
        for layer in (0, 2, 4, 1, 3):
            x = block({name: stack[layer] for name, stack in blocks.items()}, x)
        return x

    assert layers_per_stage(check(lm_loss(shuffled), lm_params(5), tokens())[1]) == [5, 0]


@pytest.mark.slow
def test_weight_decay_is_computed_where_the_weights_live():
    def loss(params, ids):
        return lm_loss()(params, ids) + 0.1 * sum(
            jnp.vdot(w, w) + jnp.abs(w).sum() for w in jax.tree.leaves(params)
        )

    pipe, _ = check(loss, lm_params(5), tokens())
    assert [stage.tied for stage in pipe.plan_for(lm_params(5), tokens()).stages] == [
        (),
        ("params['embed']",),
    ]


def test_a_loop_that_cannot_be_cut_warns():
    def looped(blocks, x):
        return jax.lax.fori_loop(0, 24, lambda i, x: block({name: w[i] for name, w in blocks.items()}, x), x)

    with pytest.warns(remat.RematWarning, match=r"`scan` at .*test_stacks.py:\d+ holds much of the work"):
        pipeline(lm_loss(looped), ranks=3).place(lm_params(24), tokens())


def test_equal_maxima_of_a_stack_share_their_gradient_evenly():
    params = lm_params(5)
    params["blocks"]["b"][:] = 0.5
    check(lambda params, ids: lm_loss()(params, ids) + params["blocks"]["b"].max(), params, tokens())
