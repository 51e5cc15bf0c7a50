"""`auto` in the ways that training loops use it: wrapped again, copied, filtered and on ragged batches."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType

import remat
from tests.helpers import assert_trees_close, temp_bytes
from tests.planner.toys import assert_promises_kept, chain, chain_args, normal, work

ARGS = WS, X = chain_args()
auto = functools.partial(remat.auto, tile=False)


def test_wrapping_again_does_not_plan_again():
    plan = auto(chain, budget=0.7).plan_for(*ARGS)
    with work() as done:
        assert_promises_kept(auto(chain, budget=0.7), chain, *ARGS, budget=plan.budget_bytes)
    assert done() == (0, 0)


def test_an_eager_loop_that_wraps_a_closure_plans_once():
    with work() as done:
        for x in (X, 2 * X):
            lean = auto(lambda ws, x=x: chain(ws, x), budget=0.7)
            assert_trees_close(jax.grad(lean)(WS), jax.grad(chain)(WS, x))
    assert done()[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_a_share_is_never_that_of_a_twin_with_other_checkpoints(saved, tmp_path):
    def twin(wrap):
        step = wrap(lambda x, w: (jnp.sin(jnp.sin(jnp.sin(x @ w))), None))
        return lambda ws, x: jax.lax.scan(step, x, ws)[0].sum()

    args = jnp.stack(WS * 8), X
    for loss in (twin(lambda step: step), twin(jax.checkpoint)):
        plan = auto(loss, budget=0.5, cache_dir=tmp_path if saved else None).plan_for(*args)
        assert plan.peak_bytes <= plan.budget_bytes == temp_bytes(loss, *args) // 2


@pytest.mark.slow
def test_min_is_the_floor_and_a_percentage_is_a_share():
    with pytest.raises(remat.BudgetError) as refusal:
        remat.plan(chain, *ARGS, budget=2, tile=False)
    floor = refusal.value.minimum_bytes
    assert auto(chain, budget="min").plan_for(*ARGS).budget_bytes == floor
    assert_promises_kept(auto(chain, budget="min"), chain, *ARGS, budget=floor)
    assert auto(chain, budget="70%").plan_for(*ARGS).budget_bytes == int(0.7 * temp_bytes(chain, *ARGS))


@remat.auto(budget="1MiB")
def decorated(ws, x):
    return chain(ws, x)


class Trainer:
    @remat.auto(budget="1MiB")
    def loss(self, ws, x):
        return chain(ws, x)


WRAPPED = {
    "decorated": lambda: decorated,
    "wrapped": lambda: remat.auto(chain, budget="1MiB"),
    "method": lambda: Trainer().loss,
    "applied": lambda: remat.plan(chain, *ARGS, budget="1MiB").apply(chain),
}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers_are_copied_and_pickled(name, clone):
    original = WRAPPED[name]()
    twin = clone(original)
    assert type(twin) is type(original)
    assert_trees_close(twin(*ARGS), chain(*ARGS))


def on_mesh(*spec):
    return jax.NamedSharding(jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,)), jax.P(*spec))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "spec"), [(512, ("data",)), (255, ())], ids=["longer", "ragged"])
def test_an_example_serves_other_shapes(rows, spec):
    ws, lean = jax.device_put(WS, on_mesh()), auto(chain, budget=0.8)
    lean.plan_for(ws, jax.device_put(X, on_mesh("data")))
    x = jax.device_put(normal(rows, 8), on_mesh(*spec))
    assert_promises_kept(copy.deepcopy(lean), chain, ws, x, budget=0.8 * temp_bytes(chain, ws, x))


def test_an_example_serves_a_model_in_both_modes():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    model, x = jax.device_put(model, on_mesh()), jax.device_put(X, on_mesh("data"))

    def loss(model, x):
        return (model(x) ** 2).mean()

    (lean := auto(loss, budget="1MiB")).plan_for(model, x)
    model.eval()
    assert_trees_close(nnx.jit(nnx.grad(lean))(model, x), nnx.grad(loss)(model, x))


@pytest.mark.parametrize("which", [nnx.LoRAParam, nnx.PathContains("lora")], ids=["type", "path"])
def test_a_diff_state_prices_only_the_gradients_that_it_selects(which, tmp_path):
    model = nnx.Sequential(*(nnx.LoRALinear(64, 64, lora_rank=2, rngs=nnx.Rngs(i)) for i in range(3)))
    x, adapters = normal(16, 64), nnx.DiffState(0, which)

    def loss(model, x):
        return (model(x) ** 2).mean()

    def step(fun):
        return nnx.jit(lambda model, x: nnx.value_and_grad(fun, argnums=adapters)(model, x))

    need = step(loss).lower(model, x).compile().memory_analysis().temp_size_in_bytes
    assert remat.report(loss, model, x, argnums=adapters).peak_bytes == need
    assert remat.report(loss, model, x).peak_bytes != need
    lean = remat.auto(loss, budget=need, argnums=adapters)
    lean.plan_for(model, x).save(tmp_path / "plan.json")
    for planned in (lean, remat.Plan.load(tmp_path / "plan.json").apply(loss)):
        with work() as done:
            nnx.jit(planned)(model, x)
            assert_trees_close(step(planned)(model, x), step(loss)(model, x))
        assert done() == (0, 0)


def test_a_method_that_an_instance_wraps_keeps_its_budget_in_a_copy():
    class Model:
        def __init__(self):
            self.loss = remat.auto(self.loss, budget="1MiB")

        def loss(self, ws, x):
            return chain(ws, x)

    assert copy.deepcopy(Model()).loss.plan_for(*ARGS).budget_bytes == 2**20


def test_a_ragged_batch_is_no_example_for_a_full_one():
    ws, x = jax.device_put((WS[:2], X), (on_mesh(), on_mesh("data")))
    lean = auto(chain, budget=(budget := temp_bytes(chain, ws, x)))
    lean(ws, jax.device_put(X[:7], on_mesh()))
    with pytest.raises(ValueError, match="needs example arguments"):
        temp_bytes(lean, ws, x)
    for rows, spec in ((32, ["data"]), (8, [])):
        lean(ws, jax.device_put(X[:rows], on_mesh(*spec)))
    assert_promises_kept(lean, chain, ws, x, budget=budget)
