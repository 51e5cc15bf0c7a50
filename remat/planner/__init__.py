"""From a byte budget to a plan that the compiler confirms."""

from remat.planner.automatic import auto
from remat.planner.planning import plan
from remat.planner.plans import Plan

__all__ = ["Plan", "auto", "plan"]
