"""`devices` against stand-ins for both compilers. tests/cuda has the real CUDA compiler."""

import functools
import importlib.metadata
import itertools
import math
import os
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils

from remat.targets import topologies
from remat.targets.chips import CHIPS, memory_bytes_of
from remat.targets.topologies import devices

SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
GOOGLE_ON_PCI = {"sys/bus/pci/devices/0000:00:04.0/vendor": "0x1ae0\n"}


@dataclass(eq=False)
class Device:
    coords: tuple[int, ...]
    platform: str
    device_kind: str = "TPU v4"
    core_on_chip: int = 0


@dataclass
class Compiler:
    """Stands in for `get_topology_desc`, and records each call with the environment at the time."""

    calls: list = field(default_factory=list)
    registered: bool = True

    def __call__(self, name, platform, **options):
        self.calls.append(SimpleNamespace(name=name, platform=platform, env=dict(os.environ), **options))
        if not self.registered:
            raise NotImplementedError(f"topology not implemented for {platform}")
        shape = [*map(int, options.get("topology", name.partition(":")[2]).split("x")), 1][:3]
        grid = itertools.product(*map(range, shape))
        return SimpleNamespace(devices=[Device(coords, platform) for coords in grid])


@pytest.fixture(autouse=True)
def compiler(monkeypatch, tmp_path):
    """A machine with both compilers, no accelerator, and none of their variables."""
    stand_in = Compiler()
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", stand_in)
    monkeypatch.setattr("remat.compat.plugins._ROOT", tmp_path)
    for cached in ("_gpu_cluster", "_tpu_slice"):
        monkeypatch.setattr(topologies, cached, functools.cache(getattr(topologies, cached).__wrapped__))
    for key in [key for key in os.environ if "TPU_" in key or key == SKIP_CHECK]:
        monkeypatch.delenv(key)
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "")  # so that it is put back afterwards
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    create(tmp_path, {"libtpu.so": ""})
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu.so"))
    return stand_in


def create(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def install_plugins(monkeypatch, *names):
    entries = [importlib.metadata.EntryPoint(name, f"fake_{name}", "jax_plugins") for name in names]
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: entries)


@pytest.mark.parametrize("name", ["a100", "h1000", "v5", "cpu", ""])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(ValueError, match=f"Unknown device '{name}'") as error:
        devices(name)
    assert all(repr(chip.name) in str(error.value) for chip in CHIPS if chip.name)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((8,), TypeError, "must be a string, but got 8"),
        (("h100", 0), ValueError, "at least 1, but got 0"),
        (("v5e", -4), ValueError, "at least 1, but got -4"),
        (("h100", 2.0), TypeError, "an integer, but got 2.0"),
        (("h100", "8"), TypeError, "an integer, but got '8'"),
        (("h100", True), TypeError, "an integer, but got True"),
        (("v5e", 257), ValueError, "257, but the largest v5e slice has 256"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        devices(*arguments)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("H100", "h100"), ("NVIDIA L4", "l4"), ("A100_80GB", "a100-80gb"), ("tpu-v5e", "v5e"), ("TPU v4", "v4")],
)
def test_spellings_give_the_same_devices(spelling, name):
    assert devices(spelling, np.int64(2)) == devices(name, 2)


@pytest.mark.parametrize("name", [chip.name for chip in CHIPS if chip.name])
def test_a_topology_is_made_once_and_callers_get_their_own_lists(compiler, name):
    devices(name, 3).clear()
    assert len(set(devices(name, 3))) == 3
    assert len(compiler.calls) == 1


@pytest.mark.parametrize(("count", "topology"), [(1, "1x1x1"), (3, "1x1x3"), (9, "1x2x8"), (64, "1x8x8")])
def test_gpus_come_eight_to_a_host(compiler, count, topology):
    assert len(devices("l4", count)) == count
    [call] = compiler.calls
    assert (call.platform, call.topology) == ("cuda", topology)
    assert 'device_description_str: "NVIDIA L4"' in call.target_config
    assert f"device_memory_size: {memory_bytes_of('NVIDIA L4')}\n" in call.target_config


def test_without_a_gpu_the_plugins_check_is_skipped_for_the_call_only(compiler):
    before = dict(os.environ)
    devices("h100")
    assert compiler.calls[0].env == {**before, SKIP_CHECK: "1"}
    assert dict(os.environ) == before


def test_with_a_gpu_the_plugin_makes_its_check(compiler, tmp_path):
    create(tmp_path, {"dev/nvidiactl": ""})
    devices("h100")
    assert SKIP_CHECK not in compiler.calls[0].env


