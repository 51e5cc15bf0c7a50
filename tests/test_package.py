import json
import subprocess
import sys

import pytest

import remat

PUBLIC = {
    remat: """
        checkpoint recompute checkpoint_sequential name is_in_recompute recompute_context
        CheckpointPolicy SelectiveCheckpointContext policies
        detach clone frozen thaw requires_grad
        detach_variable detach_and_requires_grad clone_and_clear_dataptr
        scan while_loop chunked
        fit StepPlan auto plan Plan BudgetError RematWarning report Report frontier devices testing
        ProcessMesh Shard Replicate DistAttr shard_tensor dist_attr jit
        ScheduleNode ScheduleChunk Schedule Pipeline auto_pipeline
    """,
    remat.policies: """
        Policy save_nothing save_everything save_dots save_names recompute_names
        save_smaller_than offload_names selective
    """,
    remat.testing: "assert_equivalent assert_fits assert_memory assert_compiles",
}

HEAVY = {"IPython", "equinox", "flax", "matplotlib", "optax", "pytest", "rich", "scipy"}

# JAX refuses to change the number of devices once a backend has started.
IMPORT = """
import json, sys
import jax
before = set(sys.modules)
import remat
at_first = sorted(set(sys.modules) - before)
from remat import *
added = sorted(set(sys.modules) - before)
jax.config.update("jax_num_cpu_devices", 3)
print(json.dumps({"at_first": at_first, "added": added, "devices": len(jax.devices("cpu"))}))
"""


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_public_names(module):
    assert sorted(module.__all__) == sorted(PUBLIC[module].split())
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_names_can_be_listed_and_misspelt():
    assert dir(remat) == sorted(remat.__all__)
    with pytest.raises(AttributeError, match="no attribute 'autho'"):
        _ = remat.autho


def test_import_starts_no_backend_and_loads_no_heavy_library():
    run = subprocess.run([sys.executable, "-W", "error", "-c", IMPORT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    seen = json.loads(run.stdout)
    assert seen["devices"] == 3
    assert {name.partition(".")[0] for name in seen["added"]} & HEAVY == set()
    assert {"remat.planner", "remat.pipeline"} <= set(seen["added"]) - set(seen["at_first"])
