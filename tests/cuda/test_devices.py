"""`devices` with the real CUDA compiler, which needs `jax[cuda13]` but no GPU."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from remat.targets.chips import name_of
from remat.targets.topologies import devices

pytestmark = pytest.mark.skipif(
    not any("cuda" in entry.name for entry in importlib.metadata.entry_points(group="jax_plugins")),
    reason="needs the CUDA plugin",
)

ROWS, WIDTH = 128, 256


def compiled_gradient(gpus):
    """With `ROWS` rows of the batch on each device."""
    mesh = jax.make_mesh((len(gpus),), ("data",), (AxisType.Auto,), devices=gpus)
    w, x = (
        jax.ShapeDtypeStruct((rows, WIDTH), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for rows, spec in [(WIDTH, jax.P()), (ROWS * len(gpus), jax.P("data"))]
    )
    return jax.jit(jax.grad(lambda w, x: jnp.sum(jax.nn.softmax(x @ w) ** 2))).lower(w, x).compile()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a100-40gb", "NVIDIA A100-SXM4-40GB"),
        ("a100-80gb", "NVIDIA A100-SXM4-80GB"),
        ("h100", "NVIDIA H100 80GB HBM3"),
        ("h200", "NVIDIA H200"),
        ("b200", "NVIDIA B200"),
        ("l4", "NVIDIA L4"),
    ],
)
def test_every_gpu_compiles_a_gradient(name, kind):
    [gpu] = devices(name)
    assert (gpu.platform, gpu.device_kind, name_of(gpu.device_kind)) == ("gpu", kind, name)
    assert compiled_gradient([gpu]).memory_analysis().temp_size_in_bytes > 0


@pytest.mark.parametrize("count", [2, 3, 8, 16])
def test_a_sharded_gradient_has_a_collective(count):
    compiled = compiled_gradient(devices("h100", count))
    assert "all-reduce" in compiled.as_text()
    assert compiled.memory_analysis().argument_size_in_bytes == 2 * (WIDTH + ROWS) * WIDTH


@pytest.mark.parametrize("count", [1, 12, 64])
def test_gpus_come_eight_to_a_host(count):
    assert [gpu.process_index for gpu in devices("b200", count)] == [index // 8 for index in range(count)]


def test_equal_calls_give_equal_meshes():
    first, second, other = (jax.make_mesh((2,), ("x",), devices=devices(n, 2)) for n in ("l4", "L4", "h100"))
    assert first == second != other


def run_fresh(first_lines, **variables):
    """What a new process logs, as it runs `first_lines`, computes on its own device and compiles for GPUs."""
    script = f"""
import os
import jax, jax.numpy as jnp
from remat.targets.topologies import devices
variables = sorted(key for key in os.environ if key.startswith("JAX_"))
{first_lines}
assert jax.jit(jnp.sum)(jnp.ones(3)) == 3
mesh = jax.sharding.Mesh(devices("h100", 2), ("data",))
x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("data")))
assert "all-reduce" in jax.jit(jnp.sum).lower(x).compile().as_text()
assert sorted(key for key in os.environ if key.startswith("JAX_")) == variables
"""
    env = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")} | variables
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], env=env, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_script_needs_no_variables_and_logs_nothing():
    # JAX refuses this setting once a backend has started.
    assert run_fresh('devices("h100"); jax.config.update("jax_num_cpu_devices", 3)') == ""


def test_a_script_may_compute_first():
    run_fresh("jnp.ones(3)")


def test_a_script_that_asks_for_the_cpu_may_compute_first_and_logs_nothing():
    assert run_fresh("jnp.ones(3)", JAX_PLATFORMS="cpu") == ""
