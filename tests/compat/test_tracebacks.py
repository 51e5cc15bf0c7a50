"""Canaries for what JAX records of where an equation came from."""

import jax
import jax.numpy as jnp

from remat.compat.jaxprs import all_eqns
from remat.compat.tracebacks import frames_of, is_inside_jax, is_under_eval_shape, line_of, named_scopes


def layer(x):
    with jax.named_scope("layer"):
        return jax.lax.sin(x)


def test_frames_reach_the_traced_function_and_no_further():
    (eqn,) = jax.make_jaxpr(layer)(1.0).eqns
    own = [
        (code.co_name, line_of(code, at))
        for code, at in frames_of(eqn)
        if not is_inside_jax(code.co_filename)
    ]
    assert own == [("layer", layer.__code__.co_firstlineno + 2)]


def test_scopes_lose_their_transformations():
    step = jax.vmap(jax.grad(jax.named_call(jax.checkpoint(layer), name="block")))
    scopes = {scope for eqn in all_eqns(jax.make_jaxpr(step)(jnp.ones(2))) for scope in named_scopes(eqn)}
    assert scopes == {"block", "layer"}


def test_the_stack_tells_eval_shape_from_jit():
    seen = []
    for trace in (jax.eval_shape, lambda f: jax.jit(f).eval_shape(), lambda f: jax.jit(f).trace()):
        trace(lambda: seen.append(is_under_eval_shape()))
    assert seen == [True, True, False]
