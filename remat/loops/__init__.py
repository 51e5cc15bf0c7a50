"""Loops whose backward pass holds few carries.

Each traces its function once, to a `LoopBody` (`state`, `body`), and runs that in one of three ways:

    nested      scans within checkpointed scans, for `scan`; `bounded` has the same for `while_loop`
    binomial    Griewank's schedule, for fewer checkpoints than nesting allows
    runs        one checkpoint for each slice, for `chunked`
"""

from remat.loops.bounded import while_loop
from remat.loops.chunks import chunked
from remat.loops.scanning import scan

__all__ = ["chunked", "scan", "while_loop"]
