"""Budgets and reports are per device."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import remat
from remat.planner.cost.times import op_cost
from remat.planner.trace.program import Program
from remat.planner.verify.measuring import GradientStep
from remat.targets.chips import hardware_of
from tests.helpers import assert_trees_close, compiled_gradient, temp_bytes
from tests.planner.toys import chain, chain_args, normal

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
WIDTH, HEADS, VOCAB, LAYERS = 16, 4, 32, 2
BOTH = ("data", "model")
# The specs of the batch, of weights that widen, and of weights that narrow again.
LAYOUTS = {
    "data parallel": (P(BOTH), P(), P()),
    "fully sharded": (P(BOTH), P(BOTH), P(BOTH)),
    "tensor parallel": (P("data"), P(None, "model"), P("model")),
}


def mesh_of(axis_type):
    return jax.make_mesh((2, 4), BOTH, axis_types=(axis_type,) * 2)


def placed(mesh, tree, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def gpt(params, ids, *, gathered=lambda w: w, narrow=jnp.matmul):
    x = jax.nn.one_hot(ids[:, :-1], VOCAB) @ params["embed"]
    for layer in params["layers"]:
        w = jax.tree.map(gathered, layer)
        q, k, v = ((x @ w[name]).reshape(*x.shape[:2], -1, WIDTH // HEADS) for name in "qkv")
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
        x += narrow(mixed.reshape(*x.shape[:2], -1), w["o"])
        x += narrow(jnp.tanh(x @ w["up"]), w["down"])
    return -jnp.mean(jax.nn.log_softmax(x @ params["embed"].T) * jax.nn.one_hot(ids[:, 1:], VOCAB))


def gpt_args():
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (WIDTH, 64), "down": (64, WIDTH)}
    layers = [
        {name: normal(*shape, seed=10 * i + j) / 2 for j, (name, shape) in enumerate(shapes.items())}
        for i in range(LAYERS)
    ]
    return {"embed": normal(VOCAB, WIDTH), "layers": layers}, jnp.arange(8 * 33).reshape(8, 33) ** 2 % VOCAB


def gpt_specs(layout):
    batch, widens, narrows = LAYOUTS[layout]
    layer = dict.fromkeys(("q", "k", "v", "up"), widens) | dict.fromkeys(("o", "down"), narrows)
    return {"embed": P(), "layers": [layer] * LAYERS}, batch


def with_explicit_axes(mesh, layout):
    if layout == "fully sharded":
        return functools.partial(gpt, gathered=lambda w: jax.reshard(w, jax.NamedSharding(mesh, P())))
    rows = jax.NamedSharding(mesh, LAYOUTS[layout][0])
    return functools.partial(gpt, narrow=functools.partial(jnp.matmul, out_sharding=rows))


def with_shard_map(mesh, layout):
    parts = {
        "data parallel": {},
        "fully sharded": {"gathered": lambda w: jax.lax.all_gather(w, BOTH, tiled=True)},
        "tensor parallel": {"narrow": lambda x, w: jax.lax.psum(x @ w, "model")},
    }

    @jax.shard_map(mesh=mesh, in_specs=gpt_specs(layout), out_specs=P())
    def mapped(params, ids):
        return jax.lax.pmean(gpt(params, ids, **parts[layout]), LAYOUTS[layout][0][0])

    return mapped


@pytest.fixture(scope="module")
def on_one_device():
    return jax.jit(jax.value_and_grad(gpt))(*gpt_args())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
@pytest.mark.slow
def test_a_gpt_keeps_its_budget_on_each_device(style, layout, on_one_device):
    mesh = mesh_of(EXPLICIT if style == "explicit" else AUTO)
    args = placed(mesh, gpt_args(), gpt_specs(layout))
    loss = {"auto": lambda *_: gpt, "explicit": with_explicit_axes, "shard_map": with_shard_map}[style]
    loss = loss(mesh, layout)
    plan = remat.plan(loss, *args, budget=0.9, tile=False)
    step = compiled_gradient(plan.apply(loss), *args)
    assert step.memory_analysis().temp_size_in_bytes == plan.peak_bytes <= 0.9 * plan.unplanned_bytes
    assert_trees_close(step(*args), on_one_device)


@pytest.mark.parametrize("set_mesh", [False, True])
def test_auto_sees_explicit_shardings_by_itself(set_mesh):
    mesh = mesh_of(EXPLICIT)
    args = placed(mesh, chain_args(rows=1024), (P(), P(BOTH)))
    planned = remat.auto(chain, budget=0.7, tile=False)
    with jax.set_mesh(mesh if set_mesh else None):
        assert temp_bytes(planned, *args) <= 0.7 * temp_bytes(chain, *args)


def scanned(ws, x):
    return chain([], jax.lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, jnp.stack(ws))[0])


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("form", ["unrolled", "scan", "shard_map"])
def test_a_report_is_per_device(axis_type, form):
    mesh, specs = mesh_of(axis_type), (P(), P(BOTH))
    loss = plain = scanned if form == "scan" else chain
    if form == "shard_map":
        loss = jax.shard_map(
            lambda *a: jax.lax.pmean(chain(*a), BOTH), mesh=mesh, in_specs=specs, out_specs=P()
        )
    ours = remat.report(loss, *placed(mesh, chain_args(3, rows=8192), specs))
    share = remat.report(plain, *chain_args(3, rows=1024))
    assert ours.saved_bytes == pytest.approx(share.saved_bytes, rel=0.02)
    assert ours.flops == pytest.approx(share.flops, rel=0.02)


@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
@pytest.mark.slow
def test_a_weight_is_gathered_again_rather_than_kept(style):
    mesh, specs = mesh_of(EXPLICIT if style == "explicit" else AUTO), (P(BOTH), P(BOTH))
    whole = jax.NamedSharding(mesh, P())
    gather = {
        "auto": lambda w: jax.lax.with_sharding_constraint(w, whole),
        "explicit": lambda w: jax.reshard(w, whole),
        "shard_map": lambda w: jax.lax.all_gather(w, BOTH, tiled=True),
    }[style]

    def loss(ws, x):
        value = chain(map(gather, ws), x)
        return jax.lax.pmean(value, BOTH) if style == "shard_map" else value

    if style == "shard_map":
        loss = jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=P())
    args = placed(mesh, ([normal(128, 128, seed=seed) for seed in range(8)], normal(16, 128)), specs)
    plan = remat.plan(loss, *args, budget=0.85, tile=False)
    plain, ours = (compiled_gradient(f, *args) for f in (loss, plan.apply(loss)))
    assert ours.memory_analysis().temp_size_in_bytes <= 0.85 * plain.memory_analysis().temp_size_in_bytes
    assert_trees_close(ours(*args), plain(*args))


def block_of(loss, *args):
    return GradientStep.of(Program(loss, args, None), 0).block(tile=True)


def test_a_repeated_collective_has_a_price():
    mesh = mesh_of(AUTO)

    def price(w_spec, x_spec):
        block = block_of(chain, *placed(mesh, chain_args(1), ([w_spec], x_spec)))
        return op_cost(block, block.graph.ops[0], hardware_of("cpu"))

    # Each device does a quarter of the arithmetic in both, but a split sum needs an all-reduce.
    assert price(P("model"), P(None, "model")) > 2 * price(P(None, "model"), P())


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_no_sharded_axis_is_tiled(axis_type):
    def head(w, x):
        return jax.nn.logsumexp(x @ w, axis=-1).mean()

    args = placed(mesh_of(axis_type), (normal(8, 512), normal(16, 48, 8)), (P(), P(BOTH)))
    assert {way.length for group in block_of(head, *args).groups.values() for way in group.ways} == {48}
    plan = remat.plan(head, *args, budget=0.4)
    ours = compiled_gradient(plan.apply(head), *args)
    assert ours.memory_analysis().temp_size_in_bytes <= plan.budget_bytes
    assert "all-gather" not in ours.as_text()
    assert_trees_close(ours(*args), jax.jit(jax.value_and_grad(head))(*args))


def test_a_changed_constraint_is_another_program():
    mesh = mesh_of(AUTO)

    def constrained(spec):
        return lambda ws, x: chain(ws, jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec)))

    args = placed(mesh, chain_args(1), (P(), P()))
    plan = remat.plan(constrained(P(BOTH)), *args, budget=1.0)
    with pytest.raises(ValueError, match="different function"):
        plan.apply(constrained(P("data")))(*args)


def test_the_example_matches_one_device(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sharded_step.py"))["main"](steps=2)
    assert "equal" in capsys.readouterr().out
