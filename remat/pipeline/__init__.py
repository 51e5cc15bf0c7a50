"""Schedule nodes, schedules and their executor."""

from remat.pipeline.auto import auto_pipeline
from remat.pipeline.nodes.nodes import ScheduleChunk, ScheduleNode
from remat.pipeline.pipeline import Pipeline
from remat.pipeline.schedules import Schedule

__all__ = ["Pipeline", "Schedule", "ScheduleChunk", "ScheduleNode", "auto_pipeline"]
