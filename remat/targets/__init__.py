"""The devices that programs are compiled for, and what their compilers say about memory."""

from remat.targets.topologies import devices

__all__ = ["devices"]
