"""Canaries: XLA's errors, logs, events and options, and its plugins."""

import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

from remat.compat.compiler import (
    QUICK_ON_CPU,
    compilations,
    effective_flags,
    out_of_memory,
    stated_memory_bytes,
    without_complaints,
    without_rematerialization,
)

X = np.ones((64, 64), "float32")


def lowered():
    return jax.jit(lambda x: jnp.sin(x @ x) @ x).lower(X)


def test_running_out_of_memory_is_recognised():
    with pytest.raises(jax.errors.JaxRuntimeError) as failure:
        jax.jit(lambda: jnp.zeros((2**24 + 1, 2**24 + 1), "int8"))().block_until_ready()
    assert out_of_memory(failure.value)


def test_a_complaint_in_the_log_is_recognised(capfd, tmp_path):
    (tmp_path / "file").touch()
    options = {"xla_dump_to": str(tmp_path / "file" / "folder")}
    lowered().compile(options)
    assert "folder" in capfd.readouterr().err
    with without_complaints():
        lowered().compile(options)
    assert capfd.readouterr().err == ""


def test_a_compilation_is_announced_with_its_name():
    with compilations() as names:
        lowered().compile()
    assert names == ["jit(<lambda>)"]


def test_the_compiler_takes_our_options_and_they_change_no_figure():
    choices = {"xla_backend_optimization_level": 3}, QUICK_ON_CPU, without_rematerialization({})
    assert len({lowered().compile(each).memory_analysis().temp_size_in_bytes for each in choices}) == 1
    assert without_rematerialization({"xla_disable_hlo_passes": "cse"}) == {
        "xla_disable_hlo_passes": "cse,rematerialization"
    }


def test_the_flags_can_be_read_without_changing_them():
    assert effective_flags() == effective_flags() != b""


def test_a_cpu_states_no_memory():
    assert stated_memory_bytes(jax.devices()[0]) is None


def test_a_missing_cuda_plugin_is_not_implemented():
    if importlib.metadata.entry_points(group="jax_plugins"):
        pytest.skip("A plugin is installed.")
    with pytest.raises(NotImplementedError):
        topologies.get_topology_desc("card", "cuda", target_config="", topology="1x1x1")
