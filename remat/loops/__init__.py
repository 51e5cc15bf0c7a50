"""Loops whose backward pass holds few carries."""

from remat.loops.bounded import while_loop
from remat.loops.chunks import chunked
from remat.loops.scanning import scan

__all__ = ["chunked", "scan", "while_loop"]
