"""A function's forward and backward passes as separate programs that pass on as little as they can."""

from remat.pipeline.compile.passes.cutting import Subgraph as Subgraph
from remat.pipeline.compile.passes.passes import Passes as Passes
from remat.pipeline.compile.passes.passes import differentiate as differentiate
from remat.pipeline.compile.passes.stateless import call_stateless as call_stateless
from remat.pipeline.compile.passes.zeros import known_zeros as known_zeros
from remat.pipeline.compile.passes.zeros import run_with_zeros as run_with_zeros
