import collections
import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat import policies
from remat.compat.jaxprs import all_eqns
from remat.graph.sources import scope_of, source_of
from remat.testing import assert_compiles
from tests.helpers import assert_trees_close, temp_bytes
from tests.regions.meters import kept, runs

W = jnp.linspace(-1, 1, 9).reshape(3, 3)
X = jnp.linspace(0.1, 1, 6).reshape(2, 3)


def layer(w, x):
    return jnp.tanh(remat.name(jnp.exp(x @ w), "hidden")) * jax.nn.relu(x)


def total(f):
    return lambda w, x: f(w, x).sum()


TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(total(f), (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "linearize": lambda f: lambda w, x: jax.linearize(f, w, x)[1](w, x),
    "hessian": lambda f: jax.hessian(total(f)),
    "grad of grad": lambda f: jax.grad(total(jax.grad(total(f)))),
    "vmap of grad": lambda f: jax.vmap(jax.grad(total(f)), (None, 0)),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f, (None, 0)))),
    "scan": lambda f: jax.grad(total(lambda w, x: jax.lax.scan(lambda c, _: (f(w, c), ()), x, length=2)[0])),
}


@pytest.mark.parametrize("policy", [None, policies.save_names("hidden")], ids=repr)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations_agree(transform, policy):
    ours = remat.checkpoint(layer, policy=policy)
    assert_trees_close(*jax.jit(lambda *args: (transform(ours)(*args), transform(layer)(*args)))(W, X))


def test_nested_regions_agree_eagerly_and_compiled():
    def deep(wrap, depth):
        return layer if depth == 0 else wrap(lambda w, x: jnp.sin(deep(wrap, depth - 1)(w, x)))

    ours, plain = (jax.grad(total(deep(wrap, 4))) for wrap in (remat.checkpoint, lambda f: f))
    assert_trees_close([ours(W, X), jax.jit(ours)(W, X)], [plain(W, X)] * 2)


def test_dropout_replays_its_mask():
    def dropout(x, key):
        return jnp.sin(x * jax.random.bernoulli(key, 0.5, x.shape)).sum()

    key = jax.random.key(0)
    assert_trees_close(jax.grad(remat.checkpoint(dropout))(X, key), jax.grad(dropout)(X, key))


def test_every_call_form_keeps_only_the_arguments():
    @remat.checkpoint(prevent_cse=False)
    def with_options(w, x):
        """Its text."""
        return layer(w, x)

    assert kept(layer, W, X)
    for ours in (remat.checkpoint(layer), with_options, functools.partial(remat.recompute, layer)):
        assert kept(ours, W, X) == []
    assert (with_options.__doc__, inspect.signature(with_options)) == ("Its text.", inspect.signature(layer))


def mlp(wrap):
    def loss(ws, x):
        for w in ws:
            x = wrap(lambda w, x: x + jnp.tanh(jnp.tanh(x @ w) * 2) @ w.T)(w, x)
        return (x**2).sum()

    return loss


def test_unrolled_layers_save_memory():
    args = [jax.ShapeDtypeStruct((16, 256), "float32")] * 8, jax.ShapeDtypeStruct((512, 16), "float32")
    assert temp_bytes(mlp(remat.checkpoint), *args) < temp_bytes(mlp(lambda f: f), *args) / 3


def test_a_scan_does_not_stack_copies_of_the_weights():
    def loss(ws, x):
        return jax.lax.scan(lambda x, w: (remat.recompute(lambda: jnp.tanh(x @ w)), ()), x, ws)[0].sum()

    ws, x = jax.ShapeDtypeStruct((32, 128, 128), "float32"), jax.ShapeDtypeStruct((2, 128), "float32")
    assert temp_bytes(loss, ws, x) < ws.size * 4 / 4


def test_other_leaves_are_static_in_arguments_and_results():
    @remat.checkpoint
    def f(x, options, act=jnp.sin, *, train=False):
        return {"y": act(x[: options["rows"]]) if train else x, "extra": (options["mode"], None, act, 3, 0.5)}

    result = f(X, {"rows": 1, "mode": "fast"}, train=True)
    assert result["extra"] == ("fast", None, jnp.sin, 3, 0.5)
    assert_trees_close(result["y"], jnp.sin(X[:1]))


def test_constant_results_are_arrays():
    assert all(isinstance(x, jax.Array) for x in remat.recompute(lambda: (jnp.float32(1), jnp.array(2))))


@pytest.mark.parametrize("policy", [None, ~policies.save_dots], ids=repr)
def test_symbolic_shapes_export(policy):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), "float32")
    gradient = jax.jit(jax.grad(total(remat.checkpoint(layer, policy=policy))))
    assert_trees_close(jax.export.export(gradient)(W, x).call(W, X), jax.grad(total(layer))(W, X))


def test_dicts_keep_their_order():
    def f(steps, **more):
        return {"z": [*steps], "a": [*more]}

    result = remat.recompute(f, {"b": X, "a": X}, second=X, fun=X, policy=1)
    assert [*result.items()] == [("z", ["b", "a"]), ("a", ["second", "fun", "policy"])]


def test_methods_and_unhashable_callables():
    @dataclasses.dataclass
    class Scale:
        by: list

        def __call__(self, x):
            return jnp.sin(x * self.by[0]).sum()

        @remat.checkpoint
        def method(self, x):
            return self(x)

    scale = Scale([2.0])
    for ours in (remat.checkpoint(scale), remat.checkpoint(scale.__call__), scale.method):
        assert_trees_close(jax.grad(ours)(X), jax.grad(scale.__call__)(X))


