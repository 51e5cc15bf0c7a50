"""The one way to slice a graph, to build or change one, and to walk the bodies of its ops.

Evaluation belongs to the IR: `run` and `Graph.__call__` take a function that applies each op.
"""

from remat.graph.toolkit.bodies import REBUILDABLE, SOLVERS, bodies_of, links, with_bodies
from remat.graph.toolkit.slicing import free_values, makers, needed_ops, pruned, reached
from remat.graph.toolkit.substitution import Builder, Replacement, of_some, rewritten, substituted

__all__ = [
    "REBUILDABLE",
    "SOLVERS",
    "Builder",
    "Replacement",
    "bodies_of",
    "free_values",
    "links",
    "makers",
    "needed_ops",
    "of_some",
    "pruned",
    "reached",
    "rewritten",
    "substituted",
    "with_bodies",
]
