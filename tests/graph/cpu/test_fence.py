import jax
import jax.numpy as jnp
import pytest

from remat.graph.cpu import fenced, unfenced
from remat.graph.cpu.fence import fence_depth
from tests.helpers import assert_trees_close

X = jnp.linspace(0.5, 1.5, 4)


def body(x):
    return jnp.sin(jnp.sin(x)).sum()


ours = fenced(jax.checkpoint(body))


def test_derivatives_agree():
    def results(f):
        return jax.grad(f)(X), jax.hessian(f)(X), jax.vmap(f)(X)

    assert_trees_close(*jax.jit(lambda: (results(ours), results(body)))())


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_the_cpu_gets_a_fence(platform):
    def barriers(f):
        exported = jax.export.export(jax.jit(jax.value_and_grad(f)), platforms=[platform])(X)
        return exported.mlir_module().count("stablehlo.optimization_barrier")

    assert (barriers(ours) > barriers(jax.checkpoint(body))) == (platform == "cpu")


def test_a_fence_can_be_told_from_a_users_conditional():
    def users(x):
        return jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    assert all(unfenced(eqn) is None for eqn in jax.make_jaxpr(users)(X).eqns)
    assert sum(unfenced(eqn) is not None for eqn in jax.make_jaxpr(jax.grad(ours))(X).eqns) == 2
    assert fence_depth(jax.make_jaxpr(fenced(ours))(X)) == 2
