"""Nests as users reach them, through a budget."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import remat
from remat.planner.emit.scans import hoistable
from remat.planner.options.chains import ChainBuilder
from remat.planner.search.proposals import lowest
from remat.planner.solver.steps import Choice, Layout, spans_of
from remat.planner.trace.program import Program
from remat.planner.verify.hints import proved
from remat.planner.verify.measuring import GradientStep
from remat.targets.chips import hardware_of
from tests.helpers import assert_trees_close, compiled_gradient, temp_bytes
from tests.planner.tiling.harness import compiled, normal

pytestmark = pytest.mark.slow

WEIGHTS, ROWS = [normal(8, 64) / 8, normal(64, 8).T / 8], normal(2048, 8)


def network(ws, x):
    for w in ws:
        x = x + jnp.tanh(x @ w) @ w.T
    return (x**2).mean()


def with_metric(ws, x):
    return network(ws, x), jnp.sin(x @ ws[0]).sum()


def test_gradients_are_accumulated_with_no_replay(tmp_path):
    remat.plan(network, WEIGHTS, ROWS, budget=0.06).save(tmp_path / "plan.json")
    plan = remat.Plan.load(tmp_path / "plan.json")
    ours, plain = (compiled_gradient(f, WEIGHTS, ROWS) for f in (plan.apply(network), network))
    assert ours.memory_analysis().temp_size_in_bytes <= 0.06 * plain.memory_analysis().temp_size_in_bytes
    assert_trees_close(ours(WEIGHTS, ROWS), plain(WEIGHTS, ROWS))
    assert ours.as_text().count(" while(") == 1
    assert re.search(r"float32\[2048,64\] in \d+ tiles along axis 0", str(plan))


def test_an_accumulating_loop_has_every_derivative():
    lean = remat.auto(with_metric, budget=0.06, has_aux=True)
    assert any(span.choice.with_gradient for span in spans_of(*lean.plan_for(WEIGHTS, ROWS).layout.steps))

    def derivatives(fun):
        def of(ws):
            loss, metric = (lambda ws, n=n: fun(ws, ROWS)[n] for n in range(2))
            return jax.jvp(jax.grad(loss), (ws,), (ws,)), jax.jvp(metric, (ws,), (ws,))

        return compiled(of, WEIGHTS)(WEIGHTS)

    assert_trees_close(derivatives(lean), derivatives(with_metric), 1e-4)


def test_a_plan_names_its_passes():
    def normalised(ws, x):
        h = jnp.sort(jnp.tanh(x @ ws[0]), 1)
        return jnp.sin(h - h.mean(0)).sum()

    assert "along axis 0, in 2 passes" in str(remat.plan(normalised, WEIGHTS, ROWS, budget=0.1))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_each_device_loops_over_its_own_rows(axis_type):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    args = jax.device_put((WEIGHTS, ROWS), (jax.NamedSharding(mesh, P()), jax.NamedSharding(mesh, P("data"))))
    plan = remat.plan(network, *args, budget=0.2)
    ours = compiled_gradient(plan.apply(network), *args)
    assert ours.memory_analysis().temp_size_in_bytes <= 0.2 * temp_bytes(network, *args)
    assert dict(plan.collectives).keys() == {"all-reduce"}
    assert "all-reduce" not in ours.as_text().split("\nENTRY ")[0]
    assert_trees_close(ours(*args), jax.jit(jax.value_and_grad(network))(*args))


def test_a_long_context_plan_runs_with_its_layer_inputs_on_the_host():
    def layer(x, p):
        q, k, v = ((x @ w).reshape(1, len(x), -1, 4) for w in (p[:, :8], p[:, 8:12], p[:, 12:16]))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return x + jax.nn.silu(x @ p) @ p.T / 8, None

    def loss(layers, x):
        return jax.nn.logsumexp(lax.scan(layer, x, layers)[0] @ layers[0], 1).mean()

    args = normal(3, 8, 64) / 4, normal(512, 8)
    step = GradientStep.of(Program(loss, args, None), 0)
    block, cheap = step.block(True, 2**14), dataclasses.replace(hardware_of("cpu"), flops_per_host_byte=1)
    assert any("and each in" in line.detail for line in block.lines)
    evaluate = proved(
        step, Layout(lowest(ChainBuilder(cheap, offload=True).chain(block)).steps, False, True, 2**14)
    )
    ours = jax.jit(jax.value_and_grad(lambda *args: evaluate(*args)[0]))
    assert "f32<host>[3,512,8]" in str(ours.trace(*args).jaxpr)
    assert_trees_close(ours(*args), jax.jit(jax.value_and_grad(loss))(*args), 1e-4)


def test_a_causal_mask_is_skipped_even_where_one_loop_would_fit():
    def loss(qkv):
        q, k, v = qkv
        scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T, -1e9)
        return jnp.cumsum(jax.nn.softmax(scores) @ v, 0).std()

    qkv = normal(2048, 32) / 4, normal(32, 2048).T / 4, jnp.cos(normal(2048, 32))
    plan = remat.plan(loss, qkv, budget=0.4)
    assert "in 8 tiles along axis 0, and each in 8 tiles along axis 1" in " ".join(str(plan).split())
    assert plan.estimated_extra_time < 0
    ours = compiled_gradient(plan.apply(loss), qkv)
    assert " conditional(" in ours.as_text()
    assert ours.memory_analysis().temp_size_in_bytes <= 0.4 * temp_bytes(loss, qkv)
    assert_trees_close(ours(qkv), jax.jit(jax.value_and_grad(loss))(qkv), 1e-4)


def test_tiles_that_are_the_same_on_each_trip_are_not_made_once_and_kept():
    def loss(x, y):
        costs = jnp.sqrt(((x[:, None] - y) ** 2).sum(-1) + 0.01)

        def step(_, g):
            return -jax.nn.logsumexp(-jax.nn.logsumexp(g - costs, 1, keepdims=True) - costs, 0)

        return (lax.fori_loop(0, 4, step, jnp.zeros(len(y))) ** 2).mean()

    args = normal(512, 2), jnp.cos(normal(768, 2))
    plan = remat.plan(loss, *args, budget="1MiB")  # The costs alone take 1.5 MiB.
    (outer,) = (span.choice for span in spans_of(*plan.layout.steps) if span.choice.bodies)
    assert outer.checkpoints is None
    ours = compiled_gradient(plan.apply(loss), *args)
    assert ours.memory_analysis().temp_size_in_bytes <= 2**20
    assert_trees_close(ours(*args), jax.jit(jax.value_and_grad(loss))(*args), 1e-4)
    along = (
        jax.jit(lambda x, f=f: jax.jvp(jax.grad(f), (x, args[1]), args)) for f in (plan.apply(loss), loss)
    )
    assert_trees_close(*(each(args[0]) for each in along), 1e-3)


def test_strips_that_are_not_replayed_hold_their_keys_once_and_gain_from_the_fence():
    def loss(ws, x):
        for w in ws:
            scores = jnp.where(jnp.tri(len(x), dtype=bool), (x @ w) @ jnp.sin(x).T, -1e9)
            x = x + jax.nn.softmax(scores) @ jnp.cos(x)
        return jnp.cumsum(x, 0).std()

    def lean(step, outermost=True):
        if not (bodies := step.choice.bodies):
            return step
        inner = tuple(tuple(lean(each, False) for each in spans_of(*body)) for body in bodies)
        is_replayed = not outermost and len(bodies) == 1  # a scan, and no cond
        return dataclasses.replace(step, choice=Choice(bodies=inner, checkpoints=8 if is_replayed else None))

    ws, x = [normal(8, 8) / 8] * 4, normal(1024, 8)
    step, limit = GradientStep.of(Program(loss, (ws, x), None), 0), 2**19
    block = step.block(True, limit)
    plain = ChainBuilder(hardware_of("cpu")).chain(block).unplanned().steps
    loops = [n for n, op in enumerate(block.graph.ops) if op.name == "scan"]
    assert not any(hoistable(block, n) for n in loops)
    unfenced, fenced = (
        proved(step, Layout(tuple(map(lean, plain)), each, True, limit)) for each in (False, True)
    )
    assert step.measure(fenced).temp_bytes < step.measure(unfenced).temp_bytes
    gradient = jax.jit(jax.grad(lambda ws: fenced(*ws, x)[0]))(ws)
    assert_trees_close(gradient, jax.jit(jax.grad(loss))(ws, x), 1e-4)
