"""Canaries: what a lowered program holds, and its text."""

import jax
import numpy as np
import pytest

from remat.compat.lowered import is_opaque, lowered_jaxpr, quoted, without_commitment

X = np.ones(2, "float32")


def first(x, unused):
    return 2 * x


def test_a_callback_shows_in_the_text():
    assert is_opaque(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(X).as_text())
    assert is_opaque(jax.jit(lambda x: jax.debug.print("{}", x)).lower(X).as_text())
    assert not is_opaque(jax.jit(first).lower(X, X).as_text())


def test_an_axis_name_is_quoted_as_mlir_does():
    name = 'dätä "x" \\'
    x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], (name,)), jax.P(name)))
    assert quoted(name) in jax.jit(first).lower(x, X).as_text()


@pytest.mark.parametrize("donated", [(), 0])
def test_commitment_can_be_erased_from_the_text(donated):
    lower = jax.jit(first, donate_argnums=donated).lower
    committed = jax.device_put(X, jax.devices()[0])
    assert without_commitment(lower(committed, X).as_text()) == lower(X, X).as_text()


def test_unused_arguments_are_found():
    assert lowered_jaxpr(jax.jit(first).trace(X, X))[1] == [True, False]
