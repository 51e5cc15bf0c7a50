"""Proofs that part of a graph is independent along an axis, and its evaluation one tile at a time.

Each primitive has a rule that says how it splits, if it does. What has no rule or has side effects never
splits, and random bits split only along an axis of their keys.
"""

from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.axes.folding import with_known_operands
from remat.graph.axes.keys import is_random
from remat.graph.axes.lanes import ELEMENTWISE, SCATTERS
from remat.graph.axes.linearity import LINEAR, WIDE_RANGED
from remat.graph.axes.proof import Prover, separate_batch
from remat.graph.axes.separation import Mixing, Separation
from remat.graph.axes.tables import without_tables

__all__ = [
    "ELEMENTWISE",
    "LINEAR",
    "SCATTERS",
    "WIDE_RANGED",
    "Cut",
    "Mixing",
    "Prover",
    "Separation",
    "Split",
    "Tile",
    "is_random",
    "separate_batch",
    "with_known_operands",
    "without_tables",
]
