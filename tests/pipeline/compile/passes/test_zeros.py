from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from remat.pipeline.compile.passes.zeros import known_zeros


def test_only_numeric_constants_are_compared_with_zero():
    constants = [0.0, np.zeros((1, 1), np.float32), 2.0, np.zeros((), jax.dtypes.float0)]
    assert known_zeros(SimpleNamespace(constants=dict(enumerate(constants)), ops=())) == {0, 1}


def pair(x):
    return 2 * x, jnp.sqrt(x)


@pytest.mark.parametrize(
    "fun",
    [
        remat.checkpoint(pair),
        lambda x: lax.cond(x[0] < 1, pair, pair, x),
        lambda x: lax.map(pair, x),
        lambda x: lax.optimization_barrier(pair(x)),
        lambda x: (2 * x, jnp.sqrt(x)[jnp.array([1, 0])]),
        lambda x: (2 * x, lax.scan(lambda h, _: (jnp.sqrt(h), None), x, length=2)[0]),
    ],
    ids=["region", "cond", "rows", "barrier", "gather", "carry"],
)
def test_a_missing_cotangent_meets_no_infinite_slope_inside_a_body(fun):
    node = remat.ScheduleNode(fun)
    node.forward(jnp.zeros(2))
    assert node.backward((jnp.ones(2), None))[0].tolist() == [2, 2]
