"""Meshes, placements and the compile guard."""

from remat.placement.guard import jit
from remat.placement.mesh import ProcessMesh
from remat.placement.placements import DistAttr, Replicate, Shard, dist_attr
from remat.placement.shard import shard_tensor

__all__ = ["DistAttr", "ProcessMesh", "Replicate", "Shard", "dist_attr", "jit", "shard_tensor"]
