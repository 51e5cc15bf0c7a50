import dataclasses

import pytest

from remat.targets.chips import CHIPS, NUMBER_FORMATS, hardware_of, memory_bytes_of, name_of

TYPICAL = hardware_of("an accelerator from the future")


@pytest.mark.parametrize(
    ("kind", "name", "gib", "flops_per_byte"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", 39, 200),
        ("A100-SXM4-40GB", "a100-40gb", 39, 200),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb", 79, 153),
        ("NVIDIA A100 80GB PCIe", None, 79, 161),
        ("NVIDIA H100 80GB HBM3", "h100", 79, 295),
        ("NVIDIA H100 PCIe", None, 79, 370),
        ("NVIDIA H100 NVL", None, 93, 214),
        ("NVIDIA H200", "h200", 139, 206),
        ("NVIDIA H200 141GB HBM3e", "h200", 139, 206),
        ("NVIDIA GH200 480GB", None, 94, 247),
        ("NVIDIA B200", "b200", 178, 293),
        ("NVIDIA GB200", None, 184, 315),
        ("Tesla T4", None, 14, 203),
        ("NVIDIA L4", "l4", 21, 403),
        ("NVIDIA L40", None, 44, 209),
        ("NVIDIA L40S", None, 44, 418),
        ("TPU v4", "v4", 32, 229),
        ("TPU v5 lite", "v5e", 16, 240),
        ("TPU v5e", "v5e", 16, 240),
        ("TPU v5", "v5p", 95, 166),
        ("TPU v5p", "v5p", 95, 166),
        ("TPU v6 lite", "v6e", 32, 559),
        ("TPU v6e", "v6e", 32, 559),
        ("TPU7x", None, 96, 312),
    ],
)
def test_real_kinds_are_known(kind, name, gib, flops_per_byte):
    assert name_of(kind) == name
    assert memory_bytes_of(kind) // 2**30 == gib
    assert hardware_of(kind).flops_per_byte == flops_per_byte
    assert hardware_of(kind) != TYPICAL


@pytest.mark.parametrize(
    "kind", ["NVIDIA RTX A1000", "NVIDIA T400", "NVIDIA T400 4GB", "NVIDIA H20", "TPU v4 lite", "TPU v50", ""]
)
def test_lookalikes_are_unknown(kind):
    assert (hardware_of(kind), memory_bytes_of(kind), name_of(kind)) == (TYPICAL, None, None)


@pytest.mark.parametrize(
    ("variant", "model"),
    [
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA H100 80GB HBM3"),
        ("GRID A100-4C", "NVIDIA A100-SXM4-80GB"),
        ("Tesla V100-PCIE-16GB", "Tesla V100-SXM2-16GB"),
    ],
)
def test_an_unlisted_variant_has_its_models_speeds_but_not_its_memory(variant, model):
    assert hardware_of(variant) == hardware_of(model) != TYPICAL
    assert (memory_bytes_of(variant), name_of(variant)) == (None, None)


def test_no_row_hides_another():
    for chip in CHIPS:
        assert len(chip.teraflops) == len(NUMBER_FORMATS)
        for kind in chip.kinds:
            assert (name_of(kind), memory_bytes_of(kind)) == (chip.name, chip.memory_bytes)


def test_the_cpu_prices_all_formats_alike():
    cpu = hardware_of("cpu")
    assert cpu.flops_per_host_byte is None
    assert {cpu.slowdown(number_format) for number_format in NUMBER_FORMATS} == {1.0}
    assert (memory_bytes_of("cpu"), name_of("cpu")) == (None, None)


@pytest.mark.parametrize(
    ("kind", "slowdowns"),
    [
        ("NVIDIA A100-SXM4-80GB", {"float32": 2, "full_float32": 16, "float8": 1, "int8": 0.5}),
        ("NVIDIA H100 80GB HBM3", {"half": 1, "float32": 2, "float64": 14.8, "float8": 0.5}),
        ("NVIDIA L4", {"full_float32": 4, "float64": 257}),
        ("Tesla T4", {"float32": 8, "full_float32": 8}),
        ("TPU v5 lite", {"float32": 1, "full_float32": 6, "float8": 1, "int8": 0.5}),
        ("TPU7x", {"float8": 0.5, "int8": 1}),
    ],
)
def test_formats_have_their_own_prices(kind, slowdowns):
    assert {key: hardware_of(kind).slowdown(key) for key in slowdowns} == pytest.approx(slowdowns, rel=0.01)


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'bfloat16'.*half, float32, full_float32"):
        TYPICAL.slowdown("bfloat16")


def test_hardware_can_key_a_cache():
    assert len({hardware_of(kind) for kind in ("TPU v5e", "TPU v5 lite", "TPU v5")}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        TYPICAL.flops_per_byte = 1
