"""Regions: parts of a function whose insides are recomputed in the backward pass instead of kept."""

from remat.regions.flag import is_in_recompute, recompute_context
from remat.regions.selective import CheckpointPolicy, SelectiveCheckpointContext
from remat.regions.wrappers import checkpoint, checkpoint_sequential, name, recompute

__all__ = [
    "CheckpointPolicy",
    "SelectiveCheckpointContext",
    "checkpoint",
    "checkpoint_sequential",
    "is_in_recompute",
    "name",
    "recompute",
    "recompute_context",
]