@pytest.mark.parametrize("option", [{"static_argnums": 1}, {"static_argnames": "rows"}])
def test_declared_static_arguments_by_position_or_keyword(option):
    f = remat.checkpoint(lambda x, rows: x[: int(rows)], **option)
    assert f(X, np.array(1)).shape == f(X, rows=np.array(1)).shape == (1, 3)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"static_argnums": 2}, "static_argnums has 2"),
        ({"static_argnums": "x"}, "one int or several"),
        ({"static_argnames": ["z"]}, "static_argnames has 'z'"),
        ({"policy": "dots"}, "remat.policies"),
        ({"policy": policies.save_names}, "call it"),
        ({"prevent_cse": None}, "True or False"),
    ],
)
def test_bad_options_are_refused(option, message):
    with pytest.raises((TypeError, ValueError), match=message):
        remat.checkpoint(layer, **option)(W, X)


def test_branching_on_an_array_says_what_to_do():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="region <lambda> are traced"):
        remat.recompute(lambda x: x if x.sum() > 0 else -x, X)


def test_a_changed_closure_is_never_stale():
    settings = {"scale": 2.0}
    f = remat.checkpoint(lambda x: x * settings["scale"])
    first = jax.grad(f)(1.0)
    settings["scale"] = 3.0
    assert (first, jax.grad(f)(1.0)) == (2, 3)


def test_closed_over_tracers_get_their_gradient():
    ours = jax.grad(lambda w: remat.recompute(lambda x: layer(w, x), X).sum())
    assert_trees_close(jax.jit(ours)(W), jax.grad(total(layer))(W, X))


@pytest.mark.parametrize(
    "policy", [None, policies.recompute_names("hidden"), policies.selective(lambda *_, **__: False)], ids=repr
)
def test_repeated_eager_calls_compile_nothing(policy):
    def step():
        inner = remat.checkpoint(layer)
        f = remat.checkpoint(lambda w, x: jnp.where(x > 0, jax.nn.softmax(inner(w, x)), 0), policy=policy)
        return f(W, X), jax.grad(total(f))(W, X)

    step()
    with assert_compiles(0):
        step()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    keys: object


@jax.tree_util.register_pytree_node_class
class Counter:
    def __init__(self, total):
        self.total = total

    def add(self, x):
        self.total += x

    def tree_flatten(self):
        return (self.total,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize(
    ("argument", "change", "where"),
    [
        ([], lambda a, x: a.append(x), r"list args\[0\]"),
        ({"n": [1]}, lambda a, x: a["n"].__setitem__(0, 2), r"list args\[0\]\['n'\]"),
        ({"k": X}, lambda a, x: a.update(k=2 * x), r"dict args\[0\]"),
        (collections.OrderedDict(k=1), lambda a, x: a.clear(), "OrderedDict"),
        (Cache(X), lambda a, x: setattr(a, "keys", 2 * x), "Cache"),
        (Counter(X), Counter.add, "Counter"),
    ],
)
def test_a_mutated_argument_is_an_error(argument, change, where):
    with pytest.raises(ValueError, match=f"mutated the {where}.*would be lost"):
        remat.recompute(change, argument, X)


def test_frozen_arguments_arrive_plain_and_get_no_gradient():
    def f(w, x):
        assert isinstance(w, jax.Array)
        return jax.lax.dot(x, w).sum()

    w_grad, x_grad = jax.grad(remat.checkpoint(f), (0, 1))(remat.frozen(W), X)
    assert_trees_close([remat.thaw(w_grad), x_grad], [0 * W, jax.grad(f, 1)(W, X)])


def test_a_mutable_array_is_updated_once():
    count = jax.new_ref(jnp.zeros(()))

    def f(x, count):
        count[...] += 1
        return jnp.sin(x).sum()

    assert_trees_close(jax.jit(jax.grad(lambda x: remat.recompute(f, x, count)))(X), jnp.cos(X))
    assert count[...] == 1


@pytest.mark.parametrize("policy", [None, policies.save_dots], ids=repr)
def test_source_lines_and_scopes_survive(policy):
    def scoped(w, x):
        with jax.named_scope("block"):
            return x @ w

    jaxpr = jax.make_jaxpr(remat.checkpoint(scoped, policy=policy))(W, X)
    dot = next(eqn for eqn in all_eqns(jaxpr) if eqn.primitive.name == "dot_general")
    assert (source_of([dot]).code, scope_of([dot])) == ("return x @ w", "block")


def test_sequential_splits_seven_into_two_two_and_three():
    flags = []

    def function(x):
        flags.append(remat.is_in_recompute())
        return jnp.tanh(x)

    def ours(x):
        return remat.checkpoint_sequential([function] * 7, 3, x).sum()

    assert runs(ours, X)["tanh"] == 7 + 4
    assert flags == [True] * 4 + [False] * 3
    assert_trees_close(
        jax.grad(ours)(X), jax.grad(lambda x: remat.checkpoint_sequential([function] * 7, 1, x).sum())(X)
    )


@pytest.mark.parametrize("segments", [0, 3])
def test_sequential_refuses_an_impossible_split(segments):
    with pytest.raises(ValueError, match="from 1 to the 2 functions"):
        remat.checkpoint_sequential([jnp.sin] * 2, segments, X)


def test_regions_round_loops_save_memory():
    def solve(w, y):
        return jax.lax.scan(lambda y, _: (jnp.tanh(y @ w), None), y, length=20)[0]

    def loss(solve):
        return lambda w, y: jnp.sin(solve(w, jnp.sin(solve(w, jnp.sin(solve(w, y)))))).sum()

    args, lean = (jnp.eye(8), jnp.ones((64, 8))), loss(remat.checkpoint(solve))
    assert_trees_close(jax.jit(jax.grad(lean))(*args), jax.grad(loss(solve))(*args))
    assert temp_bytes(lean, *args) < temp_bytes(loss(solve), *args) / 2
