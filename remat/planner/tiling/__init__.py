"""Running the sub-graphs around large values as loops over tiles.

`find_groups` offers what is provably separable, the planner picks a way and a tile count for each group,
and `run_group` emits the loop. Recomputation alone cannot get below one op's working set, but this can:

    logsumexp(x @ w, -1).sum()    ->    sum(logsumexp(rows @ w, -1).sum() for rows in split(x, tiles))
"""

from remat.planner.tiling.emit import run_group
from remat.planner.tiling.groups import Group, Tilings, Way
from remat.planner.tiling.nests import nested
from remat.planner.tiling.search import find_groups

__all__ = ["Group", "Tilings", "Way", "find_groups", "nested", "run_group"]
