import dataclasses

import jax
import jax.numpy as jnp
import pytest

import remat
from remat import policies
from remat.compat.versions import names_in_rules_are_saved
from remat.policies import offload_names, recompute_names, save_dots, save_names
from tests.helpers import assert_trees_close
from tests.regions.meters import kept, live_jaxpr, runs

jax_policies = jax.checkpoint_policies
X = jnp.linspace(0.1, 1, 6).reshape(2, 3)
WS = [jnp.linspace(-1, 1, rows * columns).reshape(rows, columns) for rows, columns in [(3, 5), (5, 7)]]
A, B = (2, 5), (2, 7)


def block(ws, x):
    a = remat.name(x @ ws[0], "a")
    b = remat.name(jnp.exp(jnp.sin(a) @ ws[1]), "b")
    return jnp.sin(b).sum()


@pytest.mark.parametrize(
    ("policy", "shapes"),
    [
        (policies.save_nothing, []),
        (policies.save_everything, kept(block, WS, X)),
        (save_dots, [A, B]),
        (save_names("a"), [A]),
        (save_names("b"), [B]),
        (save_names("a") | save_names("b"), [A, B]),
        (save_names("a", "b") & save_dots, [A]),
        (save_names("a", "b") & ~save_dots, [B]),
        (save_dots & recompute_names("a"), [B]),
        (recompute_names("b"), [A, A]),
        (~save_names("a", "b"), [A]),
        (policies.save_smaller_than(48), [A, A]),
        (policies.selective(["exp"]), [B]),
        (policies.selective([jax.lax.dot_general_p]), [A, B]),
        (jax_policies.dots_with_no_batch_dims_saveable, [A, B]),
        (jax_policies.save_any_names_but_these("a"), [B]),
        (jax_policies.save_only_these_names("a") | save_names("b"), [A, B]),
        (lambda primitive, *_, **__: primitive.name == "exp", [B]),
    ],
    ids=lambda value: repr(value) if isinstance(value, policies.Policy) else "",
)
def test_a_policy_keeps_what_it_says_and_the_gradient_stays(policy, shapes):
    ours = remat.checkpoint(block, policy=policy)
    assert kept(ours, WS, X) == shapes
    assert_trees_close(jax.grad(ours)(WS, X), jax.grad(block)(WS, X))


def test_policies_are_values():
    def make():
        return (save_dots | offload_names("b", "a")) & ~policies.save_smaller_than("1KiB")

    assert make() == make() != save_dots
    assert save_dots | save_dots != save_dots & save_dots
    assert len({make(), make(), ~~make()}) == 1
    assert repr(make()) == "(save_dots | offload_names('a', 'b')) & ~save_smaller_than('1.00 KiB')"
    with pytest.raises(dataclasses.FrozenInstanceError):
        save_dots.names = ()
    with pytest.raises(TypeError, match="Combine policies with"):
        _ = save_dots or save_names("a")


@pytest.mark.parametrize(
    "make",
    [lambda: save_names(["a"]), lambda: policies.selective("exp"), lambda: policies.selective([jnp.dot])],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(TypeError, match="but got"):
        make()


@jax.custom_vjp
def custom_exp(x):
    return jnp.exp(x)


custom_exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda y, g: (g * y,))


@pytest.mark.parametrize(
    "policy", [save_names("e"), jax_policies.save_only_these_names("e")], ids=["ours", "jax"]
)
@pytest.mark.parametrize("exp", [jnp.exp, custom_exp, jax.jit(custom_exp)], ids=["exp", "custom", "jitted"])
def test_a_saved_result_is_computed_once(exp, policy):
    ours = remat.checkpoint(lambda x: jnp.sin(remat.name(exp(x), "e")).sum(), policy=policy)
    assert (runs(ours, X)["exp"], kept(ours, X)) == (1, [X.shape])
    assert_trees_close(jax.grad(ours)(X), jnp.cos(jnp.exp(X)) * jnp.exp(X))


def test_complex_values_can_be_saved():
    def f(x):
        return jnp.abs(remat.name(jnp.exp(jnp.fft.fft(x) @ (1j * WS[0])), "z")).sum()

    ours = remat.checkpoint(f, policy=save_names("z") | save_dots)
    assert runs(ours, X)["exp"] == 1
    assert_trees_close(jax.grad(ours)(X), jax.grad(f)(X), rtol=1e-4)


def test_one_of_several_results_can_be_saved():
    def f(x):
        left, right = jnp.split(x @ WS[0], [1], axis=1)
        return (remat.name(left, "left") * right).sum()

    assert kept(remat.checkpoint(f, policy=save_names("left")), X) == [(2, 1), WS[0].shape]


