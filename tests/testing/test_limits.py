import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.testing import assert_compiles, assert_memory
from tests.helpers import temp_bytes

X = np.ones((4, 3), "float32")


def head(w, x):
    logits = jnp.tanh(x @ w)
    return jnp.sum(logits @ w.T)


def test_memory_is_the_compilers_figure_and_a_failure_lists_lines():
    # Running this would take gigabytes.
    w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(8, 2**15), (2**15, 8)])
    needed = temp_bytes(head, w, x)
    assert_memory(head, w, x, at_most=needed)
    with pytest.raises(AssertionError, match=r"(?s)1 B over the limit.*test_limits\.py:\d+.*jnp\.tanh"):
        assert_memory(head, w, x, at_most=needed - 1)
    assert_memory(remat.chunked(head, size=64, in_axes=(None, 0), reduce="sum"), w, x, at_most="100MiB")


def test_memory_takes_the_options_of_a_gradient():
    def loss(x, w, *, scale):
        return scale * head(w, x), None

    options = {"kwargs": {"scale": 2.0}, "argnums": 1, "has_aux": True}
    with pytest.raises(AssertionError, match=r"over the limit of 1\.00 KiB"):
        assert_memory(loss, np.ones((64, 8)), np.ones((8, 64)), at_most="1KiB", **options)
    with pytest.raises(ValueError, match="at_most='lots'"):
        assert_memory(head, X, X, at_most="lots")


def test_compiles_are_counted_and_named():
    @jax.jit
    def double(x):
        return 2 * x

    with assert_compiles(at_most=1) as outer:
        double(X)
        with assert_compiles(at_most=0):
            double(X)
    with (
        pytest.raises(AssertionError, match=r"compiled 2 .* at most 1.*2 of jit\(double\)"),
        assert_compiles(1),
    ):
        double(X[:1]), double(X[:2])
    assert outer == ["jit(double)"]


def test_an_error_in_the_block_is_not_masked():
    with pytest.raises(KeyError), assert_compiles(at_most=0):
        {}[jax.jit(lambda: 1)().item()]
    with pytest.raises(ValueError, match="0 or more"), assert_compiles(at_most=-1):
        pass
