"""Stages that change state, against the same model run one microbatch after another."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import remat
from tests.helpers import assert_trees_close
from tests.libraries import optional
from tests.pipeline.models import WIDTH, normal

nn, nnx = optional("flax.linen"), optional("flax.nnx")
pytestmark = pytest.mark.slow

X = normal(0, 16, WIDTH)
PARTS = np.split(X, 4)
SHARES = [len(part) / len(X) for part in PARTS]


def call(module, x):
    return module(x)


def square(y, _=None):
    return jnp.mean((y - jnp.sin(y[:, ::-1])) ** 2)


def loss(model, x):
    return square(model(x))


def block(seed, norm=True):
    rngs = nnx.Rngs(seed)
    norms = [nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs)] * norm
    return nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), jnp.tanh, *norms, nnx.Dropout(0.25, rngs=rngs))


def scanned():
    @remat.checkpoint
    def loss(layers, x):
        return square(nnx.scan(lambda x, layer: (layer(x), None))(x, layers)[0])

    return jax.tree.map(lambda *xs: jnp.stack(xs), *map(block, range(3))), loss


def piped(how, model, loss=loss, ranks=2, **options):
    """The pipeline, the placed model, and how to get the model back."""
    if how == "auto":
        pipe = remat.auto_pipeline(loss, devices=jax.devices()[:ranks], microbatches=4, **options)
        return pipe, pipe.place(model, X), pipe.gather
    pipe = remat.Pipeline([call] * 2, square, microbatches=4, **options)
    return pipe, pipe.place(list(model.layers)), lambda placed: nnx.Sequential(*pipe.gather(placed))


def contents(model, kind=...):
    leaves = jax.tree.leaves(nnx.state(model, kind))
    return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]


def mean_loss(model):
    return sum(share * loss(model, part) for share, part in zip(SHARES, PARTS, strict=True))


def accumulated(model, loss, optimizer):
    step = nnx.jit(nnx.value_and_grad(loss))
    results = [step(model, part) for part in PARTS]
    value, grads = jax.tree.map(lambda *xs: sum(map(jnp.multiply, xs, SHARES)), *results)
    optimizer.update(model, grads)
    return value


@pytest.mark.parametrize(
    ("how", "make", "options"),
    [
        ("cut", lambda: (nnx.Sequential(block(0), block(1)), loss), {"schedule": "zb-h1"}),
        ("auto", scanned, {}),
    ],
    ids=["cut by hand", "scanned, with replays"],
)
def test_nnx_models_train_as_in_gradient_accumulation(how, make, options):
    plain = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9))
    model, loss = make()
    pipe, placed, gather = piped(how, model, loss, exact=False, **options)
    tx, optimizer = pipe.optimizer(plain), nnx.Optimizer(model, plain, wrt=nnx.Param)
    state = tx.init(placed)
    assert all(jax.tree.leaves(stage) for stage in placed)
    for library in (eqx, optax):
        value, grads = pipe.value_and_grad(placed, X)
        updates, state = tx.update(grads, state, placed)
        placed = library.apply_updates(placed, updates)
        assert_trees_close(value, accumulated(model, loss, optimizer))
    assert_trees_close(contents(gather(placed)), contents(model), rtol=1e-4)


@pytest.mark.parametrize("how", ["cut", "auto"])
def test_exact_dropout_differs_by_microbatch_and_step_and_counts_as_the_whole_batch_does(how):
    def with_outputs(y, _=None):
        return y.sum(), y

    def stage(pair, x):
        return pair[1](x * pair[0])

    model = [(jnp.ones(()), nnx.Dropout(0.5, rngs=nnx.Rngs(seed))) for seed in range(2)]
    ones = jnp.ones((4, 256))
    if how == "cut":
        pipe = remat.Pipeline([stage] * 2, with_outputs, microbatches=4, has_aux=True)
        placed = pipe.place(model)
    else:
        pipe = remat.auto_pipeline(
            lambda m, x: with_outputs(stage(m[1], stage(m[0], x))),
            devices=jax.devices()[:2],
            microbatches=4,
            has_aux=True,
        )
        placed = pipe.place(model, ones)
    rows = []
    for _ in range(2):
        (value, y), grads = pipe.value_and_grad(placed, ones)
        assert [weight for weight, _ in pipe.gather(grads)] == [
            value,
            value,
        ]  # The backward pass has the masks.
        rows += list(np.asarray(y))
    assert len(np.unique(rows, axis=0)) == 8
    assert 0.2 < np.mean(np.array(rows) > 0) < 0.3
    assert [dropout.rngs.count[...] for _, dropout in pipe.gather(placed)] == [2, 2]
    assert model[0][1].rngs.count[...] == 0


@pytest.mark.parametrize("how", ["cut", "auto"])
def test_exact_state_is_the_whole_batchs_and_batch_statistics_are_refused(how):
    class Watched(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
            self.rows, self.spread = nnx.Variable(jnp.array(0)), nnx.BatchStat(jnp.ones(WIDTH))

        def __call__(self, x):
            y = self.linear(x) / self.spread[...]
            self.rows[...] += len(x)
            self.spread[...] = jnp.sqrt(jnp.mean(y**2, 0))
            return y

    model = nnx.Sequential(Watched(), Watched())
    pipe, placed, gather = piped(how, model)
    for run in (lambda: pipe.value_and_grad(placed, X)[0], lambda: pipe.evaluate(placed, X)):
        assert_trees_close(run(), loss(model, X))
    assert_trees_close(contents(gather(placed)), contents(model))
    with pytest.raises(ValueError, match="exact=False"):  # noqa: PT012
        pipe, placed, _ = piped(how, nnx.Sequential(block(0), block(1)))
        pipe.value_and_grad(placed, X)


def test_shared_state_moves_once_for_each_use_or_is_refused():
    def sharing(is_across):
        first, second = block(0, norm=False), block(1, norm=False)
        second.layers[-1] = first.layers[-1]
        return nnx.Sequential(*([first, second] if is_across else [nnx.Sequential(first, second), block(2)]))

    for how, is_across in (("cut", False), ("auto", True)):
        pipe, placed, gather = piped(how, model := sharing(is_across), exact=False)
        assert_trees_close(pipe.evaluate(placed, X), mean_loss(model))
        assert_trees_close(contents(gather(placed)), contents(model))
    pipe, placed, _ = piped("cut", sharing(True), exact=False)
    with pytest.raises(ValueError, match="same variable in another stage"):
        pipe.evaluate(placed, X)


def test_no_cut_parts_state_from_its_change():
    first = block(0)
    model = nnx.Sequential(
        first, block(1, norm=False), first.layers[2], nnx.Linear(WIDTH, 1, rngs=nnx.Rngs(0))
    )
    with pytest.warns(UserWarning, match="uneven, because the state"):
        pipe, placed, gather = piped("auto", model, ranks=4, exact=False)
    assert_trees_close(pipe.evaluate(placed, X), mean_loss(model))
    assert_trees_close(contents(gather(placed)), contents(model))


def linen_stage():
    net = nn.Sequential([nn.Dense(WIDTH), jnp.tanh, nn.BatchNorm(use_running_average=False, momentum=0.5)])
    state = net.init(jax.random.key(0), X)

    def stage(params, x, state):
        return net.apply({"params": params, **state}, x, mutable=["batch_stats"])

    return stage, state.pop("params"), state


def equinox_stage():
    def layers():  # In this mode the result reads the running statistics.
        linear = eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0))
        return eqx.nn.Sequential([linear, eqx.nn.BatchNorm(WIDTH, "rows", momentum=0.5, mode="ema")])

    def stage(model, x, state):
        y, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(x, state)
        return jnp.tanh(y), state

    return stage, *eqx.nn.make_with_state(layers)()


@pytest.mark.parametrize(
    ("how", "make"), [("cut", equinox_stage), ("auto", equinox_stage), ("auto", linen_stage)]
)
def test_state_goes_in_and_comes_out_as_a_value(how, make):
    stage, own, initial = make()
    params, state = [own, own], [initial, jax.tree.map(jnp.copy, initial)]

    def whole(params, x, state):
        x, first = stage(params[0], x, state[0])
        x, second = stage(params[1], x, state[1])
        return square(x), [first, second]

    if how == "cut":
        pipe = remat.Pipeline([stage] * 2, square, microbatches=4, exact=False)
        placed = pipe.place(params)
    else:
        pipe = remat.auto_pipeline(whole, devices=jax.devices()[:2], microbatches=4, exact=False)
        placed = pipe.place(params, X, state=state)
    ours, step = state, eqx.filter_jit(eqx.filter_value_and_grad(whole, has_aux=True))
    for _ in range(2):
        (value, ours), grads = pipe.value_and_grad(placed, X, state=ours)
        results = []
        for part in PARTS:
            (one, state), gradient = step(params, part, state)
            results.append((one, gradient))
        expected = jax.tree.map(lambda *xs: sum(map(jnp.multiply, xs, SHARES)), *results)
        assert_trees_close((value, pipe.gather(grads), ours), (*expected, state), rtol=1e-4)


def test_a_failed_step_leaves_the_old_state():
    def fragile(module, x):
        def check(x):
            if np.isnan(x).any():
                raise ValueError("not a number")

        jax.debug.callback(check, x)
        return module(x)

    pipe = remat.Pipeline([call, fragile], square, microbatches=4, exact=False)
    placed = pipe.place(models := [block(0), block(1)])
    with pytest.raises(Exception, match="stage 1, microbatch 3"):
        pipe.value_and_grad(placed, np.where(np.arange(16)[:, None] == 15, np.nan, X))
    assert_trees_close(contents(pipe.gather(placed)), contents(models))


def test_changes_that_cannot_be_kept_are_named():
    outside = block(0)

    def overwrites(module, x):
        module.layers[0].bias[...] += 1
        return x

    def run(stage, state=None, **options):
        pipe = remat.Pipeline([stage], square, microbatches=2, exact=False, **options)
        pipe.value_and_grad([block(1)], X, state=state)

    with pytest.raises(ValueError, match="Pass the module as params"):
        run(lambda _, x: outside(x))
    with pytest.raises(ValueError, match="mutates a parameter"):
        run(overwrites)
    with pytest.raises(TypeError, match=r"must return \(result, state\)"):
        run(lambda _, x, state: x, [jnp.ones(2)])
    with pytest.raises(TypeError, match=r"from float32\[2\] to float32\[\]"):
        run(lambda _, x, state: (x, state.sum()), [jnp.ones(2)])
    with pytest.raises(ValueError, match="state must be a list"):
        run(call, {})
    with pytest.raises(ValueError, match="runs 0F1 before 0F0"):
        run(call, schedule=remat.Schedule.parse("0F1 0F0 0B0 0B1"))
    assert outside.layers[-1].rngs.count[...] == 0


def test_nnx_transforms_may_hand_parameters_back_unchanged():
    def stacked(layers, x):
        step = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, layers)

    model = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0))
    )
    pipe = remat.auto_pipeline(lambda m, x: square(stacked(m, x)), devices=jax.devices()[:2], microbatches=2)
    expected = nnx.jit(nnx.value_and_grad(lambda m: square(stacked(m, X))))(model)
    result = pipe.gather(pipe.value_and_grad(pipe.place(model, X), X))
    assert_trees_close(jax.tree.leaves(result), jax.tree.leaves(expected))


@pytest.mark.parametrize("how", ["auto", "by hand"])
def test_python_numbers_in_the_state_change_and_flags_may_not(how):
    def step(change):
        def stage(w, x, state):
            return (w * x).mean() * state["n"], change(state)

        state = {"n": 1, "on": True}
        if how == "auto":
            pipe = remat.auto_pipeline(stage, devices=jax.devices()[:1], microbatches=2)
            return pipe.value_and_grad(pipe.place(jnp.ones(()), X, state=state), X, state=state)[0][1]
        pipe = remat.Pipeline([stage], lambda y, _: y, microbatches=2)
        return pipe.value_and_grad([jnp.ones(())], X, state=[state])[0][1][0]

    assert step(lambda state: state | {"n": state["n"] + 1}) == {"n": 2, "on": True}
    with pytest.raises(TypeError, match="no array or number"):
        step(lambda state: state | {"on": False})
