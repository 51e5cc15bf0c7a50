"""Schedules as data: building, checking, simulating and saving them. Nothing here imports JAX."""

from remat.pipeline.schedules.actions import Action as Action
from remat.pipeline.schedules.schedule import Schedule

__all__ = ["Schedule"]
