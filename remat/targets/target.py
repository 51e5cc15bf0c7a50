"""Where a program will run, and all that its compiler is given apart from the program.

A program's memory depends on the compiler's version, its flags and the device as much as on the program. A
`Target` gathers those, and its digest says whether a figure that was measured elsewhere holds here too.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import jax
import jaxlib.version
from jax.extend import backend

from remat.compat.compiler import effective_flags, stated_memory_bytes
from remat.targets.chips import Hardware, hardware_of, memory_bytes_of, name_of
from remat.targets.topologies import devices as compile_only

CompilerOption: TypeAlias = bool | int | float | str
CompilerOptions: TypeAlias = tuple[tuple[str, CompilerOption], ...]

_GPU_SHARE = 0.75  # JAX's default for XLA_PYTHON_CLIENT_MEM_FRACTION


@dataclass(frozen=True)
class Target:
    """Devices of one kind, real or compile-only, and the `compiler_options` that `jax.jit` will get."""

    kind: str
    devices: tuple[jax.Device, ...]  # empty if this process cannot name them
    options: CompilerOptions = ()

    @classmethod
    def of(cls, devices: Sequence[jax.Device], options: CompilerOptions = ()) -> Target:
        return cls(str(devices[0].device_kind), tuple(devices), options)

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def platform(self) -> str:
        named = (str(device.platform) for device in self.devices)
        return next(named, "tpu" if "TPU" in self.kind else "gpu")

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.kind)

    @property
    def memory_bytes(self) -> int | None:
        """All the memory of one device, if that is known. It is the same in every process."""
        return next(map(stated_memory_bytes, self.devices), None) or memory_bytes_of(self.kind)

    @property
    def offered_bytes(self) -> int | None:
        """What the allocator lets programs use. For a compile-only device, what it would by default."""
        if limit := self._allocator_bytes:
            return limit
        memory = self.memory_bytes
        return memory and int(memory * (_GPU_SHARE if self.platform == "gpu" else 1))

    @property
    def _allocator_bytes(self) -> int | None:
        own = (device.memory_stats() for device in self.devices if device in jax.local_devices())
        return (next(own, None) or {}).get("bytes_limit")

    @cached_property
    def digest(self) -> str:
        """Equal for two targets only if their compilers give any program the same memory."""
        facts = (
            jax.__version__,
            jaxlib.version.__version__,
            platform.machine() if self.is_cpu else None,
            [device.client.platform_version for device in self.devices[:1]],
            self.kind,
            self.memory_bytes,
            self._allocator_bytes,
            self.options,
            effective_flags(),
            os.environ.get("LIBTPU_INIT_ARGS", ""),
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def parse_compiler_options(options: Mapping[str, CompilerOption | enum.Enum] | None) -> CompilerOptions:
    """The options as a frozen value that a file can hold.

    >>> parse_compiler_options({"xla_gpu_autotune_level": 0})
    (('xla_gpu_autotune_level', 0),)
    """
    if not isinstance(options, Mapping | None):
        raise TypeError(f"compiler_options must be a dict, as for jax.jit, but it is {options!r}.")
    plain = {name: x.name if isinstance(x, enum.Enum) else x for name, x in (options or {}).items()}
    for name, value in plain.items():
        if not isinstance(name, str) or not isinstance(value, CompilerOption):
            raise TypeError(
                f"compiler_options maps names to bools, numbers or strings, but it has {name!r}: {value!r}."
            )
    return tuple(sorted(plain.items()))


def parse_device(device: str | jax.Device | None) -> jax.Device | None:
    if isinstance(device, str):
        return compile_only(device)[0]
    if not isinstance(device, jax.Device | None):
        raise TypeError(
            f'device must be a name such as "h100" or one jax.Device, but it is {device!r}. For several '
            "devices, shard the arguments over a Mesh of remat.devices(name, count)."
        )
    return device


def default_device() -> jax.Device:
    return backend.get_default_device()


def find_devices(kind: str, count: int, examples: Sequence[jax.Device] = ()) -> tuple[jax.Device, ...]:
    """`count` devices of a kind, or none. Real ones come first, since those are what will run."""
    platform_name = "cpu" if kind == "cpu" else None
    real, local = jax.devices(platform_name), jax.local_devices(backend=platform_name)
    for pool in ([device for device in examples if device in real], local, real, examples):
        if len(found := [device for device in pool if device.device_kind == kind]) >= count:
            return tuple(found[:count])
    if name := name_of(kind):
        with contextlib.suppress(ImportError):
            return tuple(compile_only(name, count))
    return ()
