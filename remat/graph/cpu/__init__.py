"""Everything that we do only because of XLA's CPU backend. Other platforms get none of it.

    fence         makes the backend compile a checkpoint on its own, where it would otherwise undo it
    respelling    writes matmuls and convolutions in the forms that it runs fast, gradients included

Code that emits a program takes a `Workarounds` and applies its ops and checkpoints through it. Code that
reads a trace calls `unfenced` to look inside a fence.
"""

from remat.graph.cpu.fence import unfenced
from remat.graph.cpu.workarounds import Workarounds, fenced

__all__ = ["Workarounds", "fenced", "unfenced"]
