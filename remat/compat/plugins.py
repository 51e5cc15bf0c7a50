"""Making the CUDA and TPU compilers describe devices that are not there.

Both expect to find their hardware when they load, and are told otherwise by environment variables that last
for that call only. This holds for the plugins of jax 0.12, and goes when JAX offers such devices by name.
`tests/cuda` and `tests/tpu` check it against the compilers themselves.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import jax
from jax.experimental import topologies

from remat._types import Shape

# The CUDA plugin checks its libraries' versions through the driver, and without one it does not register.
_WITHOUT_A_GPU = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

# libtpu's questions about its own machine. The answers have no bearing on the slice that it compiles for.
_WITHOUT_A_TPU = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # its lock file guards chips, and would keep out a second process
}

_ROOT = Path("/")
_GOOGLE_PCI_VENDOR = "0x1ae0"


@dataclass(frozen=True)
class GpuCard:
    """What XLA needs to know about a card besides its memory. A core is a streaming multiprocessor."""

    compute_capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    l2_cache_bytes: int
    clock_ghz: float

    def target_config(self, kind: str, memory_bytes: int, memory_gb_per_s: float) -> str:
        """The card as XLA's GpuTargetConfigProto, in text form."""
        major, minor = self.compute_capability
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"  # sm_90a and sm_100a, as on real cards
        shared_bytes = 1024 * self.shared_kib_per_core
        return f"""
            platform_name: "CUDA"
            device_description_str: "{kind}"
            gpu_device_info {{
              cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
              device_memory_size: {memory_bytes}
              memory_bandwidth: {round(memory_gb_per_s * 10**9)}
              l2_cache_size: {self.l2_cache_bytes}
              core_count: {self.cores}
              fpus_per_core: {self.fpus_per_core}
              clock_rate_ghz: {self.clock_ghz}
              threads_per_core_limit: {self.threads_per_core}
              shared_memory_per_core: {shared_bytes}
              shared_memory_per_block_optin: {shared_bytes - 1024}
              shared_memory_per_block: 49152
              threads_per_warp: 32
              threads_per_block_limit: 1024
              registers_per_block_limit: 65536
              registers_per_core_limit: 65536
              block_dim_limit_x: 2147483647
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
              driver_version: "13.0.0"
              runtime_version: "13.2.0"
              compile_time_toolkit_version: "13.2.0"
              dnn_version: "9.23.0"
            }}
        """


def describe_gpus(name: str, target_config: str, hosts: int, gpus_per_host: int) -> list[jax.Device]:
    options = {"target_config": target_config, "topology": f"1x{hosts}x{gpus_per_host}"}
    # The error means that JAX has no CUDA plugin registered. It tries once, which fails without a usable GPU.
    with suppress(NotImplementedError), _defaults({} if _has_gpu() else _WITHOUT_A_GPU):
        return list(topologies.get_topology_desc(name, "cuda", **options).devices)
    entries = importlib.metadata.entry_points(group="jax_plugins")
    if not (plugins := [entry.value for entry in entries if entry.name.startswith("xla_cuda")]):
        raise ImportError(
            f'Compiling for {name!r} needs the CUDA compiler, though no GPU: pip install "jax[cuda13]"'
        )
    # JAX settles on its backends first, or it would try to start the GPU that the plugin just refused.
    jax.devices()
    with _defaults(_WITHOUT_A_GPU):
        importlib.import_module(max(plugins)).initialize()
    return list(topologies.get_topology_desc(name, "cuda", **options).devices)


def describe_tpus(
    name: str, generation: str, chip_config: str, shape: Shape, wraps: tuple[bool, ...]
) -> list[jax.Device]:
    if not (os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", "")) or importlib.util.find_spec("libtpu")):
        raise ImportError(
            f'Compiling for {name!r} needs the TPU compiler, though no TPU: pip install "jax[tpu]"'
        )
    if not (attached := _has_tpu()):
        # This one stays, since JAX calls libtpu again when it starts its backends. Importing JAX on such
        # a machine sets it too, so child processes see nothing new.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    # libtpu reads its settings once in a process, so made-up ones would also reach a real TPU.
    with _defaults({} if attached else _WITHOUT_A_TPU):
        topology = topologies.get_topology_desc(
            f"{generation}:{'x'.join(map(str, shape))}",
            "tpu",
            chip_config_name=chip_config,
            chips_per_host_bounds=(1, 1, 1) if math.prod(shape) == 1 else (2, 2, 1),
            num_slices=1,
            wrap=wraps,
        )
    return list(topology.devices)


def _has_gpu() -> bool:
    """Whether NVIDIA's driver shows a card, directly or in WSL. Asking JAX would start its backends."""
    return any((_ROOT / "dev" / file).exists() for file in ("nvidia0", "nvidiactl", "dxg"))


def _has_tpu() -> bool:
    """Other chips use the same device files, and any VM on Google's cloud has PCI devices of Google's."""
    files = [*_ROOT.glob("dev/accel[0-9]*"), *_ROOT.glob("dev/vfio/[0-9]*")]
    vendors = (file.read_text().strip() for file in _ROOT.glob("sys/bus/pci/devices/*/vendor"))
    return bool(files) and _GOOGLE_PCI_VENDOR in vendors


@contextmanager
def _defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Set, for a while, the environment variables that the user has not."""
    added = {key: value for key, value in variables.items() if key not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for key in added:
            os.environ.pop(key, None)
