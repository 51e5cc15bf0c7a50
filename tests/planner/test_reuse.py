"""A measurement holds only for what was measured, and decisions are proved before each use."""

import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import remat
from remat.planner.solver.steps import Choice, Layout, Nest, Span, Tiles
from tests.helpers import temp_bytes
from tests.planner.toys import assert_promises_kept, chain, chain_args, normal, work

ARGS = WS, X = chain_args()
UNFUSED = {"xla_disable_hlo_passes": "fusion"}


def switched(w, x, on):
    return (w**2).sum() + jnp.where(on, jax.nn.logsumexp(jnp.sin(x @ w), -1).mean(), 0.0)


@pytest.mark.parametrize("way", ["auto", "cache_dir", "apply"])
def test_a_constant_that_the_compiler_folds(way, tmp_path):
    args, budget = (normal(4, 256), normal(251, 4)), 100_000
    lean = remat.auto(switched, budget=budget)
    plan = remat.plan(switched, *args, False, budget=budget)
    for on in (False, True):
        planned = {
            "auto": lean,
            "cache_dir": remat.auto(switched, budget=budget, cache_dir=tmp_path),
            "apply": plan.apply(switched),
        }[way]
        ours, plain = (lambda w, x, f=f, on=on: f(w, x, on) for f in (planned, switched))
        assert_promises_kept(ours, plain, *args, budget=budget)


def wavy(ws, x):
    for w in ws:
        x = jax.nn.gelu(x @ w)
    return jnp.mean(x**2)


def unfused_bytes(loss):
    step = jax.jit(jax.value_and_grad(loss), compiler_options=UNFUSED)
    return step.lower(WS[:4], X).compile().memory_analysis().temp_size_in_bytes


@pytest.fixture(scope="module")
def fused_budget():
    budget = int(0.9 * unfused_bytes(wavy))
    assert temp_bytes(wavy, WS[:4], X) <= budget
    return budget


def test_compiler_options_are_measured_with_and_saved(fused_budget, tmp_path):
    options = UNFUSED | {"xla_dump_to": str(tmp_path / "dumps"), "xla_dump_hlo_module_re": "none"}
    plan = remat.plan(wavy, WS[:4], X, budget=fused_budget, tile=False, compiler_options=options)
    plan.save(tmp_path / "plan.json")
    assert "dump" not in (tmp_path / "plan.json").read_text()
    assert (
        unfused_bytes(remat.Plan.load(tmp_path / "plan.json").apply(wavy)) == plan.peak_bytes <= fused_budget
    )
    assert remat.report(wavy, WS[:4], X, compiler_options=UNFUSED).peak_bytes == unfused_bytes(wavy)


def test_a_plan_is_made_again_for_other_compiler_options(fused_budget):
    plan = remat.plan(wavy, WS[:4], X, budget=fused_budget, tile=False)
    assert unfused_bytes(plan.apply(wavy, compiler_options=UNFUSED)) <= fused_budget


@pytest.mark.parametrize("options", ["--xla_dump_to=x", {"xla_gpu_autotune_level": [0]}])
def test_bad_compiler_options_are_named(options):
    with pytest.raises(TypeError, match="compiler_options"):
        remat.auto(chain, budget=0.5, compiler_options=options)


@pytest.mark.slow
def test_cache_dir_is_not_trusted_under_other_xla_flags(fused_budget, tmp_path):
    remat.auto(wavy, budget=fused_budget, tile=False, cache_dir=tmp_path).plan_for(WS[:4], X)
    script = (
        "import sys, conftest; from tests.planner.test_reuse import *;"
        f"planned = remat.auto(wavy, budget={fused_budget}, tile=False, cache_dir=sys.argv[1]);"
        "print(temp_bytes(planned, WS[:4], X))"
    )
    flags = os.environ | {"XLA_FLAGS": "--xla_disable_hlo_passes=fusion"}
    used = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], env=flags, cwd=Path(__file__).parents[2]
    )
    assert int(used) <= fused_budget


