"""Fit a JAX training step in memory at the least cost in time, with its gradients unchanged.

Only the names in `__all__`, and those of `remat.policies` and `remat.testing`, are public.
"""

import importlib
import typing

from remat import policies
from remat._errors import BudgetError, RematWarning
from remat.regions.flag import is_in_recompute, recompute_context
from remat.regions.selective import CheckpointPolicy, SelectiveCheckpointContext
from remat.regions.wrappers import checkpoint, checkpoint_sequential, name, recompute
from remat.trees.copies import (
    clone,
    clone_and_clear_dataptr,
    detach,
    detach_and_requires_grad,
    detach_variable,
)
from remat.trees.marks import frozen, requires_grad, thaw

__version__ = "0.2.0"

if typing.TYPE_CHECKING:
    from remat import testing
    from remat.loops import chunked, scan, while_loop
    from remat.pipeline import Pipeline, Schedule, ScheduleChunk, ScheduleNode, auto_pipeline
    from remat.placement import DistAttr, ProcessMesh, Replicate, Shard, dist_attr, jit, shard_tensor
    from remat.planner import Plan, auto, plan
    from remat.reports import Report, frontier, report
    from remat.steps import StepPlan, fit
    from remat.targets import devices

__all__ = [
    "BudgetError",
    "CheckpointPolicy",
    "DistAttr",
    "Pipeline",
    "Plan",
    "ProcessMesh",
    "RematWarning",
    "Replicate",
    "Report",
    "Schedule",
    "ScheduleChunk",
    "ScheduleNode",
    "SelectiveCheckpointContext",
    "Shard",
    "StepPlan",
    "auto",
    "auto_pipeline",
    "checkpoint",
    "checkpoint_sequential",
    "chunked",
    "clone",
    "clone_and_clear_dataptr",
    "detach",
    "detach_and_requires_grad",
    "detach_variable",
    "devices",
    "dist_attr",
    "fit",
    "frontier",
    "frozen",
    "is_in_recompute",
    "jit",
    "name",
    "plan",
    "policies",
    "recompute",
    "recompute_context",
    "report",
    "requires_grad",
    "scan",
    "shard_tensor",
    "testing",
    "thaw",
    "while_loop",
]

# These load on first use, which keeps `import remat` quick. Each comes after the packages that it imports.
_DEFERRED = ("placement", "loops", "targets", "planner", "steps", "reports", "pipeline")

if not typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(attribute: str) -> object:
        if attribute == "testing":
            return importlib.import_module("remat.testing")
        for package in _DEFERRED if attribute in __all__ else ():
            if attribute in (module := importlib.import_module(f"remat.{package}")).__all__:
                return globals().setdefault(attribute, getattr(module, attribute))
        raise AttributeError(f"module 'remat' has no attribute {attribute!r}")

    def __dir__() -> list[str]:
        return list(__all__)
