"""What XLA says and is told while it compiles: its errors, logs, events and options.

All of it holds on jax 0.10 to 0.12. Each part goes when JAX has a public type or call for it.
"""

from __future__ import annotations

import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import jax
from jax.extend import backend

# Buffers are assigned before LLVM runs, so on CPU its optimisations change the time to compile and no figure.
QUICK_ON_CPU = {"xla_backend_optimization_level": 0}

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# The TPU compiler's refusal, and the failures of a GPU's autotuner. They have no type of their own.
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out of memory|failed to allocate", re.IGNORECASE)
# Where this machine keeps things. They differ between hosts, and change no program.
_FOLDERS = ("xla_gpu_cuda_data_dir", "xla_gpu_kernel_cache_file", "xla_gpu_per_fusion_autotune_cache_dir")
_STDERR = 2
_LOCK = threading.RLock()
# As in `E0102 15:04:05.678901  123 gpu_hlo_schedule.cc:1069] ...`, with the indented lines and the
# source trace that may follow it.
_COMPLAINT = re.compile(
    rb"^[EW]\d{4} [\d:.]+ +\d+ \S+\.(?:cc|h):\d+\] .*\n(?:[ \t].*\n|=== Source Location .*\n(?:.+\n)*\n)*",
    re.MULTILINE,
)


def out_of_memory(error: jax.errors.JaxRuntimeError) -> str | None:
    """The line of a compiler's error that says that the program does not fit, if one does."""
    return next((line.strip() for line in str(error).splitlines() if _OUT_OF_MEMORY.search(line)), None)


def stated_memory_bytes(device: jax.Device) -> int | None:
    """All of a device's memory. Only some accelerators state it, compile-only ones among them."""
    return getattr(device, "device_memory_bytes_limit", None)


def without_rematerialization(options: Mapping[str, bool | int | float | str]) -> dict[str, str]:
    """The option that turns off XLA's own pass. It replaces the list in `XLA_FLAGS`, so it repeats that."""
    flags = backend.get_compile_options(1, 1).executable_build_options.debug_options
    names = str(options.get("xla_disable_hlo_passes", flags.xla_disable_hlo_passes))
    return {"xla_disable_hlo_passes": f"{names},rematerialization".lstrip(",")}


def effective_flags() -> bytes:
    """`XLA_FLAGS` and JAX's settings as XLA has them: it reads the variable once, whatever it holds later."""
    defaults = backend.get_compile_options(1, 1)
    debug = defaults.executable_build_options.debug_options
    for folder in _FOLDERS:
        setattr(debug, folder, "")
    # Only process 0 writes to the autotuner's cache.
    debug.xla_gpu_experimental_autotune_cache_mode = type(debug.xla_gpu_experimental_autotune_cache_mode).READ
    return bytes(defaults.SerializeAsString())


@contextmanager
def compilations() -> Iterator[list[str]]:
    """The names of the programs that are compiled during the block, on any thread, as they come."""
    names: list[str] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event == _COMPILE_EVENT:
            names.append(str(details.get("fun_name", "a program")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextmanager
def without_complaints() -> Iterator[None]:
    """Hold standard error, then pass on all but XLA's warnings and errors, or everything if the block raises.

    The user will never run a trial program, so complaints about one would only mislead.
    A plugin logs straight to the file descriptor, and has no level that can be set once it has loaded.
    """
    with _LOCK, tempfile.TemporaryFile() as held, open(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        failed = True
        try:
            yield
            failed = False
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.write(held.read() if failed else _COMPLAINT.sub(b"", held.read()))
