"""Canaries: how `jax.jit` dispatches."""

import jax
import numpy as np
import pytest

from remat.compat.dispatch import declined_to_trace, dispatch_facts, runs_executables, trace_context

X = np.ones(2, "float32")


def test_the_top_level_is_told_from_a_trace():
    inside = []
    jax.make_jaxpr(lambda: inside.append(runs_executables()))()
    with jax.disable_jit():
        inside.append(runs_executables())
    assert (runs_executables(), inside) == (True, [False, False])


def test_a_refusal_to_trace_is_recognised():
    with jax.no_tracing(True), pytest.raises(RuntimeError) as refusal:
        jax.jit(lambda x: x)(X)
    assert declined_to_trace(refusal.value)


def test_the_trace_context_follows_the_settings():
    before = trace_context()
    with jax.default_matmul_precision("highest"):
        assert trace_context() != before
    assert trace_context() == before


def test_an_array_carries_its_type():
    x = jax.device_put(X)
    assert dispatch_facts([x]) == ([x.aval], [x.sharding], [False])
    assert x.aval == jax.typeof(x)
