"""Under `vmap`, a loop or a check runs while any row needs it. That test reads all rows, and mixes none."""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.compat.versions import rules_skip_unread_results
from tests.helpers import assert_trees_close
from tests.pipeline.auto.models import check

W, X = np.eye(4, dtype="f") / 2, np.arange(1, 33, dtype="f").reshape(8, 4)


def is_large(x):
    return jnp.abs(x).max() > 1


ROWS = {
    "a check": lambda w, x: eqx.error_if(x @ w, x[0] < 0, "negative"),
    "our loop": lambda w, x: remat.while_loop(is_large, lambda x: x @ w, x, max_steps=8),
    "Equinox's loop": lambda w, x: eqxi.while_loop(
        is_large, lambda x: x @ w, x, max_steps=8, kind="checkpointed"
    ),
}


def loss_of(rows):
    return jax.jit(jax.value_and_grad(lambda w: (rows(w, X) ** 2).sum()))(W)


@pytest.mark.parametrize("name", ROWS)
def test_chunked_is_exact(name):
    if name == "Equinox's loop" and not rules_skip_unread_results():
        pytest.skip("Under JAX_CUSTOM_JVP3, Equinox's loop fails in a plain lax.map too.")
    rows = jax.vmap(ROWS[name], (None, 0))
    assert_trees_close(loss_of(remat.chunked(rows, size=4, in_axes=(None, 0))), loss_of(rows))


def test_a_pipeline_is_exact_even_if_a_metric_is_a_vote():
    def loss(w, x):
        y = jax.vmap(ROWS["our loop"], (None, 0))(w, x)
        return (y**2).mean(), jax.vmap(eqxi.unvmap_max, out_axes=None)((x @ w)[:, 0].astype(int))

    check(loss, W, X, ranks=1, has_aux=True)


@pytest.mark.parametrize("use", [jnp.divide, lambda x, most: jnp.where(x > 3, x, most)])
def test_a_vote_that_is_read_as_data_is_refused(use):
    rows = jax.vmap(lambda w, x: use(x @ w, eqxi.unvmap_max(x[0].astype(int))), (None, 0))
    with pytest.raises(ValueError, match=r"unvmap_max.*combines different rows"):
        remat.chunked(rows, size=4, in_axes=(None, 0))(W, X)


def test_an_operand_that_a_rule_passes_over_may_have_the_rows():
    first = jax.custom_jvp(lambda x, _: jnp.sin(x))
    first.defjvp(lambda primals, dots: (jnp.sin(primals[0]), jnp.cos(primals[0]) * dots[0]))

    def rows(w, x):
        def step(carry, _):
            y = first(carry[0] @ w, carry[1])
            return (y * carry[1], carry[1]), None

        return jax.lax.scan(step, (x, jnp.full_like(x, 2)), length=2)[0][0]

    assert_trees_close(loss_of(remat.chunked(rows, size=4, in_axes=(None, 0))), loss_of(rows))
