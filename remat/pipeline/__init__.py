"""Schedule nodes, schedules and their executor."""

from remat.pipeline.nodes import ScheduleChunk, ScheduleNode
from remat.pipeline.pipeline import Pipeline
from remat.pipeline.schedules import Schedule
from remat.pipeline.splitting import auto_pipeline

__all__ = ["Pipeline", "Schedule", "ScheduleChunk", "ScheduleNode", "auto_pipeline"]
