import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import remat
from tests.helpers import assert_trees_close
from tests.libraries import optional

nn, nnx = optional("flax.linen"), optional("flax.nnx")

X = jnp.arange(1.0, 3.0)
STEPS = [lambda x: (x[0], 2 * x[1]), lambda a, b: {"b": a, "a": a * b}, lambda a, b: a - b, jnp.sin]


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize("segments", [2, 4])
def test_a_flax_sequential_unpacks_tuples_and_dicts(library, segments):
    model = nnx.Sequential(*STEPS) if library == "nnx" else nn.Sequential(STEPS).bind({})
    assert_trees_close(remat.checkpoint_sequential(model, segments, (X, X)), model((X, X)))


def test_a_list_passes_one_value_along():
    assert remat.checkpoint_sequential([lambda x: (x, x), len], 2, X) == 2


def test_an_equinox_sequential_passes_its_key():
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0)), lambda x, *, key: jnp.tanh(x)])
    for given in (model, remat.checkpoint(model)):
        assert_trees_close(remat.checkpoint_sequential(given, 2, X), model(X))


def test_a_module_that_may_be_more_than_its_layers_is_refused():
    class Residual(eqx.nn.Sequential):
        def __call__(self, x):
            return x + super().__call__(x)

    for model in (eqx.nn.MLP(2, 2, 2, 2, key=jax.random.key(0)), Residual([eqx.nn.Identity()] * 2)):
        with pytest.raises(
            TypeError, match=f"{type(model).__name__}, which may do more than call its layers"
        ):
            remat.checkpoint_sequential(model, 2, X)
