"""How a graph is cut and priced. Nothing here compiles."""

import jax
import pytest

from benchmarks.models import Gpt
from remat.planner.options import chains
from remat.planner.options.cuts import segment_bounds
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
