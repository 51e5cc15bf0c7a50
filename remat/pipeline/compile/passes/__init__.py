"""A function's forward and backward passes as separate programs that pass on as little as they can."""

from remat.pipeline.compile.passes.passes import Passes, Span, differentiate
from remat.pipeline.compile.passes.zeros import known_zeros, run_with_zeros

__all__ = ["Passes", "Span", "differentiate", "known_zeros", "run_with_zeros"]
