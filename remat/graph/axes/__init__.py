"""Proofs that part of a graph is independent along an axis, and its evaluation one tile at a time.

The prover is given a value and an axis, and follows that axis from op to op, forwards and backwards. Each
op's rule says where the axis lies in its other values, or that the op mixes the positions along it:

    h = tanh(x @ w)       from axis 0 of x to axis 0 of h; w stays whole
    (h * h).sum()         a sum, to which each tile adds its own term
    h - h.mean(0)         mixes: every row reads a total

What has no rule or has side effects never splits.
"""

from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.folding import with_known_operands
from remat.graph.axes.following import why_not
from remat.graph.axes.forms import separable_form
from remat.graph.axes.prover import Prover
from remat.graph.axes.rules.draws import draws_by_position
from remat.graph.axes.separation import Mixing, Separation
from remat.graph.axes.tables import without_tables

__all__ = [
    "Cut",
    "Mixing",
    "Prover",
    "Separation",
    "Split",
    "Tile",
    "draws_by_position",
    "separable_form",
    "why_not",
    "with_known_operands",
    "without_tables",
]
