"""Devices that are not there: programs compile for them with the real compiler, but cannot run.

JAX makes such devices from a description, which it calls a topology. For a GPU that is the card's figures
and a number of hosts; for a TPU it is the shape of a slice. This module chooses the description, and
`compat/plugins.py` hands it to the compiler:

    devices("h100", 12)    two hosts of eight cards, of which the first twelve
    devices("v5e", 6)      a 2x4 slice, of which a 2x3 box
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import re
import threading
from dataclasses import dataclass

import jax

from remat._types import Shape
from remat.compat.plugins import GpuCard, describe_gpus, describe_tpus
from remat.targets.chips import CHIPS, Chip


@dataclass(frozen=True)
class _Tpu:
    generation: str  # as libtpu spells it
    chip_config: str  # "megacore" makes one device of a chip's two cores, as Cloud TPU does
    dimensions: int
    pod_chips: int


_GPUS = {
    "a100-40gb": GpuCard((8, 0), 108, 64, 2048, 164, 40 * 2**20, 1.41),
    "a100-80gb": GpuCard((8, 0), 108, 64, 2048, 164, 40 * 2**20, 1.41),
    "h100": GpuCard((9, 0), 132, 128, 2048, 228, 50 * 2**20, 1.98),
    "h200": GpuCard((9, 0), 132, 128, 2048, 228, 60 * 2**20, 1.98),
    "b200": GpuCard((10, 0), 148, 128, 2048, 228, 132_644_864, 1.965),
    "l4": GpuCard((8, 9), 58, 128, 1536, 100, 48 * 2**20, 2.04),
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
_SLICES: dict[int, tuple[Shape, ...]] = {
    2: ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)),
    3: ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)),
}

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
    return _gpu_cluster(name, hosts, min(count, _GPUS_PER_HOST))[:count]


@functools.cache
def _gpu_cluster(name: str, hosts: int, gpus_per_host: int) -> list[jax.Device]:
    return describe_gpus(name, _target_config(_CHIPS[name], _GPUS[name]), hosts, gpus_per_host)


def _target_config(chip: Chip, card: GpuCard) -> str:
    return card.target_config(chip.kinds[0], chip.memory_bytes, chip.memory_gb_per_s)


def _tpus(name: str, count: int) -> list[jax.Device]:
    tpu = _TPUS[name]
    if count > tpu.pod_chips:
        raise ValueError(f"count is {count}, but the largest {name} slice has {tpu.pod_chips} chips.")
    whole = _tpu_slice(name, _slice_shape(tpu.dimensions, count))
    # Taking whole rows and planes makes a box where it can, which `jax.make_mesh` needs.
    chosen = set(sorted(whole, key=lambda device: tuple(reversed(device.coords)))[:count])
    return [device for device in whole if device in chosen]


def _slice_shape(dimensions: int, count: int) -> Shape:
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


def _wraps(shape: Shape) -> tuple[bool, ...]:
    """Which of three axes close into rings: those that span a flat pod, and all those of whole cubes."""
    if len(shape) == 2:
        return (shape[0] == 16, shape[1] == 16, False)
    return (min(shape) >= 4,) * 3


@functools.cache
def _tpu_slice(name: str, shape: Shape) -> list[jax.Device]:
    return describe_tpus(name, _TPUS[name].generation, _TPUS[name].chip_config, shape, _wraps(shape))
