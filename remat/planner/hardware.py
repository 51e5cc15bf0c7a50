"""How the target device trades arithmetic against moving bytes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """Times in units of one matmul FLOP. Only their rough sizes matter, since they only rank plans."""

    flops_per_byte: int
    flops_per_link_byte: int
    flops_per_host_byte: int | None  # None where there is no separate host memory
    flops_per_loop_trip: int


def _accelerator(teraflops: int, memory_gb_per_s: int) -> Hardware:
    """From a data sheet's dense bf16 rate and memory bandwidth, with typical links and launch times."""
    gigaflops = 1000 * teraflops
    return Hardware(gigaflops // memory_gb_per_s, gigaflops // 100, gigaflops // 25, gigaflops * 10_000)


_CPU = Hardware(flops_per_byte=3, flops_per_link_byte=20, flops_per_host_byte=None, flops_per_loop_trip=10**6)

# By a part of `device_kind`, in lower case; the first match wins.
_ACCELERATORS = {
    "tpu v4": _accelerator(275, 1200),
    "tpu v5 lite": _accelerator(197, 819),
    "tpu v5": _accelerator(459, 2765),
    "tpu v6": _accelerator(918, 1640),
    "v100": _accelerator(125, 900),
    "a100": _accelerator(312, 2039),
    "h100": _accelerator(989, 3350),
    "h200": _accelerator(989, 4800),
    "b200": _accelerator(2250, 8000),
    "t4": _accelerator(65, 320),
    "l40": _accelerator(362, 864),
    "l4": _accelerator(121, 300),
}
_TYPICAL_ACCELERATOR = _accelerator(300, 1500)


def hardware_of(device_kind: str) -> Hardware:
    """The ratios for a device.

    >>> hardware_of("TPU v5 lite").flops_per_byte
    240
    """
    kind = device_kind.lower()
    if kind == "cpu":
        return _CPU
    return next((known for part, known in _ACCELERATORS.items() if part in kind), _TYPICAL_ACCELERATOR)
