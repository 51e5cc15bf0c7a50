"""The CPU runs transfers but gains nothing by them, so gradients are checked here, and bytes in tests/tpu."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import remat
from remat.planner.options.chains import ChainBuilder
from remat.planner.solver.steps import Layout, Span
from remat.planner.trace.program import Program
from remat.planner.verify.measuring import GradientStep
from remat.targets.chips import hardware_of
from tests.helpers import assert_trees_close

ARGS = jax.random.normal(jax.random.key(0), (3, 8, 8)), jax.random.normal(jax.random.key(1), (64, 8))


def layer(x, w):
    return x + jnp.tanh(x @ w) @ w.T / 8


def unrolled(ws, x):
    for w in ws:
        x = layer(x, w)
    return jnp.mean(x**2)


def scanned(ws, x):
    return jnp.mean(jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0] ** 2)


@pytest.mark.parametrize("loss", [unrolled, scanned])
def test_offloading_keeps_the_gradients(loss):
    whole = GradientStep.of(Program(loss, ARGS, None), 0)
    cheap_transfers = dataclasses.replace(hardware_of("cpu"), flops_per_host_byte=1)
    chain = ChainBuilder(cheap_transfers, offload=True).chain(whole.block(tile=False))
    leanest = (min(link.options, key=lambda option: option.kept_bytes) for link in chain.links)
    steps = tuple(Span(link.start, link.stop, o.choice) for link, o in zip(chain.links, leanest, strict=True))
    evaluate = whole.planned(Layout(steps, fence=False))
    step = jax.jit(jax.grad(lambda *args: evaluate(*args)[0]))
    assert "<host>" in str(step.trace(*ARGS).jaxpr)
    assert_trees_close(step(*ARGS), jax.jit(jax.grad(loss))(*ARGS))


def test_a_cpu_has_no_host_to_offload_to():
    with pytest.raises(ValueError, match="place the arguments on a GPU or TPU"):
        remat.plan(unrolled, *ARGS, budget=0.5, offload=True)
