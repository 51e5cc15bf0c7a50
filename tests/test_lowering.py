"""What reaches a GPU's compiler. This needs no CUDA plugin."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

import remat
from remat.planner.trace.program import Program
from remat.planner.verify.hints import proved
from remat.planner.verify.measuring import GradientStep

ARGS = [jax.ShapeDtypeStruct((16, 16), "f")] * 4, jax.ShapeDtypeStruct((1024, 16), "f")

# A `case` with a second branch, and its index. A choice of platform leaves cases too, but of one branch or on
# a constant, and XLA removes those.
BRANCHING = re.compile(r'^( *)\S.*"stablehlo.case"\((\S+)\) \(\{\n(?:\1 .*\n)*\1\}, \{$', re.MULTILINE)


def layer(w, x):
    return x + jnp.sin(jnp.tanh(x @ w) @ w)


def stack(layer):
    def loss(ws, x):
        for w in ws:
            x = layer(w, x)
        return x.sum()

    return loss


@dataclasses.dataclass
class Lowering:
    barriers: int
    fences: int
    conditionals: int

    @classmethod
    def of(cls, loss, platform="cuda"):
        text = jax.export.export(jax.jit(jax.value_and_grad(loss)), platforms=[platform])(*ARGS).mlir_module()
        return cls(
            barriers=text.count("stablehlo.optimization_barrier"),
            fences=len(re.findall(r"optimization_barrier %\S+ : tensor<i1>", text)),
            conditionals=sum(not index.startswith("%c") for _, index in BRANCHING.findall(text)),
        )


@pytest.mark.parametrize("policy", ["nothing", "dots"])
def test_regions_lower_as_jax_checkpoint_does(policy):
    ours = remat.checkpoint(layer, policy=getattr(remat.policies, f"save_{policy}"))
    theirs = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, f"{policy}_saveable"))
    lowering = Lowering.of(stack(ours))
    assert (lowering.fences, lowering.conditionals) == (0, 0)
    assert 0 < lowering.barriers <= Lowering.of(stack(theirs)).barriers


def test_a_plan_that_is_fenced_on_cpu_has_no_fence():
    plan = remat.plan(stack(layer), *ARGS, budget=0.8, tile=False)
    evaluate = proved(
        GradientStep.of(Program(stack(layer), ARGS, None), 0), dataclasses.replace(plan.layout, fence=True)
    )
    on_cpu, on_gpu = (
        Lowering.of(lambda ws, x: evaluate(*ws, x)[0], platform) for platform in ("cpu", "cuda")
    )
    assert min(on_cpu.fences, on_cpu.conditionals, on_gpu.barriers) > 0
    assert (on_gpu.fences, on_gpu.conditionals) == (0, 0)


def scanned(checkpoints):
    def loss(ws, x):
        return remat.scan(lambda x, _: (layer(ws[0], x), None), x, length=64, checkpoints=checkpoints)[
            0
        ].sum()

    return loss


def bounded(ws, x):
    step = jax.tree_util.Partial(layer, ws[0])
    return remat.while_loop(lambda x: x.max() > 0.1, step, x, max_steps=64, throw=False).sum()


@pytest.mark.parametrize(
    "loss",
    [
        scanned(None),
        scanned(3),
        bounded,
        remat.chunked(stack(layer), size=100, in_axes=(None, 0), reduce="sum"),
    ],
    ids=["nested scan", "binomial scan", "while_loop", "chunked"],
)
def test_loops_have_no_fence(loss):
    assert Lowering.of(loss).fences == 0
