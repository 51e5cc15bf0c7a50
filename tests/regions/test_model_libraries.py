import functools
import subprocess
import sys
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import errors

import remat
from remat import policies
from tests.helpers import assert_trees_close
from tests.libraries import optional
from tests.regions.meters import runs

nnx = optional("flax.nnx")

X = jnp.linspace(-1, 1, 24).reshape(6, 4)


class Block(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.calls = jnp.zeros((), int)

    def __call__(self, x, *, train=True):
        self.calls += 1
        x = self.norm(jnp.tanh(self.linear(x)), use_running_average=not train)
        return jnp.sin(self.dropout(x, deterministic=not train))

    @remat.checkpoint
    def decorated(self, x, *, train):
        return self(x, train=train)


def two_steps(apply, stage=nnx.jit):
    model = Block()
    step = stage(nnx.value_and_grad(lambda model: apply(model, X).sum()))
    history = [step(model), step(model)]
    assert history[0][0] != history[1][0]
    return history, nnx.state(model, nnx.Not(nnx.RngKey))


@pytest.fixture(scope="module")
def unwrapped_steps():
    return two_steps(lambda model, x: model(x))


NNX_FORMS = {
    "argument": lambda model, x: remat.recompute(lambda m, x: m(x), model, x),
    "method": lambda model, x: remat.checkpoint(model.__call__)(x, train=True),
    "module": lambda model, x: remat.checkpoint(model, policy=policies.save_dots)(x),
    "decorated": lambda model, x: model.decorated(x, train=True),
    "closure": lambda model, x: remat.recompute(lambda: model(x)),
    "twice": lambda model, x: remat.checkpoint(remat.checkpoint(model.__call__))(x),
    "nnx.jit inside": lambda model, x: remat.recompute(nnx.jit(lambda m, x: m(x)), model, x),
    "partial": lambda model, x: remat.recompute(functools.partial(model, train=True), x),
    "static": lambda model, x: remat.checkpoint(Block.__call__, static_argnums=0)(model, x),
    "sequential": lambda model, x: remat.checkpoint_sequential([model.__call__, lambda x: x], 2, x),
}


@pytest.mark.parametrize("apply", NNX_FORMS.values(), ids=NNX_FORMS)
def test_nnx_statistics_and_masks_advance_once_per_step(apply, unwrapped_steps):
    assert_trees_close(two_steps(apply, stage=lambda f: f), unwrapped_steps)


def test_nnx_nested_and_compiled(unwrapped_steps):
    def apply(model, x):
        return remat.recompute(model.decorated, x, train=True)

    assert_trees_close(two_steps(apply), unwrapped_steps)


def test_nnx_shared_objects_stay_shared():
    model = Block()
    remat.recompute(lambda a, b: b.dropout(a(X)), model, b=model)
    assert model.dropout.rngs.count[...] == 2


def test_a_checkpointed_nnx_module_is_still_a_module():
    plain, ours = nnx.Sequential(Block()), nnx.Sequential(remat.checkpoint(Block()))
    assert_trees_close(*(nnx.grad(lambda m: m(X).sum())(model) for model in (ours, plain)))
    assert ours.layers[0].calls == 1
    assert runs(lambda x: nnx.clone(ours)(x).sum(), X)["tanh"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "seen", nnx.Intermediate(X)), "added or removed seen"),
        (lambda m: m.eval(), "changed an attribute"),
    ],
)
def test_nnx_changes_that_cannot_be_carried_raise(change, message):
    with pytest.raises(ValueError, match=message):
        remat.recompute(change, Block())


def test_nnx_state_out_of_reach_raises_and_stays_usable():
    hidden = types.SimpleNamespace(block=Block())
    with pytest.raises(errors.TraceContextError, match="Pass the object as an argument"):
        remat.recompute(lambda x: hidden.block(x), X)
    with pytest.raises(errors.TraceContextError):
        jax.make_jaxpr(lambda x: remat.recompute(hidden.block, x))(X)
    assert hidden.block.calls == 0


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        x = nn.BatchNorm(not train, momentum=0.5)(jnp.tanh(nn.Dense(4)(x)))
        self.sow("intermediates", "peak", x.max())
        return nn.Dropout(0.5, deterministic=not train)(x)


class Net(nn.Module):
    make: object

    def setup(self):
        self.first = self.make()

    @nn.compact
    def __call__(self, x):
        return self.make()(self.make()(self.first(x, train=True), train=True), train=True)


class Inline(nn.Module):
    wrap: object

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = self.wrap(lambda x: Layer()(x, train=True))(x)
        return x


@functools.cache
def linen_step(net):
    variables = net.init(jax.random.key(0), X)

    def loss(params):
        rngs, mutable = {"dropout": jax.random.key(1)}, ["batch_stats", "intermediates"]
        y, state = net.apply(variables | {"params": params}, X, rngs=rngs, mutable=mutable)
        return jnp.sin(y).sum(), state

    replays = runs(lambda params: loss(params)[0], variables["params"])["tanh"]
    return (variables, jax.value_and_grad(loss, has_aux=True)(variables["params"])), replays


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (Net(remat.checkpoint(Layer)), Net(Layer)),
        (Net(lambda: remat.checkpoint(Layer())), Net(Layer)),
        (Inline(remat.checkpoint), Inline(lambda f: f)),
    ],
    ids=["class", "instance", "function"],
)
def test_linen_names_gradients_and_collections_are_unchanged(ours, plain):
    (actual, with_replays), (expected, without) = linen_step(ours), linen_step(plain)
    assert_trees_close(actual, expected, rtol=1e-4)
    assert with_replays == 2 * without


