"""Canaries: what differs between versions. Each shows the fault in plain JAX, exactly where we expect it."""

import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from remat.compat import versions
from tests.helpers import temp_bytes
from tests.regions.meters import kept

ROW = jax.ShapeDtypeStruct((2**12,), "float32")


def test_loops_drop_jvp_rules():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, dx: (rounded(*x), *dx))

    def loop(h):
        return lax.scan(lambda h, _: (rounded(h) ** 2, None), h, length=1)[0]

    assert jax.jit(jax.grad(jax.grad(loop)))(1.0) == (0 if versions.LOOPS_DROP_JVP_RULES else 2)


@pytest.mark.skipif(not versions.names_in_rules_are_saved(), reason="the new checkpoint has other barriers")
def test_fence_needed():
    def layer(w, x):
        return jnp.tanh(x @ w) @ w.T

    def held(layer):
        def loss(ws, x):
            for w in ws:
                x = layer(w, x)
            return x.sum()

        return temp_bytes(loss, [jnp.ones((4, 256))] * 8, jnp.ones((256, 4)))

    assert (held(jax.checkpoint(layer)) > 0.7 * held(layer)) == versions.FENCE_NEEDED


def test_loops_build_constant_carries():
    def loop(h):
        def step(carry, i):
            return (jnp.sin(carry[0] * carry[1][i]), carry[1]), None

        start, rows = (h, jnp.ones((64, *h.shape))), jnp.arange(64).reshape(8, 8)
        return lax.scan(lambda carry, block: lax.scan(step, carry, block), start, rows)[0][0]

    held = jax.jit(loop).lower(ROW).compile().memory_analysis().temp_size_in_bytes
    assert (held >= 64 * 4 * ROW.size) == versions.LOOPS_BUILD_CONSTANT_CARRIES


@pytest.mark.slow
def test_fatal_elements_on_cpu():
    rows = (versions.FATAL_ELEMENTS_ON_CPU or 2**36) // 2**18
    program = f"""
import resource, jax
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
w, x = (jax.ShapeDtypeStruct(s, "f") for s in [(8, 2**18), ({rows}, 8)])
jax.jit(jax.value_and_grad(lambda w, x: jax.numpy.tanh(x @ w).sum())).lower(w, x).compile()
"""
    status = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False).returncode
    assert status == (-signal.SIGFPE if versions.FATAL_ELEMENTS_ON_CPU else 0)


def test_names_in_rules_are_saved():
    sin = jax.custom_jvp(lambda x: jnp.sin(x))
    sin.defjvp(lambda x, dx: (sin(*x), checkpoint_name(jnp.cos(*x), "slope") * dx[0]))
    region = jax.checkpoint(sin, policy=jax.checkpoint_policies.save_only_these_names("slope"))
    assert bool(kept(region, jnp.ones(3))) == versions.names_in_rules_are_saved()


def test_asks_custom_policies():
    asked = []
    region = jax.checkpoint(
        lambda x: jnp.sin(checkpoint_name(x, "x")), policy=lambda *a, **_: bool(asked.append(a))
    )
    jax.make_jaxpr(jax.grad(region))(1.0)
    assert bool(asked) == versions.asks_custom_policies()


def test_policy_name():
    made = jax.checkpoint_policies.save_anything_except_these_names("a")
    assert [*map(versions.policy_name, (made, len))] == ["save_anything_except_these_names", None]
