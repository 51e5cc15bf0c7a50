"""What can be checked for a GPU without one, and then what needs one."""

import dataclasses
import importlib.metadata
import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import remat
from tests.helpers import MIB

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


def test_auto_has_no_fence():
    lowering = Lowering.of(remat.auto(stack(layer), budget=0.8, tile=False))
    assert lowering.barriers > 0
    assert (lowering.fences, lowering.conditionals) == (0, 0)


def test_a_plan_that_is_fenced_on_cpu_has_no_fence():
    plan = remat.plan(stack(layer), *ARGS, budget=0.8, tile=False)
    fenced = dataclasses.replace(plan, layout=dataclasses.replace(plan.layout, fence=True))
    on_cpu, on_gpu = (Lowering.of(fenced.apply(stack(layer)), platform) for platform in ("cpu", "cuda"))
    assert min(on_cpu.fences, on_cpu.conditionals) > 0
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


# The allocator's peak cannot be reset, so each step gets a process. Autotuning's scratch would count too.
STEP = """
import json, sys
import jax, jax.numpy as jnp, numpy as np
import remat
from tests.test_gpu import layer, stack

loss, options = stack(layer), json.loads(sys.argv[1])
rng = np.random.default_rng(0)
ws = list(rng.standard_normal((24, 256, 256), np.float32) / 16)
args = jax.device_put((ws, rng.standard_normal((2**16, 256), np.float32)))
plan = remat.plan(loss, *args, **options)
step = jax.jit(jax.value_and_grad(plan.apply(loss)))
before = jax.devices()[0].memory_stats()["bytes_in_use"]
_, gradients = jax.block_until_ready(step(*args))
peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"] - before - sum(g.nbytes for g in gradients)
expected = jax.jit(jax.grad(loss))(*args)
error = max(float(abs(a - b).max() / abs(b).max()) for a, b in zip(gradients, expected))
print(json.dumps({"peak": peak, "budget": plan.budget_bytes, "error": error}))
"""


def on_gpu(code, *arguments):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    settings = {"JAX_PLATFORMS": "cuda,cpu", "JAX_DEFAULT_MATMUL_PRECISION": "highest", "XLA_FLAGS": flags}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


@pytest.fixture(scope="module")
def _gpu():
    if not any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")):
        pytest.skip("JAX's CUDA plugin is not installed")
    if on_gpu("import jax; jax.devices('cuda')").returncode:
        pytest.skip("JAX finds no GPU")


@pytest.mark.gpu
@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize(
    "options", [{"budget": 0.5}, {"budget": 0.25}, {"budget": 0.25, "offload": True}], ids=str
)
def test_the_allocators_peak_is_within_the_budget(options):
    run = on_gpu(STEP, json.dumps(options | {"tile": False}))
    assert run.returncode == 0, run.stderr
    seen = json.loads(run.stdout.splitlines()[-1])
    assert 0 < seen["peak"] <= seen["budget"] + 4 * MIB  # the allocator rounds each buffer up
    assert seen["error"] < 1e-4
