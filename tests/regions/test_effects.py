import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

import remat
from remat import policies
from tests.helpers import assert_trees_close
from tests.regions.meters import kept, runs

X = jnp.linspace(0.5, 1.5, 4)


@pytest.mark.parametrize("policy", [None, policies.save_dots], ids=repr)
@pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_prints_fire_once_and_in_order(stage, policy, capsys):
    @remat.checkpoint
    def inner(x):
        jax.debug.print("inner {:.1f}", x[0], ordered=True)
        return jnp.sin(x)

    def f(x):
        jax.jit(lambda: jax.debug.print("first", ordered=True))()
        y = inner(2 * x)
        jax.lax.cond(y[0] > 0, lambda: jax.debug.print("last", ordered=True), lambda: None)
        return jnp.sin(y).sum()

    gradient = stage(jax.grad(remat.checkpoint(f, policy=policy)))(X)
    jax.effects_barrier()
    assert capsys.readouterr().out == "first\ninner 1.0\nlast\n"
    assert_trees_close(gradient, 2 * jnp.cos(2 * X) * jnp.cos(jnp.sin(2 * X)))


def test_a_print_keeps_nothing_alive():
    def f(x):
        jax.debug.callback(lambda _: None, y := jnp.sin(x))
        return jnp.sin(y)

    assert kept(remat.checkpoint(f), X) == []


def test_an_io_callback_runs_once_and_the_replay_reads_its_result():
    calls = []

    def draw(_):
        calls.append(len(calls))
        return jnp.float32(1 + len(calls))

    @remat.checkpoint
    def f(x):
        scale = io_callback(draw, jax.ShapeDtypeStruct((), "float32"), remat.detach(x).sum())
        return jnp.sin(scale * x).sum()

    assert_trees_close(jax.jit(jax.grad(f))(X), 2 * jnp.cos(2 * X))
    assert calls == [0]


def test_a_pure_callback_is_replayed_unless_saved():
    def f(x):
        return jnp.sin(x * jax.pure_callback(abs, x, remat.detach(x))).sum()

    assert runs(remat.checkpoint(f), X)["pure_callback"] == 2
    assert runs(remat.checkpoint(f, policy=policies.selective(["pure_callback"])), X)["pure_callback"] == 1
