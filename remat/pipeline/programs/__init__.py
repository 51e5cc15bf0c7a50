"""A function's forward and backward passes as separate programs that pass on as little as they can."""

from remat.pipeline.programs.cutting import Program as Program
from remat.pipeline.programs.passes import Passes as Passes
from remat.pipeline.programs.passes import differentiate as differentiate
from remat.pipeline.programs.stateless import call_stateless as call_stateless
from remat.pipeline.programs.zeros import known_zeros as known_zeros
from remat.pipeline.programs.zeros import run_with_zeros as run_with_zeros
