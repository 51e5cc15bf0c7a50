"""Devices of a TPU that is not there. Programs compile for them with the real compiler, but cannot run."""

import os
from pathlib import Path

import pytest
from jax.experimental import topologies


@pytest.fixture(scope="session")
def tpus():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes or not os.environ.get("TPU_SKIP_MDS_QUERY"):
        pytest.exit("libtpu must not see a network. Run these tests with `make test-tpu`.", 1)
    # Small on-chip windows make short kernels, which compile several times faster.
    os.environ.setdefault("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=2048")
    return topologies.get_topology_desc("v5e:2x2", platform="tpu").devices
