"""Canaries: when and how JAX fails round a call."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

from remat.compat.failures import may_fail_late, with_prefix

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


@pytest.mark.parametrize(
    ("fun", "is_late"),
    [
        (lambda x: jax.pure_callback(abs, SCALAR, x), True),
        (lambda x: io_callback(abs, SCALAR, x), True),
        (lambda x: jax.debug.callback(abs, x), True),
        (jax.ffi.ffi_call("never_run", SCALAR), True),
        (jnp.sin, False),
    ],
)
def test_the_ops_that_leave_xla_are_known_by_name(fun, is_late):
    assert any(map(may_fail_late, jax.make_jaxpr(fun)(SCALAR).eqns)) == is_late


def test_a_runtime_error_can_be_built_from_its_text():
    error = with_prefix(jax.errors.JaxRuntimeError("INTERNAL: lost"), "In stage 1")
    assert (type(error), str(error)) == (jax.errors.JaxRuntimeError, "In stage 1: INTERNAL: lost")
