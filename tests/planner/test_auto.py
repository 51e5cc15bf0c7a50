"""`auto` and `plan`, as their callers see them."""

import functools
import gc
import inspect
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest

import remat
from remat.graph import limits
from remat.planner.verify.measuring import GradientStep
from tests.helpers import assert_trees_close, temp_bytes
from tests.planner.toys import assert_promises_kept, chain, chain_args, normal, structs, work

ARGS = WS, X = chain_args()
auto = functools.partial(remat.auto, budget=0.7, tile=False)


@pytest.fixture(scope="module")
def fitted():
    return auto(chain)


@pytest.fixture(scope="module")
def budget(fitted):
    return fitted.plan_for(*ARGS).budget_bytes


def test_a_share_is_of_the_unannotated_step_and_the_peak_is_the_compilers(fitted, budget):
    plan = fitted.plan_for(*ARGS)
    assert budget == int(0.7 * temp_bytes(chain, *ARGS))
    assert plan.peak_bytes == temp_bytes(fitted, *ARGS)
    assert plan.extra_flops > 0
    assert_promises_kept(fitted, chain, *ARGS, budget=budget)


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": jax.grad,
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "jvp": lambda f: jax.jit(lambda ws, x: jax.jvp(lambda ws: f(ws, x), (ws,), (ws,))),
    "forward over reverse": lambda f: jax.jit(
        lambda ws, x: jax.jvp(jax.grad(lambda ws: f(ws, x)), (ws,), (ws,))
    ),
    "reverse over reverse": lambda f: jax.jit(jax.grad(lambda ws, x: jax.grad(f)(ws, x)[0].sum())),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_one_plan_serves_every_transformation(fitted, budget, name):
    with work() as done:
        assert_trees_close(TRANSFORMS[name](fitted)(*ARGS), TRANSFORMS[name](chain)(*ARGS))
    assert done() == (0, 0)


def test_a_decorated_function_keeps_its_signature_and_its_aux():
    @auto(argnums=1, has_aux=True)
    def loss(x, ws, *, unit="m", scale=2):
        """Its own words."""
        return scale * chain(ws, x), {"unit": unit, "mean": x.mean()}

    assert (loss.__name__, loss.__doc__) == ("loss", "Its own words.")
    assert str(inspect.signature(loss)) == "(x, ws, *, unit='m', scale=2)"
    ours, plain = (jax.value_and_grad(f, argnums=1, has_aux=True) for f in (loss, loss.__wrapped__))
    (value, aux), grads = ours(X, WS, unit="km", scale=3)
    (expected, _), expected_grads = plain(X, WS, scale=3)
    assert aux["unit"] == "km"
    assert_trees_close((value, aux["mean"], grads), (expected, X.mean(), expected_grads))
    assert loss.plan_for(X, WS, unit="km") == loss.plan_for(X, WS, kwargs={"unit": "km"})


def test_a_method_does_not_count_self():
    class Model:
        scale = 3

        @remat.auto(budget="1GiB")
        def loss(self, ws, x):
            return self.scale * chain(ws, x)

    assert_trees_close(Model().loss(*ARGS), 3 * chain(*ARGS))


@pytest.mark.slow
def test_a_changed_closed_over_value_is_never_stale():
    held = {"scale": 2.0, "offset": jnp.ones(8), "layers": 8}

    def loss(ws, x):
        return held["scale"] * chain(ws[: held["layers"]], x + held["offset"])

    planned = auto(loss)
    compiles = []
    for change in ({}, {}, {"scale": 5.0, "offset": normal(8)}, {"layers": 7}):
        held.update(change)
        with work() as done:
            ours, plain = (jax.jit(jax.grad(f))(*ARGS) for f in (planned, loss))
        assert_trees_close(ours, plain)
        compiles.append(done()[1])
    assert compiles[1:3] == [0, 2]  # other constants: the function as it is and the known plan, but no search


def test_a_constant_that_changes_costs_no_compilation_outside_jit():
    planned = auto(lambda ws, x, step: chain(ws, x) / step)
    planned(*ARGS, 1)
    with work() as done:
        assert_trees_close(jax.grad(planned)(*ARGS, 2), jax.grad(lambda ws: chain(ws, X) / 2)(WS))
    assert done() == (0, 0)


