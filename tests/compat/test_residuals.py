import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from remat.compat.residuals import RESIDUAL_FILLERS, RESIDUAL_WRAPPERS, policy_saves
from remat.graph.ir import flatten, is_call_or_checkpoint

X = np.ones((2, 2), np.float32)


def forward(fun):
    """The graph from `X` to the residuals of `fun`."""
    return flatten(jax.make_jaxpr(lambda x: jax.tree.leaves(jax.vjp(fun, x)[1]))(X), is_call_or_checkpoint)


def test_only_wrappers_stand_between_a_saved_value_and_its_residual():
    graph = forward(jax.checkpoint(lambda x: jnp.sin(x @ x), policy=policies.dots_saveable))
    makers = set()
    for value in graph.outputs:
        while (op := graph.producers.get(value)) and op.name in RESIDUAL_WRAPPERS:
            value = op.inputs[op.outputs.index(value)]
        makers.add(op and op.name)
    assert makers - {None} == {"dot_general"}


def test_a_branch_fills_the_places_of_the_residuals_that_it_lacks():
    graph = forward(lambda x: lax.cond(x[0, 0] > 0, jnp.sin, lambda x: x, x))
    (cond,) = (op for op in graph.ops if op.name == "cond")
    assert set() < {op.name for op in flatten(cond.params["branches"][0]).ops} <= RESIDUAL_FILLERS


@pytest.mark.parametrize(
    ("policy", "saved"),
    [
        (policies.dots_saveable, [True, False]),
        (policies.save_only_these_names("h"), [False, True]),
        (policies.offload_dot_with_no_batch_dims("device", "pinned_host"), [True, False]),
    ],
    ids=["dots", "names", "offload"],
)
def test_a_policy_takes_a_primitive_with_its_types_and_parameters(policy, saved):
    jaxpr = jax.make_jaxpr(lambda x: checkpoint_name(x @ x, "h"))(X)
    assert [policy_saves(policy, eqn) for eqn in jaxpr.eqns] == saved