@pytest.fixture(scope="module")
def plan():
    return remat.plan(chain, *ARGS, budget=0.7, tile=False)


def with_steps(plan, *steps):
    return dataclasses.replace(plan, layout=Layout(steps, plan.layout.fence))


def count(plan):
    return len(plan.identity.ops)


HINTS = {
    "keeps everything": lambda n: [Span(0, n, Choice())],
    "skips an op": lambda n: [Span(0, 2, Choice(region=True)), Span(3, n, Choice(region=True))],
    "runs backwards": lambda n: [Span(0, 4, Choice()), Span(4, 2, Choice()), Span(2, n, Choice())],
    "tiles no group": lambda n: [Span(0, n, Choice(tiles=(Tiles(0, 0, 2),)))],
    "opens no body": lambda n: [Span(0, 1, Choice(bodies=((),))), Span(1, n, Choice())],
    "offloads no input": lambda n: [Span(0, n, Choice(region=True, offloaded_inputs=(99,)))],
}


@pytest.mark.parametrize("name", HINTS)
def test_decisions_that_another_planner_numbered_never_break_a_promise(plan, name):
    with work() as done:
        planned = with_steps(plan, *HINTS[name](count(plan))).apply(chain)
        assert_promises_kept(planned, chain, *ARGS, budget=plan.budget_bytes)
    assert done()[0] == 1


@pytest.mark.parametrize("nested", [False, True])
def test_decisions_never_replay_a_side_effect(nested):
    calls = []

    def loss(w, x):
        jax.debug.callback(lambda _: calls.append(1), y := jnp.sin(x @ w))
        return jnp.sin(y).sum()

    plan = remat.plan(loss, WS[0], X, budget="1GiB")
    whole = Span(0, count(plan), Choice(region=not nested))
    hinted = dataclasses.replace(plan, layout=Layout((Nest((whole,)) if nested else whole,), False))
    jax.block_until_ready(jax.jit(jax.grad(hinted.apply(loss)))(WS[0], X))
    jax.effects_barrier()
    assert calls == [1]


def test_a_plan_can_be_pickled(plan):
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_saved_plan_finds_the_devices_that_the_function_names(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices()[:3:-1], ("data",))
    whole, rows = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))

    def loss(ws, x):
        return chain(ws, jax.lax.with_sharding_constraint(x, rows))

    args = jax.device_put(chain_args(rows=512), (whole, rows))
    remat.plan(loss, *args, budget=0.8, tile=False).save(tmp_path / "plan.json")
    loaded = remat.Plan.load(tmp_path / "plan.json")
    with work() as done:
        assert_promises_kept(loaded.apply(loss), loss, *args, budget=loaded.budget_bytes)
    assert done() == (0, 0)


def test_a_sharded_plan_holds_under_in_shardings():
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    args = chain_args(rows=512)
    plan = remat.plan(chain, *jax.device_put(args, shardings), budget=0.8, tile=False)
    step = jax.jit(jax.value_and_grad(plan.apply(chain)), in_shardings=shardings).lower(*args).compile()
    assert step.memory_analysis().temp_size_in_bytes <= plan.budget_bytes
    with pytest.raises(remat.BudgetError, match=r"for 1 device.*sharded over 4"):
        temp_bytes(plan.apply(chain), *args)


@pytest.mark.parametrize(
    ("device", "error", "words"),
    [("h1000", ValueError, "'h100'"), (8, TypeError, r"remat\.devices\(name, count\)")],
)
def test_a_bad_device_is_named(device, error, words):
    with pytest.raises(error, match=words):
        remat.plan(chain, *ARGS, budget=0.5, device=device)


def test_device_is_for_arguments_that_are_not_sharded():
    x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("data",)), jax.P("data")))
    with pytest.raises(ValueError, match=r"args\[1\] is sharded over 2"):
        remat.report(chain, WS, x, device=jax.devices()[0])
    assert remat.report(chain, WS, X, device=jax.devices()[1]).peak_bytes == temp_bytes(chain, *ARGS)
