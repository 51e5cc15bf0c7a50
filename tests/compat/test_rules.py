"""Canaries: how JAX holds checkpoints and custom rules, today and in its coming modes."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

from remat.compat import hijax, rules
from remat.compat.jaxprs import all_eqns, op_name, with_eqns
from remat.graph.cpu import fenced, unfenced
from remat.graph.editing import edited
from remat.graph.replays import keeping_jvp_rules, printing_once

MODES = ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3")


@contextlib.contextmanager
def coming_modes(on):
    if on and jax.__version_info__ < (0, 12):
        pytest.skip("this JAX has only parts of them")
    before = {mode: jax.config.values[mode] for mode in MODES if mode in jax.config.values}
    for mode in before:
        jax.config.update(mode, on)
    yield
    for mode, value in before.items():
        jax.config.update(mode, value)


@pytest.fixture(params=[False, True], ids=["today", "coming"])
def coming(request):
    with coming_modes(request.param):
        yield request.param


def changed(fun, change, *args):
    """`fun`, which traces to one equation, with that changed."""
    jaxpr = jax.make_jaxpr(fun)(*args)
    (eqn,) = jaxpr.eqns
    return lambda *xs: jaxpr_as_fun(with_eqns(jaxpr, [change(eqn)], jaxpr.effects))(*xs)[0]


def to_cosine(eqn):
    return eqn.replace(primitive=lax.cos_p) if eqn.primitive is lax.sin_p else eqn


def cosines(jaxpr):
    return edited(jaxpr, to_cosine)


def with_jvp():
    sin = jax.custom_jvp(lambda x: lax.sin(x))
    sin.defjvp(lambda x, dx: (lax.sin(*x), 3 * dx[0]))
    return sin


def with_vjp(heard=None):
    sin = jax.custom_vjp(lambda x: lax.sin(x))
    sin.defvjp(lambda x: (lax.sin(x), None), lambda _, g: ((heard is not None and heard.append(g)) or 3 * g,))
    return sin


@pytest.mark.parametrize("make", [with_jvp, with_vjp, lambda: jax.checkpoint(lambda x: lax.sin(x))])
def test_where_bodies_are_held(make, coming):
    assert hijax.is_high(jax.make_jaxpr(make())(0.0).eqns[0]) == coming
    assert changed(make(), lambda eqn: rules.with_changed_bodies(eqn, cosines), 0.0)(0.0) == 1


@pytest.mark.parametrize(("make", "count"), [(with_jvp, 1), (with_vjp, 2)])
def test_where_rules_are_held(make, count, coming):
    entries = []

    def change(eqn):
        assert hijax.usual_primitive(eqn).name == op_name(eqn)
        return rules.with_changed_rules(eqn, cosines, lambda: entries.append(1) or contextlib.nullcontext())

    assert (jax.value_and_grad(changed(make(), change, 0.0))(0.0), len(entries)) == ((1, 3), count)


def test_only_the_coming_backward_rule_runs_on_zeros(coming):
    def runs(change):
        first = jax.custom_jvp(lambda x, y: x)
        first.defjvp(lambda xs, dots: (xs[0], dots[0]))
        sin = changed(with_vjp(heard := []), change, 0.0)
        assert jax.grad(lambda x: first(x, sin(x)))(0.0) == 1
        return len(heard)

    assert (runs(lambda eqn: eqn), runs(hijax.skipping_zero_cotangents)) == (coming, 0)


def test_a_checkpoint_replays_a_print_but_not_ours(coming):
    def prints(edit):
        jaxpr = edited(jax.make_jaxpr(lambda x: jax.debug.print("{}", x) or lax.sin(x))(0.0), edit)
        gradient = jax.make_jaxpr(jax.grad(jax.checkpoint(lambda x: jaxpr_as_fun(jaxpr)(x)[0])))(0.0)
        return sum(op_name(eqn).endswith("print") for eqn in all_eqns(gradient))

    assert (prints(lambda eqn: eqn), prints(printing_once)) == (2, 1)


def test_a_forward_rule_is_remembered_until_we_clear_it():
    def traces(change):
        asked, product = [], jax.custom_vjp(lambda x: 2 * x)
        product.defvjp(
            lambda x: (asked.append(1) or 2 * x.value, None), lambda _, g: (2 * g,), symbolic_zeros=True
        )
        fun = changed(product, change, 0.0)
        assert jax.grad(fun)(0.0) == jax.grad(fun)(0.0) == 2
        return len(asked)

    with coming_modes(False):
        assert (traces(lambda eqn: eqn), traces(rules.with_fresh_forward_rule)) == (1, 2)


def loop(step, h):
    return lax.scan(lambda h, _: (step(h), None), h, length=1)[0]


def behind_checkpoint(step, h):
    return loop(changed(step, keeping_jvp_rules, h), h)


def sealed(step, h):
    return rules.sealed(lambda h: loop(step, h), h)


@pytest.mark.parametrize("protected", [behind_checkpoint, sealed])
def test_a_protected_rule_outlives_a_scan(protected):
    with coming_modes(False):
        rounded = jax.custom_jvp(lambda x: jnp.round(x))
        rounded.defjvp(lambda x, dx: (rounded(*x), *dx))
        assert jax.jit(jax.grad(jax.grad(lambda h: protected(rounded, h) ** 2)))(1.0) == 2


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
def test_branches_platforms_marks_a_fence_even_once_transformed(transform):
    def marks(fun):
        eqns = jax.make_jaxpr(transform(fun))(jnp.ones(2)).eqns
        return {unfenced(eqn) is not None for eqn in eqns if eqn.primitive.name == "cond"}

    assert marks(fenced(jnp.sin)) == {True}
    assert marks(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)) == {False}