def test_a_plugin_that_jax_gave_up_on_is_loaded_after_the_backends(compiler, monkeypatch):
    events = []

    def initialize():
        events.append(("plugin", os.environ.get(SKIP_CHECK)))
        compiler.registered = True

    compiler.registered = False
    install_plugins(monkeypatch, "xla_cuda13", "xla_rocm7")
    monkeypatch.setitem(sys.modules, "fake_xla_cuda13", SimpleNamespace(initialize=initialize))
    monkeypatch.setattr(jax, "devices", lambda: events.append(("backends", os.environ.get(SKIP_CHECK))))
    assert len(devices("h100", 2)) == 2
    assert events == [("backends", None), ("plugin", "1")]
    assert SKIP_CHECK not in os.environ


def test_a_missing_cuda_compiler_gives_the_install_command(compiler, monkeypatch):
    compiler.registered = False
    install_plugins(monkeypatch, "xla_rocm7")
    with pytest.raises(ImportError, match=r'pip install "jax\[cuda13\]"'):
        devices("h100")


def test_a_missing_tpu_compiler_gives_the_install_command(monkeypatch):
    monkeypatch.delenv("TPU_LIBRARY_PATH")
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(ImportError, match=r'pip install "jax\[tpu\]"'):
        devices("v5e")


def test_libtpu_is_found_as_a_package(monkeypatch, tmp_path):
    create(tmp_path, {"packages/libtpu/__init__.py": ""})
    monkeypatch.delenv("TPU_LIBRARY_PATH")
    monkeypatch.syspath_prepend(tmp_path / "packages")
    assert len(devices("v5e")) == 1


@pytest.mark.parametrize(
    ("name", "count", "topology", "chip_config", "host", "rings"),
    [
        ("v5e", 1, "v5e:1x1", "default", (1, 1, 1), ""),
        ("v5e", 2, "v5e:2x2", "default", (2, 2, 1), ""),
        ("v6e", 5, "v6e:2x4", "default", (2, 2, 1), ""),
        ("v5e", 128, "v5e:8x16", "default", (2, 2, 1), "y"),
        ("v6e", 256, "v6e:16x16", "default", (2, 2, 1), "xy"),
        ("v4", 1, "v4:2x2x1", "megacore", (2, 2, 1), ""),
        ("v4", 32, "v4:2x4x4", "megacore", (2, 2, 1), ""),
        ("v4", 33, "v4:4x4x4", "megacore", (2, 2, 1), "xyz"),
        ("v5p", 8, "v5:2x2x2", "megacore", (2, 2, 1), ""),
        ("v5p", 192, "v5:4x4x12", "megacore", (2, 2, 1), "xyz"),
        ("v5p", 512, "v5:8x8x8", "megacore", (2, 2, 1), "xyz"),
        ("v5p", 8960, "v5:16x20x28", "megacore", (2, 2, 1), "xyz"),
    ],
)
def test_tpus_come_from_the_smallest_slice(compiler, name, count, topology, chip_config, host, rings):
    assert len(devices(name, count)) == count
    [call] = compiler.calls
    assert (call.platform, call.name, call.chip_config_name) == ("tpu", topology, chip_config)
    assert call.chips_per_host_bounds == host
    assert call.wrap == tuple(axis in rings for axis in "xyz")


@pytest.mark.parametrize(
    ("name", "shape"), [("v4", (2,)), ("v5e", (6,)), ("v5e", (4, 3)), ("v4", (24,)), ("v5p", (16, 6))]
)
def test_jax_can_lay_out_part_of_a_slice(name, shape):
    assert mesh_utils.create_device_mesh(shape, devices(name, math.prod(shape))).shape == shape


@pytest.mark.parametrize("files", [{}, GOOGLE_ON_PCI, {"dev/vfio/0": ""}], ids=["bare", "cloud", "vfio"])
def test_without_a_tpu_libtpu_has_nothing_to_ask(compiler, tmp_path, files):
    create(tmp_path, files)
    before = dict(os.environ)
    devices("v6e", 4)
    assert {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
    }.items() <= compiler.calls[0].env.items()
    assert dict(os.environ) == {**before, "TPU_SKIP_MDS_QUERY": "1"}


def test_the_users_variables_stand(compiler, monkeypatch):
    theirs = {"TPU_LOG_DIR": "logs", "TPU_SKIP_MDS_QUERY": "true"}
    for key, value in theirs.items():
        monkeypatch.setenv(key, value)
    devices("v5e")
    assert theirs.items() <= compiler.calls[0].env.items()
    assert theirs.items() <= os.environ.items()


@pytest.mark.parametrize("device_file", ["dev/accel0", "dev/vfio/0"])
def test_a_real_tpu_keeps_its_settings(compiler, tmp_path, device_file):
    create(tmp_path, {**GOOGLE_ON_PCI, device_file: ""})
    before = dict(os.environ)
    devices("v5p", 64)
    assert compiler.calls[0].env == before == dict(os.environ)


def test_a_failure_leaves_no_made_up_machine_behind(compiler):
    compiler.registered = False
    with pytest.raises(NotImplementedError):
        devices("v5e")
    assert "TPU_ACCELERATOR_TYPE" in compiler.calls[0].env
    assert "TPU_ACCELERATOR_TYPE" not in os.environ
