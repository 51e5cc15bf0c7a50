"""Canaries: subclassing Flax modules, and Linen's counters of keys."""

import jax

from remat.compat.subclassing import linen_draws, with_call
from tests.libraries import optional

linen, nnx = optional("flax.linen"), optional("flax.nnx")


def test_linen_leaves_a_marked_method_alone():
    def call(self):
        return None

    assert with_call(linen.Dense, call).__call__ is call


def test_an_nnx_class_that_is_no_pytree_has_a_subclass_that_is_none():
    class Opaque(nnx.Module, pytree=False):
        pass

    assert jax.tree.leaves(module := with_call(Opaque, lambda self: None)()) == [module]


def test_linen_counts_its_draws():
    module = linen.Dense(1).bind({}, rngs={"params": jax.random.key(0), "dropout": jax.random.key(1)})
    for stream in ("params", "dropout", "dropout"):
        module.scope.push(reuse=True, name="inner").make_rng(stream)
    assert linen_draws([module.scope]) == 2
