"""Which ops of a segment to replay: minimum cuts over a sweep of prices for memory.

At a given price per byte, the best trade of bytes kept against work replayed is a minimum cut, as in
PyTorch's min-cut partitioner. Each price gives a corner of the convex hull of (bytes, cost), and the slope
between two known corners is the price at which to look for another between them.
"""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from remat.planner.solver.segment import Segment
from remat.planner.trace.musts import RUN_ONCE, Must

# scipy's capacities are 32-bit, so real ones are scaled to leave room for the forbidden edges.
_ALL_REAL_EDGES = 2**28
_FORBIDDEN = 2**29
_MOST_CUTS = 24
# Even with memory to spare, a broadcast is better made again than stored.
_LOWEST_PRICE = Fraction(1, 8)


def replay_sets(segment: Segment) -> list[frozenset[int]]:
    """Sets of nodes to replay, along the lower convex hull of (bytes kept, replay cost)."""

    def point(replayed: frozenset[int]) -> tuple[int, int]:
        return segment.price_bytes(segment.kept(replayed)), segment.cost(replayed)

    cheapest, smallest = cheapest_replay(segment, _LOWEST_PRICE), cheapest_replay(segment, None)
    hull = {point(cheapest): cheapest, point(smallest): smallest}
    edges = [(point(smallest), point(cheapest))]
    for (few, dear), (many, cheap) in edges:  # grows as it goes, coarsest first
        if few < many and cheap < dear and len(hull) < _MOST_CUTS:
            between = cheapest_replay(segment, Fraction(dear - cheap, many - few))
            if (found := point(between)) not in hull and few < found[0] < many:
                hull[found] = between
                edges += [((few, dear), found), (found, (many, cheap))]
    return [hull[key] for key in sorted(hull)]


def cheapest_replay(segment: Segment, price: Fraction | None) -> frozenset[int]:
    """The nodes whose replay minimises `cost + price * bytes kept`; with no price, the bytes alone.

    The source side of the cut is what the backward pass reads or replays. A value there pays its
    price unless its producer is there too; a node there pays its cost, and pulls its inputs in.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    values, nodes = len(segment.slots), len(segment.nodes)
    source, sink = values + nodes, values + nodes + 1
    total_cost, total_bytes = segment.cost(range(nodes)), segment.price_bytes(range(values))
    if price is None:
        price = Fraction(1024 * (total_cost + 1), total_bytes + 1)
    scale = _ALL_REAL_EDGES / (total_cost + float(price) * total_bytes + 1)

    def keeping(value: int) -> int:
        return round(segment.slots[value].price_bytes * float(price) * scale)

    edges = {(value, sink): keeping(value) for value in range(values) if value not in segment.producers}
    edges |= {(source, value): _FORBIDDEN for value in segment.needs}
    for index, node in enumerate(segment.nodes):
        vertex = values + index
        edges |= {
            (v, vertex): _FORBIDDEN if node.must is Must.RECOMPUTE else keeping(v) for v in node.outputs
        }
        edges |= {(vertex, value): _FORBIDDEN for value in node.inputs}
        edges[vertex, sink] = _FORBIDDEN if node.must in RUN_ONCE else round(segment.cost([index]) * scale)

    ends = np.array(list(edges), np.int32).reshape(-1, 2)
    capacity = csr_array((np.array(list(edges.values()), np.int32), ends.T), shape=(sink + 1, sink + 1))
    spare = capacity - maximum_flow(capacity, source, sink).flow
    reached = breadth_first_order(spare > 0, source, return_predecessors=False)
    chosen = {int(vertex) - values for vertex in reached if values <= vertex < source}
    # Residual edges can reach a node that nothing reads.
    return segment.ancestors(segment.needs, saved=set(range(nodes)) - chosen)