class Tied(nn.Module):
    def setup(self):
        self.w = 2 * self.param("w", nn.initializers.normal(1), (4, 4))

    def __call__(self, x, _=None):
        return jnp.tanh(x @ self.w), None


class Decorated(nn.Module):
    @remat.checkpoint
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(nn.Dense(4)(x))


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [False, True])
def test_linen_modules_can_be_reused_and_scanned(scanned):
    class Twice(nn.Module):
        layer: type

        @nn.compact
        def __call__(self, x):
            stack = nn.scan(self.layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
            layer = stack() if scanned else self.layer()
            return Decorated()(layer(layer(x, None)[0], None)[0]).sum()

    variables = Twice(Tied).init(jax.random.key(0), X)
    ours = Twice(remat.checkpoint(Tied))
    assert_trees_close(ours.init(jax.random.key(0), X), variables)
    assert_trees_close(jax.grad(ours.apply)(variables, X), jax.grad(Twice(Tied).apply)(variables, X))
    assert runs(ours.apply, variables, X)["tanh"] == 6


def test_linen_apply_and_bound_modules():
    variables = Layer().init(jax.random.key(0), X, train=False)
    options = {"rngs": {"dropout": jax.random.key(1)}, "mutable": ["batch_stats"]}
    expected = Layer().apply(variables, X, train=True, **options)
    assert_trees_close(remat.recompute(Layer().apply, variables, X, train=True, **options), expected)
    assert_trees_close(remat.checkpoint(Layer()).apply(variables, X, train=True, **options), expected)
    bound = Layer().bind(variables, **options)
    y = remat.recompute(bound, X, train=True)
    assert_trees_close((y, {"batch_stats": bound.variables["batch_stats"]}), expected)


def mlp():
    return eqx.nn.MLP(4, 4, 4, 1, activation=jnp.tanh, key=jax.random.key(0))


@pytest.mark.parametrize(
    "apply",
    [
        lambda model, x: remat.checkpoint(model)(x),
        lambda model, x: remat.checkpoint(model.__call__)(x),
        lambda model, x: remat.recompute(lambda m, x: m(x), model, x),
    ],
    ids=["module", "method", "argument"],
)
def test_equinox_gradients_have_the_models_tree(apply):
    gradient = eqx.filter_grad(lambda model: apply(model, X[0]).sum())(mlp())
    assert_trees_close(gradient, eqx.filter_grad(lambda model: model(X[0]).sum())(mlp()))
    assert runs(lambda x: apply(mlp(), x).sum(), X[0])["tanh"] == 2


def test_a_checkpointed_equinox_module_keeps_its_paths_and_trains():
    def gradient(layer):
        return jax.tree.leaves_with_path(eqx.filter_grad(lambda m: m(X[0]).sum())(eqx.nn.Sequential([layer])))

    assert_trees_close(*({str(k): v for k, v in gradient(m)} for m in (remat.checkpoint(mlp()), mlp())))
    assert jax.tree.structure(remat.checkpoint(mlp())) == jax.tree.structure(remat.checkpoint(mlp()))
    assert isinstance(remat.checkpoint(eqx.nn.Linear)(4, 4, key=jax.random.key(0)), eqx.nn.Linear)


def test_equinox_state_passes_through():
    def run(call):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "rows", mode="batch")
        return jax.vmap(functools.partial(call, norm), (0, None), (0, None), axis_name="rows")(X, state)

    assert_trees_close(run(remat.recompute), run(lambda f, *args: f(*args)))


def test_no_model_library_is_imported():
    code = "import sys, remat; remat.recompute(abs, -1); print({'flax', 'equinox'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


class Counter(nnx.Module):
    def __init__(self):
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return x * self.calls[...]


def closing_over(held, use):
    return lambda x: use(held, x)


ROUTES = {
    "default": lambda m: lambda x, model=m: model(x),
    "keyword default": lambda m: lambda x, *, model=m: model(x),
    "list": lambda m: closing_over([m], lambda layers, x: layers[0](x)),
    "dict": lambda m: closing_over({"a": m}, lambda layers, x: layers["a"](x)),
    "closure": lambda m: closing_over(lambda x: m(x), lambda helper, x: helper(x)),
    "region": lambda m: remat.checkpoint(lambda x: m(x)),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_state_is_carried_however_the_function_reaches_the_module(route):
    model = Counter()
    region = remat.checkpoint(route(model))
    assert (region(region(jnp.ones(()))), model.calls[...]) == (2, 2)


def test_a_module_that_is_passed_through_stays_the_callers_own():
    model = Counter()
    step = lambda state: (state[0], state[0](state[1]))  # noqa: E731
    same, y = remat.checkpoint_sequential([step] * 3, 3, (model, jnp.ones(())))
    assert same is model
    assert (y, model.calls[...]) == (6, 3)
    assert remat.recompute(lambda m: m.calls, model) is model.calls
