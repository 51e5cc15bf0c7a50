"""Devices that are not there: programs compile for them with the real compiler, but cannot run.

JAX makes such devices from a description, which it calls a topology. For a GPU that is the card's
figures and a number of hosts; for a TPU it is the shape of a slice. Both compilers expect to find their
hardware when they load, and are told otherwise by environment variables that last for that call only.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import itertools
import math
import numbers
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
from jax.experimental import topologies

from remat.targets.chips import CHIPS, Chip

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Gpu:
    """What XLA needs to know about a card besides its memory. A core is a streaming multiprocessor."""

    compute_capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    l2_cache_bytes: int
    clock_ghz: float


@dataclass(frozen=True)
class _Tpu:
    generation: str  # as libtpu spells it
    chip_config: str  # "megacore" makes one device of a chip's two cores, as Cloud TPU does
    dimensions: int
    pod_chips: int


_GPUS = {
    "a100-40gb": _Gpu((8, 0), 108, 64, 2048, 164, 40 * 2**20, 1.41),
    "a100-80gb": _Gpu((8, 0), 108, 64, 2048, 164, 40 * 2**20, 1.41),
    "h100": _Gpu((9, 0), 132, 128, 2048, 228, 50 * 2**20, 1.98),
    "h200": _Gpu((9, 0), 132, 128, 2048, 228, 60 * 2**20, 1.98),
    "b200": _Gpu((10, 0), 148, 128, 2048, 228, 132_644_864, 1.965),
    "l4": _Gpu((8, 9), 58, 128, 1536, 100, 48 * 2**20, 2.04),
}
_TPUS = {
    "v4": _Tpu("v4", "megacore", dimensions=3, pod_chips=4096),
    "v5e": _Tpu("v5e", "default", dimensions=2, pod_chips=256),
    "v5p": _Tpu("v5", "megacore", dimensions=3, pod_chips=8960),
    "v6e": _Tpu("v6e", "default", dimensions=2, pod_chips=256),
}
_CHIPS = {chip.name: chip for chip in CHIPS if chip.name}

_GPUS_PER_HOST = 8

# By a slice's number of dimensions. Larger slices in three dimensions are built from 4x4x4 cubes.
_SLICES: dict[int, tuple[_Shape, ...]] = {
    2: ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)),
    3: ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)),
}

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

# Guards the environment, and keeps two threads from making unequal devices.
_lock = threading.Lock()


def devices(name: str, count: int = 1) -> list[jax.Device]:
    """Devices to compile and plan for, with no hardware present. Nothing can run on them.

    Put them in a mesh, and give its shardings to `jax.ShapeDtypeStruct` arguments:

    >>> mesh = jax.make_mesh((8,), ("data",), devices=devices("h100", 8))  # doctest: +SKIP
    >>> rows = jax.NamedSharding(mesh, jax.P("data"))  # doctest: +SKIP
    >>> batch = jax.ShapeDtypeStruct((64, 8192), "int32", sharding=rows)  # doctest: +SKIP

    Only the compiler must be installed: `jax[cuda13]` for GPUs, `jax[tpu]` for TPUs. On a machine with no
    GPU, call this before computing anything with JAX, or set `JAX_PLATFORMS=cpu`. Otherwise JAX logs an
    error about its CUDA plugin, and the devices work for all but programs that use `custom_partitioning`.

    Args:
        name: "a100-40gb", "a100-80gb", "h100", "h200", "b200" or "l4" for a GPU (the SXM card, where there
            are several), and "v4", "v5e", "v5p" or "v6e" for a TPU. Case does not matter.
        count: How many devices. GPUs come eight to a host. TPUs come one device to a chip, from the
            smallest slice that has enough. `jax.make_mesh` needs TPUs that form a box, as any power of
            two does; `jax.sharding.Mesh` takes any count.

    Returns:
        A list of `count` devices. The same arguments give the same devices.

    Raises:
        ValueError: The name is not known, or there cannot be `count` such devices.
        ImportError: The compiler is not installed.
    """
    name, count = _checked_name(name), _checked_count(count)
    with _lock:
        return _gpus(name, count) if name in _GPUS else _tpus(name, count)


def _checked_name(name: str) -> str:
    known = ", ".join(map(repr, [*_GPUS, *_TPUS]))
    if not isinstance(name, str):
        raise TypeError(f"A device's name must be a string, but got {name!r}. The names are {known}.")
    plain = re.sub("[ _]", "-", name.lower()).removeprefix("tpu-").removeprefix("nvidia-")
    if plain not in _CHIPS:
        raise ValueError(f"Unknown device {name!r}. The names are {known}.")
    return plain


def _checked_count(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"count must be an integer, but got {count!r}.")
    if int(count) < 1:
        raise ValueError(f"count must be at least 1, but got {count}.")
    return int(count)


def _gpus(name: str, count: int) -> list[jax.Device]:
    hosts = math.ceil(count / _GPUS_PER_HOST)
    return list(_gpu_cluster(name, hosts, min(count, _GPUS_PER_HOST))[:count])


@functools.cache
def _gpu_cluster(name: str, hosts: int, gpus_per_host: int) -> tuple[jax.Device, ...]:
    describe = functools.partial(
        topologies.get_topology_desc,
        name,
        "cuda",
        target_config=_target_config(_CHIPS[name], _GPUS[name]),
        topology=f"1x{hosts}x{gpus_per_host}",
    )
    try:
        with _defaults({} if _has_gpu() else _WITHOUT_A_GPU):
            return tuple(describe().devices)
    except NotImplementedError:
        pass  # JAX has no CUDA plugin registered
    _register_cuda_plugin(name)
    return tuple(describe().devices)


def _register_cuda_plugin(name: str) -> None:
    """Load the plugin again. JAX tries only once, and that fails if it finds no usable GPU."""
    plugins = _cuda_plugins()
    if not plugins:
        raise ImportError(
            f'Compiling for {name!r} needs the CUDA compiler, though no GPU: pip install "jax[cuda13]"'
        )
    # JAX settles on its backends first, or it would try to start the GPU that the plugin just refused.
    jax.devices()
    with _defaults(_WITHOUT_A_GPU):
        importlib.import_module(plugins[-1]).initialize()


def _cuda_plugins() -> list[str]:
    """The modules of the installed CUDA plugins, oldest first."""
    entries = importlib.metadata.entry_points(group="jax_plugins")
    return sorted(entry.value for entry in entries if entry.name.startswith("xla_cuda"))


def _target_config(chip: Chip, gpu: _Gpu) -> str:
    """A card as XLA's GpuTargetConfigProto, in text form."""
    major, minor = gpu.compute_capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"  # sm_90a and sm_100a, as on the real cards
    shared_bytes = 1024 * gpu.shared_kib_per_core
    return f"""
        platform_name: "CUDA"
        device_description_str: "{chip.kinds[0]}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
          device_memory_size: {chip.memory_bytes}
          memory_bandwidth: {round(chip.memory_gb_per_s * 10**9)}
          l2_cache_size: {gpu.l2_cache_bytes}
          core_count: {gpu.cores}
          fpus_per_core: {gpu.fpus_per_core}
          clock_rate_ghz: {gpu.clock_ghz}
          threads_per_core_limit: {gpu.threads_per_core}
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


def _tpus(name: str, count: int) -> list[jax.Device]:
    tpu = _TPUS[name]
    if count > tpu.pod_chips:
        raise ValueError(f"count is {count}, but the largest {name} slice has {tpu.pod_chips} chips.")
    whole = _tpu_slice(name, _slice_shape(tpu.dimensions, count))
    # Taking whole rows and planes makes a box where it can, which `jax.make_mesh` needs.
    chosen = set(sorted(whole, key=lambda device: tuple(reversed(device.coords)))[:count])
    return [device for device in whole if device in chosen]


def _slice_shape(dimensions: int, count: int) -> _Shape:
    """The smallest slice with `count` chips, and of those the nearest to a cube.

    >>> _slice_shape(2, 5), _slice_shape(3, 200)
    ((2, 4), (4, 8, 8))
    """
    for shape in _SLICES[dimensions]:
        if math.prod(shape) >= count:
            return shape
    cubes = itertools.combinations_with_replacement(range(4, 256, 4), 3)
    enough = (shape for shape in cubes if math.prod(shape) >= count)
    return min(enough, key=lambda shape: (math.prod(shape), sum(shape)))


def _wraps(shape: _Shape) -> tuple[bool, ...]:
    """Which of three axes close into rings: those that span a flat pod, and all those of whole cubes."""
    if len(shape) == 2:
        return (shape[0] == 16, shape[1] == 16, False)
    return (min(shape) >= 4,) * 3


@functools.cache
def _tpu_slice(name: str, shape: _Shape) -> tuple[jax.Device, ...]:
    if not _has_libtpu():
        raise ImportError(
            f'Compiling for {name!r} needs the TPU compiler, though no TPU: pip install "jax[tpu]"'
        )
    tpu, attached = _TPUS[name], _has_tpu()
    if not attached:
        # This one stays, since JAX calls libtpu again when it starts its backends. Importing JAX on such
        # a machine sets it too, so child processes see nothing new.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    # libtpu reads its settings once in a process, so made-up ones would also reach a real TPU.
    with _defaults({} if attached else _WITHOUT_A_TPU):
        topology = topologies.get_topology_desc(
            f"{tpu.generation}:{'x'.join(map(str, shape))}",
            "tpu",
            chip_config_name=tpu.chip_config,
            chips_per_host_bounds=(1, 1, 1) if math.prod(shape) == 1 else (2, 2, 1),
            num_slices=1,
            wrap=_wraps(shape),
        )
    return tuple(topology.devices)


def _has_libtpu() -> bool:
    return os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", "")) or bool(importlib.util.find_spec("libtpu"))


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