def test_a_python_float_keeps_its_precision_and_can_be_differentiated():
    def loss(rate, x, decay):
        return (rate * x).sum() / (1 - decay)

    planned = remat.auto(loss, budget="1GiB")
    assert_trees_close(planned(0.5, X, 0.999999), loss(0.5, X, 0.999999))
    assert_trees_close(jax.grad(planned)(0.5, X, decay=0.999999), jax.grad(loss)(0.5, X, 0.999999))


def test_a_plan_made_with_a_python_float_applies_in_and_out_of_jit():
    def loss(ws, x, scale):
        return scale * chain(ws, x)

    planned = remat.plan(loss, *ARGS, 0.5, budget=1.0).apply(loss)
    for call in (planned, jax.jit(planned)):
        assert_trees_close(call(*ARGS, 0.25), loss(*ARGS, 0.25))


def test_the_budget_is_for_the_gradient_that_is_really_taken():
    def of_first(f):
        return lambda first, rest, x: f([first, *rest], x)

    args = WS[0], WS[1:], X
    budget = temp_bytes(of_first(chain), *args)
    assert budget < temp_bytes(chain, *ARGS)
    with work() as done:
        assert temp_bytes(of_first(auto(chain, budget=budget)), *args) == budget
    assert done() == (1, 1)


def test_a_budget_that_is_met_already_costs_nothing():
    planned = remat.auto(chain, budget=temp_bytes(chain, *ARGS))
    with work() as done:
        assert planned.plan_for(*ARGS).extra_flops == 0
    assert done() == (1, 1)
    ours, plain = (jax.jit(lambda *args, f=f: jax.grad(f)(*args)).lower(*ARGS) for f in (planned, chain))
    assert ours.cost_analysis() == plain.cost_analysis()
    assert temp_bytes(planned, *ARGS) == temp_bytes(chain, *ARGS)


def test_the_error_names_lines_and_a_minimum_that_succeeds():
    with pytest.raises(remat.BudgetError, match=r"toys\.py:\d+.*\n.*jnp\.sin\(x @ w\)") as refusal:
        jax.grad(auto(chain, budget=64))(*ARGS)
    least = pickle.loads(pickle.dumps(refusal.value)).minimum_bytes
    assert_promises_kept(auto(chain, budget=least), chain, *ARGS, budget=least)


def test_a_whole_donated_optax_step_needs_only_the_gradients_more(fitted, budget):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def whole_step_bytes(loss):
        def step(ws, state, x):
            value, grads = jax.value_and_grad(loss)(ws, x)
            updates, state = optimizer.update(grads, state, ws)
            return optax.apply_updates(ws, updates), state, value

        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(WS, jax.eval_shape(optimizer.init, WS), X)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert whole_step_bytes(fitted) <= budget + sum(w.nbytes for w in WS) < whole_step_bytes(chain)


@pytest.mark.slow
def test_a_50_gib_step_is_planned_without_allocating():
    ws, x = [jax.ShapeDtypeStruct((1024, 1024), "f")] * 8, jax.ShapeDtypeStruct((2**20, 1024), "f")
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    plan = remat.plan(chain, ws, x, budget="40GiB", tile=False)
    assert temp_bytes(plan.apply(chain), ws, x) <= 40 * 2**30 < 50 * 2**30 < plan.unplanned_bytes
    assert sum(array.nbytes for array in jax.live_arrays()) <= before


def test_a_plan_prints_what_is_kept_and_recomputed_by_line(fitted):
    text = str(fitted.plan_for(*ARGS))
    for action in ("keep", "recompute"):
        assert re.search(rf"^{action} .*toys\.py:\d+.*\n?.*x @ w", text, re.MULTILINE)


