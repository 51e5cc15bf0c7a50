"""How a graph is cut and priced. Nothing here compiles."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from benchmarks.models import Gpt
from remat.planner.options import chains
from remat.planner.options.cuts import segment_bounds
from remat.planner.options.masks import hidden_cost
from remat.planner.options.replays import replay_of
from remat.planner.trace.program import Program
from remat.planner.verify.measuring import GradientStep
from remat.targets.chips import hardware_of


def block_of(model):
    program = Program(model.loss(), jax.eval_shape(model.args), None)
    return GradientStep.of(program, 0).block(tile=False)


def test_a_transformer_is_cut_on_its_residual_stream():
    block = block_of(Gpt(blocks=3))
    bounds = segment_bounds(block)
    matmuls = [sum(op.name == "dot_general" for op in block.graph.ops[start:stop]) for start, stop in bounds]
    assert matmuls == [6, 2, 6, 2, 6, 2, 1]


def test_repeated_layers_are_solved_once(monkeypatch):
    solved, solve = [], chains.segment_options
    monkeypatch.setattr(chains, "segment_options", lambda *args, **kw: solved.append(1) or solve(*args, **kw))
    chain = chains.ChainBuilder(hardware_of("cpu")).chain(block_of(Gpt(blocks=8)))
    assert len(chain.links) == 17
    assert len(solved) == 4  # the embedding with the first attention, attention, the MLP and the head


@pytest.mark.parametrize("kind", ["TPU v5 lite", "NVIDIA H100 80GB HBM3", "a device of tomorrow"])
def test_accelerators_price_bytes_higher_than_a_cpu(kind):
    assert hardware_of(kind).flops_per_byte > 20 * hardware_of("cpu").flops_per_byte


def test_a_trip_replays_only_what_its_residuals_need():
    def loss(w, xs):
        def trip(total, x):
            return total + lax.cond(x[0, 0] > 0, lambda: jnp.exp(x @ w) @ w.T, lambda: x), None

        return lax.scan(trip, xs[0], xs)[0].sum()

    program = Program(loss, (jnp.ones((4, 8)), jnp.ones((3, 2, 4))), None)
    block = GradientStep.of(program, 0).block(tile=False)
    (body,) = block.bodies([op.name for op in block.graph.ops].index("scan"))
    replay = replay_of(body, lambda _, op: op.name == "dot_general")
    assert replay.cost == 1
    _, total, x = body.graph.inputs
    assert (total in replay.reads, x in replay.reads) == (False, True)


@jax.custom_jvp
def lending(x, twin):
    return x


lending.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@pytest.mark.parametrize(
    ("trip", "stacks"),
    [
        (lambda c, x: (c + x, jnp.exp(c)), 1),
        (lambda c, x: (c, jnp.exp(2 * x)), 1),
        (lambda c, x: (c + 1, jnp.exp(lending(c, x))), 1),
        (lambda c, x: (c + x, c * x), 2),
    ],
)
def test_a_scan_is_charged_only_for_the_xs_that_its_backward_pass_reads(trip, stacks):
    def loss(w):
        return sum(each.sum() for each in lax.scan(trip, 3 * w[0], 2 * w)[::-1])

    w = jnp.ones((16, 1024))
    block = GradientStep.of(Program(loss, (w,), None), 0).block(tile=False)
    index, builder = (
        [op.name for op in block.graph.ops].index("scan"),
        chains.ChainBuilder(hardware_of("cpu")),
    )
    options = builder._body_options(block, index, shared=())
    kept = {o.choice.checkpoints: o.kept_bytes / w.nbytes for o in reversed(list(options))}
    assert kept[None] == kept[16] == stacks


@pytest.mark.parametrize(
    ("mask", "hides"),
    [
        (lambda n, data: n[:, None] >= n, True),
        (lambda n, data: (abs(n[:, None] - n) < 64) & (data[:, None] == data), True),
        (lambda n, data: n[:, None] != n, False),
        (lambda n, data: data[:, None] >= data, False),
    ],
)
def test_only_a_banded_mask_is_expected_to_hide_tiles(mask, hides):
    def loss(x, data):
        return jnp.sin(jax.nn.softmax(jnp.where(mask(jnp.arange(len(x)), data), x @ x.T, -1e9)) @ x).sum()

    program = Program(loss, (jnp.ones((1024, 8)), jnp.ones(1024, int)), None)
    assert bool(hidden_cost(GradientStep.of(program, 0).block(tile=True), hardware_of("cpu"))) == hides
