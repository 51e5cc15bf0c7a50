"""Fit a JAX training step in memory at the least cost in time, with its gradients unchanged.

Only the names in `__all__`, and those of `remat.policies` and `remat.testing`, are public.
"""

from remat import policies, testing
from remat._errors import BudgetError, RematWarning
from remat.loops import chunked, scan, while_loop
from remat.pipeline import Pipeline, Schedule, ScheduleChunk, ScheduleNode, auto_pipeline
from remat.placement import DistAttr, ProcessMesh, Replicate, Shard, dist_attr, jit, shard_tensor
from remat.planner import Plan, auto, plan
from remat.regions import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    checkpoint,
    checkpoint_sequential,
    is_in_recompute,
    name,
    recompute,
    recompute_context,
)
from remat.reports import Report, frontier, report
from remat.trees import (
    clone,
    clone_and_clear_dataptr,
    detach,
    detach_and_requires_grad,
    detach_variable,
    frozen,
    requires_grad,
    thaw,
)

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
    "dist_attr",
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
