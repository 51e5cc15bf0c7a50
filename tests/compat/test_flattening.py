"""Canaries: the frames by which a frozen array knows who is flattening it."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

from remat.compat.flattening import Flattener, flattener
from tests.libraries import optional

nnx = optional("flax.nnx")
SEEN = []


@jax.tree_util.register_pytree_with_keys_class
class Spy:
    def __init__(self, value):
        self.value = value

    def tree_flatten(self):
        SEEN.append(flattener(sys._getframe().f_back))
        return (self.value,), None

    def tree_flatten_with_keys(self):
        SEEN.append(flattener(sys._getframe().f_back))
        return [(jax.tree_util.GetAttrKey("value"), self.value)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.fixture
def spy():
    SEEN.clear()
    return Spy(jnp.ones(()))


def test_every_flattening_by_a_custom_jvp_is_recognised(spy):
    read = jax.custom_jvp(lambda spy: spy.value)
    read.defjvp(lambda primals, tangents: (primals[0].value, tangents[0].value))
    read(spy)
    assert set(SEEN) == {Flattener.CUSTOM_JVP}


@pytest.mark.parametrize("library", [optax, eqx], ids=["optax", "equinox"])
def test_apply_updates_is_recognised(spy, library):
    library.apply_updates(spy, spy)
    assert set(SEEN) == {Flattener.APPLY_UPDATES}


def test_weight_decay_is_recognised(spy):
    optax.add_decayed_weights(0.1).update(spy, optax.EmptyState(), spy)
    assert set(SEEN) == {Flattener.WEIGHT_DECAY}


def test_the_nnx_optimizer_is_recognised(spy):
    model = nnx.Dict(w=nnx.Param(spy))
    nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param).update(model, nnx.state(model))
    assert Flattener.NNX_OPTIMIZER in SEEN


def test_other_callers_are_not_mistaken_for_those(spy):
    jax.tree.map(abs, jax.jit(jax.checkpoint(lambda spy: spy))(spy))
    assert set(SEEN) == {None}
