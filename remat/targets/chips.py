"""What is known about each device: its memory, and how it trades arithmetic against moving bytes.

Devices are looked up by JAX's `device_kind`. Memory and names need a kind that the table lists, since
one model comes in several sizes. Speeds only rank plans, so an unlisted variant of a GPU, such as a MIG
partition, takes those of its model.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from importlib import resources

NUMBER_FORMATS = ("half", "float32", "full_float32", "float64", "float8", "int8")

_GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    """Times in units of one half-precision matmul FLOP. Only their rough sizes matter: they rank plans."""

    flops_per_byte: int
    flops_per_link_byte: int
    flops_per_host_byte: int | None  # None where there is no separate host memory
    flops_per_loop_trip: int
    slowdowns: tuple[float, ...] = (1.0,) * len(NUMBER_FORMATS)  # in the order of NUMBER_FORMATS
    # What tiles add to an op, as a share of its forward time: slices are copied, and fill a device less.
    tile_slowdown: float = 0.25
    convolution_tile_slowdown: float = 0.25
    fence_slowdown: float = 0.0  # the same for fences, which only a CPU's plans have

    def slowdown(self, number_format: str) -> float:
        """The time of a matmul FLOP in one of `NUMBER_FORMATS`, relative to "half" (bfloat16 or float16).

        "float32" is JAX's default precision, which is TF32 on recent GPUs and one bfloat16 pass on TPUs.
        "full_float32" is `Precision.HIGHEST`.

        >>> hardware_of("NVIDIA A100-SXM4-80GB").slowdown("full_float32")
        16.0
        """
        if number_format not in NUMBER_FORMATS:
            raise ValueError(
                f"Unknown number format {number_format!r}. The formats are {', '.join(NUMBER_FORMATS)}."
            )
        return self.slowdowns[NUMBER_FORMATS.index(number_format)]


@dataclass(frozen=True)
class Chip:
    """One JAX device. A TPU7x package is two of them."""

    kinds: tuple[str, ...]  # the spellings of its `device_kind`; a compile-only device reports the first
    memory_bytes: int
    memory_gb_per_s: float
    teraflops: tuple[float, ...]  # dense matmuls, in the order of NUMBER_FORMATS
    name: str | None = None  # what `remat.devices` calls it


def _tpu(half: float, *, float8: float | None = None, int8: float | None = None) -> tuple[float, ...]:
    """Full float32 takes six bfloat16 passes. Float64 is emulated, at a guessed ten times that."""
    return (half, half, half / 6, half / 60, float8 or half, int8 or half)


# A format that a chip lacks is converted to "half", and runs at that rate.
_V100 = (125, 15.7, 15.7, 7.8, 125, 63)
_A100 = (312, 156, 19.5, 19.5, 312, 624)
_H100 = (989, 495, 67, 67, 1979, 1979)
_H100_NVL = (835, 418, 60, 60, 1671, 1671)

# A GPU's memory is what CUDA reports, which is less than the data sheet's and varies a little with the
# driver. The first row of a model stands for its unlisted variants.
CHIPS = (
    Chip(("Tesla V100-SXM2-16GB",), 16_935_682_048, 898, _V100),
    Chip(("Tesla V100-SXM2-32GB",), 34_072_559_616, 898, _V100),
    Chip(("Tesla T4",), 15_655_829_504, 320, (65, 8.1, 8.1, 0.25, 65, 130)),
    Chip(("NVIDIA A100-SXM4-80GB",), 85_100_068_864, 2039.04, _A100, "a100-80gb"),
    Chip(("NVIDIA A100-SXM4-40GB",), 42_298_834_944, 1555.2, _A100, "a100-40gb"),
    Chip(("NVIDIA A100 80GB PCIe",), 84_987_740_160, 1935, _A100),
    Chip(("NVIDIA A100-PCIE-40GB",), 42_298_834_944, 1555.2, _A100),
    Chip(("NVIDIA L4",), 23_580_639_232, 300, (121, 60, 30.3, 0.47, 242, 242), "l4"),
    Chip(("NVIDIA L40",), 47_576_711_168, 864, (181, 90.5, 90.5, 1.4, 362, 362)),
    Chip(("NVIDIA L40S",), 47_576_711_168, 864, (362, 183, 91.6, 1.4, 733, 733)),
    Chip(("NVIDIA H100 80GB HBM3",), 84_942_979_072, 3352.32, _H100, "h100"),
    Chip(("NVIDIA H100 PCIe",), 84_942_979_072, 2039.04, (756, 378, 51, 51, 1513, 1513)),
    Chip(("NVIDIA H100 NVL",), 93 * _GIB, 3900, _H100_NVL),
    Chip(("NVIDIA H200", "NVIDIA H200 141GB HBM3e"), 150_109_880_320, 4800, _H100, "h200"),
    Chip(("NVIDIA H200 NVL",), 150_109_880_320, 4800, _H100_NVL),
    Chip(("NVIDIA GH200 480GB", "NVIDIA GH200 120GB"), 94 * _GIB, 4000, _H100),  # named for the host's memory
    Chip(("NVIDIA B200",), 191_502_876_672, 7672.32, (2250, 1125, 75, 37, 4500, 4500), "b200"),
    Chip(("NVIDIA GB200",), 197_897_617_408, 7928, (2500, 1250, 80, 40, 5000, 5000)),
    Chip(("TPU v4",), 32 * _GIB, 1200, _tpu(275), "v4"),
    Chip(("TPU v5 lite", "TPU v5e"), 16 * _GIB, 819, _tpu(197, int8=394), "v5e"),
    Chip(("TPU v5", "TPU v5p"), 95 * _GIB, 2765, _tpu(459, int8=918), "v5p"),
    Chip(("TPU v6 lite", "TPU v6e"), 32 * _GIB, 1640, _tpu(918, int8=1836), "v6e"),
    Chip(("TPU7x", "TPU7"), 96 * _GIB, 3700, _tpu(1155, float8=2300)),
)


def _accelerator(teraflops: tuple[float, ...], memory_gb_per_s: float) -> Hardware:
    """From a data sheet's rates and memory bandwidth, with typical links and launch times."""
    half = teraflops[0]
    gigaflops = round(1000 * half)
    return Hardware(
        flops_per_byte=int(gigaflops / memory_gb_per_s),
        flops_per_link_byte=gigaflops // 100,
        flops_per_host_byte=gigaflops // 25,
        flops_per_loop_trip=gigaflops * 10_000,
        slowdowns=tuple(half / rate for rate in teraflops),
    )


