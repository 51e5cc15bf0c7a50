"""`auto` and `report` take Flax and Equinox models as they are."""

import functools
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen

import remat
from tests.helpers import assert_trees_close, temp_bytes
from tests.libraries import optional
from tests.planner.toys import assert_promises_kept, normal, work

nnx = optional("flax.nnx")

X, LAYERS = normal(256, 8), 3
auto = functools.partial(remat.auto, budget=0.9, tile=False)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(8, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x, train):
        x = self.norm(self.linear(x), use_running_average=not train)
        return jnp.sin(self.dropout(x, deterministic=not train))


class NnxModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))  # far quicker to compile than threefry
        self.blocks = nnx.List([NnxBlock(rngs) for _ in range(LAYERS)])

    def __call__(self, x, *, train):
        for block in self.blocks:
            x = block(x, train)
        return x


def nnx_loss(model, x, *, train=True):
    return jnp.mean(model(x, train=train) ** 2)


def nnx_step(loss):
    return nnx.jit(lambda model, x: nnx.value_and_grad(lambda model: loss(model, x, train=True))(model))


def statistics(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount)))


@pytest.mark.slow
def test_nnx_state_moves_once_per_step_and_not_when_planning():
    ours, plain, planned = NnxModel(), NnxModel(), auto(nnx_loss)
    plan = planned.plan_for(ours, X, train=True)
    assert_trees_close(statistics(ours), statistics(plain), rtol=0)
    steps, losses = (nnx_step(planned), nnx_step(nnx_loss)), set()
    with work() as done:
        for _ in range(2):
            result = steps[0](ours, X)
            assert_trees_close(result, steps[1](plain, X))
            assert_trees_close(statistics(ours), statistics(plain))
            losses.add(float(result[0]))
    assert done() == (0, 0)
    assert len(losses) == 2  # a new mask each step
    compiled = steps[0].lower(ours, X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= plan.budget_bytes


def test_a_bound_nnx_method_carries_its_state():
    class Scorer(NnxBlock):
        def loss(self, x, *, train):
            return self(x, train).sum()

    ours, plain = Scorer(nnx.Rngs(0)), Scorer(nnx.Rngs(0))
    assert_trees_close(auto(ours.loss, budget=1.0)(X, train=True), plain.loss(X, train=True))
    assert_trees_close(statistics(ours), statistics(plain))


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        return jnp.sin(linen.BatchNorm(use_running_average=False)(linen.Dense(8, use_bias=False)(x)))


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(4):
            x = LinenBlock()(x)
        return x


def linen_loss(params, stats, x):
    y, changed = LinenModel().apply({"params": params, "batch_stats": stats}, x, mutable=["batch_stats"])
    return jnp.mean(y**2), changed


@functools.cache
def linen_args():
    variables = jax.jit(LinenModel().init)(jax.random.key(0), X)
    return variables["params"], variables["batch_stats"], X


@pytest.mark.slow
def test_linen_collections_come_out_as_aux():
    budget = int(0.9 * temp_bytes(linen_loss, *linen_args(), has_aux=True))
    planned = auto(linen_loss, budget=budget, has_aux=True)
    assert_promises_kept(planned, linen_loss, *linen_args(), budget=budget, has_aux=True)


class EquinoxModel(eqx.Module):
    mlp: eqx.nn.MLP
    unit: str = "metres"

    def __call__(self, x):
        return jax.vmap(self.mlp)(x)


def equinox_model():
    return EquinoxModel(eqx.nn.MLP(8, 8, 8, 2 * LAYERS, activation=jnp.sin, key=jax.random.key(0)))


def equinox_loss(model, x):
    return jnp.mean(model(x) ** 2)


def test_an_equinox_model_keeps_its_other_leaves_and_its_budget():
    model, planned = equinox_model(), auto(equinox_loss)
    ours, plain = (eqx.filter_jit(eqx.filter_value_and_grad(f)) for f in (planned, equinox_loss))
    assert_trees_close(ours(model, X), plain(model, X))
    analysis = ours.lower(model, X).compile().compiled.memory_analysis()
    assert analysis.temp_size_in_bytes <= planned.plan_for(model, X).budget_bytes


@pytest.mark.parametrize(
    ("library", "names"),
    [
        ("nnx", ["NnxModel/NnxBlock/BatchNorm"]),
        ("linen", ["LinenModel/LinenBlock/BatchNorm", "LinenBlock_*/BatchNorm_0"]),
        ("equinox", ["EquinoxModel/MLP"]),
    ],
)
@pytest.mark.parametrize("show", [remat.report, functools.partial(remat.plan, budget=0.9, tile=False)])
def test_rows_give_the_users_lines_and_module_names(library, names, show):
    report = {
        "nnx": lambda: show(nnx_loss, NnxModel(), X),
        "linen": lambda: show(linen_loss, *linen_args(), has_aux=True),
        "equinox": lambda: show(equinox_loss, equinox_model(), X),
    }[library]()
    assert {Path(row.file).name for row in report.rows} == {Path(__file__).name}
    assert len(report.rows) < 12
    for name in names if show is remat.report else names[:1]:
        assert name in str(report)
    assert max(map(len, str(report).splitlines())) <= 80