@pytest.mark.slow
def test_cache_dir_saves_planning_after_a_restart(tmp_path, fitted):
    folder = tmp_path / "new" / "plans"
    script = (
        "import sys, conftest, remat; from tests.planner.toys import chain, chain_args;"
        "remat.auto(chain, budget=0.7, tile=False, cache_dir=sys.argv[1]).plan_for(*chain_args())"
    )
    run = subprocess.run(
        [sys.executable, "-c", script, folder], cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    assert (run.stdout, run.stderr) == (b"", b"")
    with work() as done:
        planned = auto(chain, cache_dir=folder)
        jax.eval_shape(jax.grad(planned), *ARGS)
    assert done() == (0, 0)
    assert planned.plan_for(*ARGS) == fitted.plan_for(*ARGS)


def test_cache_dir_tells_budgets_and_shapes_apart_and_replaces_damage(tmp_path):
    for size, x in [("1GiB", X), ("2GiB", X), ("1GiB", X[:4])]:
        auto(chain, budget=size, cache_dir=tmp_path).plan_for(WS[:1], x)
    files = list(tmp_path.iterdir())
    assert len(files) == 3
    for file in files:
        file.write_text(file.read_text()[:100])
    for plans in (1, 0):
        with work() as done:
            auto(chain, budget="1GiB", cache_dir=tmp_path).plan_for(WS[:1], X)
        assert done()[0] == plans


def test_a_cache_dir_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(remat.RematWarning, match="could not be saved"):
        assert auto(chain, budget=1.0, cache_dir=tmp_path / "file")(WS[:1], X) > 0


def test_threads_plan_once_and_an_interruption_leaves_it_usable():
    planned = auto(chain, budget=1.0)
    with (
        mock.patch.object(GradientStep, "measure", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        planned(WS[:1], X)
    with work() as done, ThreadPoolExecutor(3) as pool:
        plans = list(pool.map(lambda _: planned.plan_for(*structs((WS[:1], X))), range(3)))
    assert done()[0] == 1
    assert plans[0] == plans[1] == plans[2]


@pytest.mark.parametrize(
    ("loss", "options", "error", "words"),
    [
        (lambda w, x: x @ w, {}, TypeError, r"real scalar.*float32\[128,8\]"),
        (lambda w, x: (w.sum(), x), {}, TypeError, "pass has_aux=True"),
        (lambda w, x: w.sum(), {"has_aux": True}, TypeError, "must return a pair"),
        (lambda w, x: None, {}, TypeError, "real scalar.*None"),
        (lambda w, x: w.argmax(), {}, TypeError, r"real scalar.*int32"),
        (lambda w, x: w.sum(), {"argnums": 2}, ValueError, "2 positional arguments"),
        (lambda w, x: w.sum(), {"argnums": "w"}, TypeError, "argnums must be"),
        (lambda w, x: w.sum(), {"offload": True}, ValueError, "apart from the host"),
        ("loss", {}, TypeError, "function"),
    ],
)
def test_mistakes_are_named(loss, options, error, words):
    with pytest.raises(error, match=words):
        jax.vjp(remat.auto(loss, budget=0.5, **options), WS[0], X)
    with pytest.raises(error, match=words):
        remat.plan(loss, WS[0], X, budget=0.5, **options)


def test_a_graph_past_the_limit_is_refused_before_any_compile(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPS", 10)
    with work() as done, pytest.raises(ValueError, match=r"more than 10 ops.*lax\.scan"):
        remat.plan(chain, *ARGS, budget=0.5)
    assert done() == (0, 0)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("transform", [jax.grad, lambda f: f])
def test_a_loss_that_advances_python_state_does_so_once_or_is_refused(staged, transform):
    def draws(mark, region):
        def fun(w, key):
            keys = iter(list(jax.random.split(key, 9)))
            loss = mark(lambda w: region(jnp.sin)(w * jax.random.normal(next(keys))))
            return transform(loss)(w), jax.random.normal(next(keys))

        return (jax.jit(fun) if staged else fun)(jnp.float32(1), jax.random.key(0))

    auto = remat.auto(budget="1MiB")
    assert_trees_close(draws(auto, lambda f: f), draws(lambda f: f, lambda f: f))
    with pytest.raises(ValueError, match="traces differently each time"):
        draws(auto, remat.checkpoint)
