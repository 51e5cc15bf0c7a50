"""Canary: a device states its memory under the name that we read. The CPU states none."""

import remat
from remat.compat.compiler import stated_memory_bytes
from remat.targets.chips import memory_bytes_of


def test_a_compile_only_gpu_states_its_memory():
    (gpu,) = remat.devices("h100")
    assert stated_memory_bytes(gpu) == memory_bytes_of(gpu.device_kind)