def test_a_dropped_name_is_not_kept_as_a_reshaped_copy():
    def f(x):
        return jnp.sin(remat.name((x @ WS[0]).T.reshape(-1), "flat")).sum()

    for policy in (recompute_names("flat"), save_dots & recompute_names("flat")):
        assert kept(remat.checkpoint(f, policy=policy), X) == [WS[0].shape]


def test_names_in_a_forward_rule_are_found():
    @jax.custom_vjp
    def sin(x):
        return jnp.sin(x)

    sin.defvjp(lambda x: (jnp.sin(x), remat.name(jnp.cos(x), "slope")), lambda slope, g: (g * slope,))
    ours = remat.checkpoint(sin, policy=save_names("slope"))
    if names_in_rules_are_saved() or jax.config.values["jax_custom_vjp3"]:
        assert kept(ours, X) == [X.shape]
    else:
        with pytest.warns(remat.RematWarning, match="cannot keep 'slope'"):
            ours(X)


INNER = {
    "scan": lambda f: lambda x: jax.lax.map(f, x[None]).sum(),
    "cond": lambda f: lambda x: jax.lax.cond(x[0, 0] > 0, f, jnp.sum, x),
    "region": remat.checkpoint,
    "jax.checkpoint": jax.checkpoint,
}


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_a_policy_reaches_into_inner_control_flow(inner):
    def f(x):
        return jnp.sin(jnp.exp(x)).sum()

    ours = remat.checkpoint(inner(f), policy=policies.selective(["exp"]))
    assert runs(ours, X)["exp"] == 1
    assert_trees_close(jax.jit(jax.grad(ours))(X), jax.grad(f)(X))


def test_an_outer_region_does_not_keep_what_an_inner_one_saves():
    inner = remat.checkpoint(lambda x: jnp.sin(jnp.exp(x)), policy=policies.selective(["exp"]))
    outer = remat.checkpoint(lambda x: jnp.sin(inner(x) @ WS[0]), policy=save_dots)
    assert kept(outer, X) == [A, WS[0].shape]


@pytest.mark.parametrize(
    ("policy", "on_host"),
    [
        (offload_names("b") | save_names("a"), [B]),
        (save_dots | offload_names("a"), [A]),
        (policies.save_everything | offload_names("b"), [B]),
        pytest.param(
            save_names("b") | jax_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
            [A],
            marks=pytest.mark.skipif(
                jax.config.values.get("jax_custom_jvp3", False),
                reason="JAX's new custom_jvp keeps what its unused tangents read, here exp's operand",
            ),
        ),
    ],
    ids=repr,
)
def test_offloading_combines_with_saving(policy, on_host):
    ours = remat.checkpoint(block, policy=policy)
    residuals = [v.aval for v in live_jaxpr(lambda *args: jax.vjp(ours, *args)[1], WS, X).outvars]
    assert [aval.shape for aval in residuals if aval.memory_space == jax.memory.Space.Host] == on_host
    assert runs(ours, WS, X)["dot_general"] == runs(block, WS, X)["dot_general"]
    assert_trees_close(jax.jit(jax.grad(ours))(WS, X), jax.grad(block)(WS, X))


def test_an_argument_can_be_offloaded_eagerly():
    ours = remat.checkpoint(lambda x: jnp.sin(remat.name(x, "x")).sum(), policy=offload_names("x"))
    assert_trees_close(jax.grad(ours)(X), jnp.cos(X))


@pytest.mark.parametrize(
    "make", [save_names, recompute_names, lambda label: save_dots | ~offload_names(label)]
)
def test_a_label_that_matches_nothing_warns_with_the_nearest(make):
    def f(x):
        return remat.name(remat.name(x, "attention") * 2, "mlp")

    with pytest.warns(
        remat.RematWarning, match="'atention' matches nothing.*nearest is 'attention'"
    ) as caught:
        remat.checkpoint(f, policy=make("atention"))(X)
    assert caught[0].filename == __file__


def test_other_policies_that_would_do_nothing_warn():
    with pytest.warns(remat.RematWarning, match="has no labels"):
        remat.checkpoint(jnp.sin, policy=save_names("a"))(X)
    with pytest.warns(remat.RematWarning, match="called 'dot_genral'. The nearest is 'dot_general'"):
        remat.checkpoint(jnp.sin, policy=policies.selective(["dot_genral"]))(X)
    with pytest.warns(remat.RematWarning, match="Use policies.recompute_names"):
        remat.checkpoint(jnp.sin, policy=jax_policies.save_anything_except_these_names("a"))
