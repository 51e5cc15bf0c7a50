"""Canaries: Flax's private attributes and errors."""

import jax
import pytest

from remat.compat.flax_state import (
    is_from_another_trace,
    linen_draws,
    linen_scopes,
    live_collections,
    with_call,
)
from tests.libraries import optional

nn, nnx = optional("flax.linen"), optional("flax.nnx")


def test_nnx_refuses_a_change_from_another_trace_by_that_name():
    variable = nnx.Variable(0.0)
    with pytest.raises(Exception, match="trace") as refusal:
        jax.make_jaxpr(variable.set_raw_value)(1.0)
    assert is_from_another_trace(refusal.value)


def test_a_running_linen_module_is_found_with_its_live_variables():
    class Counter(nn.Module):
        @nn.compact
        def __call__(self):
            (scope,) = linen_scopes([])
            live_collections(scope)["stats"]["count"] += 1
            return self.get_variable("stats", "count"), scope.is_mutable_collection("stats")

    assert Counter().apply({"stats": {"count": 1}}, mutable=True) == ((2, True), {"stats": {"count": 2}})


def test_a_bound_linen_module_can_be_set_up_ahead():
    calls = []

    class Lazy(nn.Module):
        def setup(self):
            calls.append("setup")

    module = Lazy().bind({})
    assert (linen_scopes([module, "text"]), calls) == ([module.scope], ["setup"])


def test_linen_leaves_a_marked_method_alone():
    def call(self):
        return None

    assert with_call(nn.Dense, call).__call__ is call


def test_an_nnx_class_that_is_no_pytree_has_a_subclass_that_is_none():
    class Opaque(nnx.Module, pytree=False):
        pass

    assert jax.tree.leaves(module := with_call(Opaque, lambda self: None)()) == [module]


def test_linen_counts_its_draws():
    module = nn.Dense(1).bind({}, rngs={"params": jax.random.key(0), "dropout": jax.random.key(1)})
    for stream in ("params", "dropout", "dropout"):
        module.scope.push(reuse=True, name="inner").make_rng(stream)
    assert linen_draws([module.scope]) == 2
