"""Plans on a real GPU: equal gradients, and budgets against the allocator's own peak."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from remat.targets.chips import name_of
from tests.helpers import MIB

GIB = 2**30


def on_gpu(*arguments, **variables):
    settings = {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9", **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | settings, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def gpu():
    """Its kind, and the bytes that its allocator offers."""
    script = (
        "import jax, json; gpu = jax.devices('cuda')[0];"
        "print(json.dumps([gpu.device_kind, gpu.memory_stats()['bytes_limit']]))"
    )
    if (found := on_gpu("-c", script)).returncode:
        pytest.skip("JAX finds no GPU")
    return json.loads(found.stdout.splitlines()[-1])


def planned_and_run(problem, folder, options, **variables):
    for step in (
        ["plan", problem, folder / "plan.json", json.dumps(options)],
        ["run", problem, folder / "plan.json"],
    ):
        done = on_gpu("-m", "tests.gpu.steps", *step, **variables)
        assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    print(problem, options, seen)
    assert seen["compiled"] <= seen["budget"]
    # The allocator rounds each buffer up. Its peak cannot be reset, so it may still be the autotuner's.
    assert 0 < seen["peak"] <= max(seen["budget"] + 16 * MIB, seen["earlier"])
    return seen


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        ("unrolled", {"budget": 0.5, "tile": False}),
        ("unrolled", {"budget": 0.15}),
        ("scanned", {"budget": 0.1, "tile": False, "offload": True}),
    ],
    ids=str,
)
def test_the_allocators_peak_is_within_the_budget(gpu, problem, options, tmp_path):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    seen = planned_and_run(
        problem, tmp_path, options, XLA_FLAGS=flags, JAX_DEFAULT_MATMUL_PRECISION="highest"
    )
    assert seen["earlier"] < seen["peak"]
    assert max(seen["loss_error"], seen["gradient_error"]) < 1e-4


def test_a_step_of_llama_3_8b_runs_as_planned(gpu, tmp_path):
    """Planned with `device=` if remat knows the card, and compared with `jax.checkpoint` in bfloat16."""
    kind, memory_bytes = gpu
    if memory_bytes < 12 * GIB:
        pytest.skip("even a few layers need 12 GiB")
    sizes = {"tokens": 8192} if memory_bytes > 60 * GIB else {"tokens": 2048, "layers": 8}
    options = {"budget": f"{sizes['tokens'] // 1024}GiB", "device": name_of(kind)}
    seen = planned_and_run(f"llama{json.dumps(sizes)}", tmp_path, options)
    assert seen["loss_error"] < 1e-2
    assert seen["gradient_error"] < 0.1