# By `device_kind`, what benchmarks/calibrate.py measured. It takes the place of a data sheet's figures.
_MEASURED = json.loads(resources.files("remat.targets").joinpath("calibration.json").read_bytes())
_CPU = Hardware(**_MEASURED["cpu"], flops_per_link_byte=20, flops_per_host_byte=None)
_TYPICAL_ACCELERATOR = _accelerator((300, 150, 30, 15, 300, 600), 1500)


def _words(device_kind: str) -> tuple[str, ...]:
    """A kind's words without the brand, which some drivers leave out."""
    words = re.findall("[a-z0-9]+", device_kind.lower())
    return tuple(word for word in words if word not in ("nvidia", "tesla"))


_BY_KIND = {_words(kind): chip for chip in CHIPS for kind in chip.kinds}
_BY_GPU_MODEL = {words[0]: chip for words, chip in reversed(_BY_KIND.items()) if "tpu" not in words[0]}


def hardware_of(device_kind: str) -> Hardware:
    """The ratios for a device, or typical ones for an accelerator that is not known.

    >>> hardware_of("TPU v5 lite").flops_per_byte
    240
    """
    words = _words(device_kind)
    if words == ("cpu",):
        return _CPU
    chip = _BY_KIND.get(words) or next((_BY_GPU_MODEL[word] for word in words if word in _BY_GPU_MODEL), None)
    listed = _accelerator(chip.teraflops, chip.memory_gb_per_s) if chip else _TYPICAL_ACCELERATOR
    return replace(listed, **_MEASURED.get(device_kind, {}))


def memory_bytes_of(device_kind: str) -> int | None:
    """All of a known device's memory. The runtime keeps some of it from programs.

    >>> memory_bytes_of("TPU v5 lite") / 2**30
    16.0
    """
    chip = _BY_KIND.get(_words(device_kind))
    return chip.memory_bytes if chip else None


def name_of(device_kind: str) -> str | None:
    """The name under which `remat.devices` offers this very chip.

    >>> name_of("NVIDIA H100 80GB HBM3"), name_of("NVIDIA H100 PCIe")
    ('h100', None)
    """
    chip = _BY_KIND.get(_words(device_kind))
    return chip.name if chip else None
