"""Helpers for pytrees, and adapters for stateful modules."""

from remat.trees.copies import (
    clone,
    clone_and_clear_dataptr,
    detach,
    detach_and_requires_grad,
    detach_variable,
)
from remat.trees.marks import frozen, requires_grad, thaw

__all__ = [
    "clone",
    "clone_and_clear_dataptr",
    "detach",
    "detach_and_requires_grad",
    "detach_variable",
    "frozen",
    "requires_grad",
    "thaw",
]
