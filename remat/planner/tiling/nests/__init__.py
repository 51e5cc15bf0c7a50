"""Rewriting a whole graph into nests of loops, so that no value over a limit exists whole unless it must.

The loops are plain scans, which the planner then plans like any other. With the scores over the limit:

    softmax(q @ k.T) @ v    ->    for rows of q:
                                      for columns of k:    the maximum of each row
                                      for columns of k:    the sum of each row, and its product with v

`tiles` knows what each op does on one tile, `choosing` picks the axes and puts each op in the loops that need
it, `loops` emits those, and `nesting` does it all again within each tile.
"""

from remat.planner.tiling.nests.choosing.sizes import LEAST_SKIPPED_LENGTH
from remat.planner.tiling.nests.choosing.survey import Surroundings
from remat.planner.tiling.nests.nesting import Nesting, nested
from remat.planner.tiling.nests.notes import TiledLine, why_whole
from remat.planner.tiling.nests.tiles.skipping import ORDERINGS, masks_in

__all__ = [
    "LEAST_SKIPPED_LENGTH",
    "ORDERINGS",
    "Nesting",
    "Surroundings",
    "TiledLine",
    "masks_in",
    "nested",
    "why_whole",
]
