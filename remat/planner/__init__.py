"""From a byte budget to a plan that the compiler confirms."""

from remat.planner.automatic import auto
from remat.planner.plans import Plan, plan

__all__ = ["Plan", "auto", "plan"]
