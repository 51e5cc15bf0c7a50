"""Settings for the tests and the doctests alike."""

import gc
import os

import jax
import pytest

from remat.planner import automatic
from tests.libraries import skip_unimportable

# Each has a make target that names it, and pytest collects a named folder regardless.
collect_ignore = ["tests/cuda", "tests/gpu", "tests/third_party", "tests/tpu"]

# Eight CPU devices on any machine. Those in tests/gpu run in child processes that ask for the GPU.
os.environ["JAX_PLATFORMS"] = "cpu"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def _no_plans_from_other_tests(monkeypatch):
    monkeypatch.setattr(automatic, "KNOWN", automatic.Known())


def pytest_addoption(parser):
    parser.addoption(
        "--skip-unimportable",
        action="store_true",
        help="skip the tests that need a third-party library that cannot be imported",
    )


def pytest_configure(config):
    if config.getoption("--skip-unimportable"):
        skip_unimportable()


def pytest_collection_finish():
    # Tracing makes many objects and JAX's caches keep them, so the collector's default pace wastes much time.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
