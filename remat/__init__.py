"""Fit a JAX training step in memory at the least cost in time, with its gradients unchanged."""

# ruff: noqa: F403
from remat import policies as policies
from remat import testing as testing
from remat._errors import BudgetError as BudgetError
from remat._errors import RematWarning as RematWarning
from remat.loops import *
from remat.pipeline import *
from remat.placement import *
from remat.planner import *
from remat.regions import *
from remat.reports import *
from remat.trees import *
