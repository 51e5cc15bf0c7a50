import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from tests.helpers import assert_trees_close
from tests.pipeline.auto.models import WIDTH, check, lm_params, masked_batch, mlp, mlp_params, pipeline


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def running(y):
    return remat.scan(lambda h, x: (jnp.sin(h + x),) * 2, y[:, 0], jnp.tile(y.T, (4, 1)))[1][-WIDTH:].T


def loss_of(tail):
    return lambda params, batch: tail(mlp(params, batch["x"]), batch["mask"])


EXACT = {
    "masked mean": lambda y, mask: (y**2 * mask).sum() / mask.sum(),
    "where": lambda y, mask: jnp.mean(y, where=mask),
    "guarded count": lambda y, mask: (y * mask).sum() / jnp.maximum(mask.sum(), 1),
    "weights normalised first": lambda y, mask: (y * (mask / mask.sum())).sum(),
    "sum": lambda y, mask: (y**2).sum(),
    "divided before the sum": lambda y, mask: (y**2 / len(y)).sum(),
    "three kinds at once": lambda y, mask: y.mean() + 0.1 * (y**2).sum() + y.mean(where=~mask),
    "mean per column": lambda y, mask: ((y * mask).sum(0) / (1 + mask.sum(0))).mean(),
    "inner product": lambda y, mask: jnp.vdot(y, mask) / mask.sum(),
    "labels by arange": lambda y, mask: y[jnp.arange(len(y)), mask.sum(1) % WIDTH].mean(),
    "custom rule": lambda y, mask: doubled_gradient(y).mean(where=mask),
    "scatter": lambda y, mask: y.at[:, 0].set(1.0).mean(where=mask),
    "in a region": lambda y, mask: remat.recompute(lambda y: jnp.sin(y).mean(where=mask), y),
    "after a nested scan": lambda y, mask: running(y).mean(where=mask),
}


@pytest.mark.parametrize("tail", EXACT)
def test_losses_of_sums_equal_the_whole_batch(tail):
    """The first microbatch is all padding."""
    check(loss_of(EXACT[tail]), mlp_params(1), masked_batch(), ranks=1, microbatches=3)


def test_a_masked_mean_follows_the_mask_from_step_to_step():
    loss, params, batch = loss_of(EXACT["masked mean"]), mlp_params(), masked_batch()
    pipe, placed = check(loss, params, batch, microbatches=4)  # of two sizes, one of them a single example
    batch["mask"] = ~batch["mask"]
    assert_trees_close(pipe.value_and_grad(placed, batch)[0], loss(params, batch))
    assert_trees_close(pipe.evaluate(placed, batch), loss(params, batch))


def test_sums_inside_a_scan_are_exact():
    def loss(params, batch):
        def layer(x, p):
            x = jnp.tanh(x @ p["w"] + p["b"])
            return x, (x**2).mean(where=batch["mask"])

        x, penalties = jax.lax.scan(layer, batch["x"], params)
        return x.sum() + penalties.sum()

    _, placed = check(loss, lm_params(4)["blocks"], masked_batch())
    assert [len(stage["w"]) for stage in placed] == [2, 2]


def test_the_weighted_reduction():
    params, batch = mlp_params(), masked_batch()
    pipe = pipeline(loss_of(lambda y, mask: ((y * mask).sum(), mask.sum())), reduction="weighted")
    value, gradients = pipe.value_and_grad(pipe.place(params, batch), batch)
    assert_trees_close(
        (value, pipe.gather(gradients)), jax.value_and_grad(loss_of(EXACT["where"]))(params, batch)
    )


def test_aux_equals_the_whole_batch():
    def loss(params, batch):
        y, mask = mlp(params, batch["x"]), batch["mask"]
        value = (y**2).mean(where=mask)
        return value, {
            "perplexity": jnp.exp(value),
            "accuracy": ((y > 0) & mask).sum() / mask.sum(),
            "correct": (y > 0).sum(),
            "tokens": mask.sum(),
            "outputs": y.T,
            "flat": y.reshape(-1),
            "three columns": y.mean(0)[:3],
            "norm": jnp.linalg.norm(params[0]),
        }

    check(loss, mlp_params(), masked_batch(), has_aux=True)


def test_one_microbatch_changes_nothing():
    check(
        loss_of(lambda y, mask: ((y - y.mean(0)) ** 2).mean()), mlp_params(), masked_batch(), microbatches=1
    )


def test_each_microbatch_has_one_key_that_all_stages_share():
    def loss(params, x, key):
        noise = jax.random.normal(key, x.shape)
        y = mlp(params, x + noise)
        return ((y - noise) ** 2).mean(), (y, noise)

    params, x = mlp_params(), np.zeros((4, WIDTH), np.float32)
    pipe = pipeline(loss, has_aux=True)
    (value, (y, noise)), _ = pipe.value_and_grad(pipe.place(params, x), x, key=jax.random.key(0))
    assert_trees_close((y, value), (mlp(params, np.asarray(noise)), ((y - noise) ** 2).mean()))
    assert not np.allclose(noise[:2], noise[2:])


@pytest.mark.parametrize("microbatches", [2, 6])
def test_a_closed_over_array_of_examples_is_refused(microbatches):
    """A microbatch of one example would broadcast against it, and raise no error of its own."""
    labels = np.ones((6, WIDTH), np.float32)
    pipe = pipeline(loss_of(lambda y, mask: ((y - labels) ** 2).mean()), microbatches=microbatches)
    with pytest.raises((TypeError, ValueError), match=r"row per example.* in the batch"):
        pipe.place(mlp_params(), masked_batch())
