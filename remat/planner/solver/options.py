"""The options of a segment: its ways to trade bytes for time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from remat.planner.solver.mincut import replay_sets
from remat.planner.solver.segment import Fusion, Segment
from remat.planner.solver.steps import Choice, Tiles
from remat.planner.trace.musts import RUN_ONCE, Must

# A value below this share of the segment's largest is not worth an option, or a transfer, of its own.
_NEGLIGIBLE = 1 / 32
_BLUR = 1.02


@dataclass(frozen=True)
class Option:
    """One way to run a segment. All figures are estimates, and costs are times in units of one FLOP."""

    kept_bytes: int
    working_bytes: int
    cost: int
    forward_cost: int | None  # to run it again inside a nest; None if it must run only once
    refill_cost: int  # to make again only what it keeps, which is all that a nest's last segment needs
    choice: Choice


def segment_options(
    segment: Segment, tiles: tuple[Tiles, ...], *, offload_price: float | None = None, keep_fused: bool = True
) -> list[Option]:
    """Options for one tiling of a segment.

    `offload_price` is the cost of moving a byte to the host and back. Without `keep_fused`, only results that
    have a buffer anyway, such as a matmul's, are kept.
    """
    options = [] if any(node.must for node in segment.nodes) else [plain_option(segment, tiles)]
    hull = replay_sets(segment if keep_fused else _replaying_fused(segment))
    for replayed in _with_neighbours(segment, hull):
        options.append(_region_option(segment, tiles, replayed))
        if offload_price is not None:
            options.append(_offloading(segment, options[-1], replayed, offload_price))
    return options


def plain_option(segment: Segment, tiles: tuple[Tiles, ...] = ()) -> Option:
    """No region: JAX keeps every residual."""
    kept = segment.price_bytes(plain_kept(segment)) + sum(node.derived_bytes for node in segment.nodes)
    return _option(segment, frozenset(), Choice(tiles=tiles), kept)


def plain_kept(segment: Segment) -> frozenset[int]:
    """The residuals of plain JAX, but for those that the compiler rebuilds from smaller ones."""

    def rebuilt(index: int) -> bool:
        node = segment.nodes[index]
        grows = segment.price_bytes(node.outputs) > segment.price_bytes(node.inputs)
        return node.fusion is Fusion.ALIAS or (node.fusion is Fusion.CHEAP and grows)

    stored = {index for index in range(len(segment.nodes)) if segment.in_body or not rebuilt(index)}
    return segment.kept(segment.ancestors(segment.needs, stored))


def undominated(options: Iterable[Option]) -> list[Option]:
    """The options that no other beats on bytes kept, on peak and on cost at once, cheapest first."""
    best: list[Option] = []
    for option in sorted(options, key=lambda o: (o.cost, o.kept_bytes, o.working_bytes)):
        if not any(_beats(other, option) for other in best):
            best.append(option)
    return best


def _beats(a: Option, b: Option) -> bool:
    """Whether `a`, which costs no more, leaves `b` nothing to offer that the estimates could tell apart."""
    nests_as_well = b.forward_cost is None or (
        a.forward_cost is not None and a.cost + a.refill_cost <= _BLUR * (b.cost + b.refill_cost)
    )
    peaks_as_low = a.kept_bytes + a.working_bytes <= _BLUR * (b.kept_bytes + b.working_bytes)
    return a.kept_bytes <= _BLUR * b.kept_bytes and peaks_as_low and nests_as_well


def _replaying_fused(segment: Segment) -> Segment:
    nodes = (
        node if node.must or node.fusion is Fusion.OPAQUE else dataclasses.replace(node, must=Must.RECOMPUTE)
        for node in segment.nodes
    )
    return dataclasses.replace(segment, nodes=tuple(nodes))


def _with_neighbours(segment: Segment, hull: list[frozenset[int]]) -> Iterator[frozenset[int]]:
    """The hull, and each of its points with one large value dropped, which fills the steps between them."""
    large = _NEGLIGIBLE * max((slot.price_bytes for slot in segment.slots), default=0)
    pinned = {i for i, node in enumerate(segment.nodes) if node.must in RUN_ONCE}
    found = dict.fromkeys(hull)
    for replayed in hull:
        saved = _saved(segment, replayed)
        sizes = {index: segment.price_bytes(segment.nodes[index].outputs) for index in saved}
        for index in sorted(saved, key=lambda i: (-sizes[i], i))[:6]:
            if sizes[index] > large:
                found[segment.ancestors(segment.needs, saved - {index} | pinned)] = None
    return iter(found)


def _saved(segment: Segment, replayed: frozenset[int]) -> set[int]:
    return {segment.producers[value] for value in segment.kept(replayed) if value in segment.producers}


def _region_option(segment: Segment, tiles: tuple[Tiles, ...], replayed: frozenset[int]) -> Option:
    saved = [segment.nodes[index] for index in sorted(_saved(segment, replayed))]
    on_host = [node for node in saved if node.must is Must.OFFLOAD]
    choice = Choice(
        region=True,
        saved=tuple(node.offset for node in saved if node not in on_host),
        offloaded=tuple(node.offset for node in on_host),
        tiles=tiles,
    )
    kept = segment.kept(replayed).difference(*(node.outputs for node in on_host))
    return _option(segment, replayed, choice, segment.price_bytes(kept))


def _offloading(segment: Segment, option: Option, replayed: frozenset[int], price: float) -> Option:
    """`option` with its large values held in host memory."""
    kept = segment.kept(replayed)
    large = _NEGLIGIBLE * max((segment.slots[value].price_bytes for value in kept), default=0)
    inputs = [v for v in sorted(kept) if v not in segment.producers and segment.slots[v].price_bytes > large]
    nodes = [
        node
        for node in segment.nodes
        if node.offset in option.choice.saved and not node.must and segment.price_bytes(node.outputs) > large
    ]
    moved = segment.price_bytes(kept.intersection([*inputs, *(v for node in nodes for v in node.outputs)]))
    offsets = {node.offset for node in nodes}
    choice = dataclasses.replace(
        option.choice,
        saved=tuple(offset for offset in option.choice.saved if offset not in offsets),
        offloaded=tuple(sorted(offsets.union(option.choice.offloaded))),
        offloaded_inputs=tuple(inputs),
    )
    cost = option.cost + round(price * moved)
    return Option(option.kept_bytes - moved, option.working_bytes + moved, cost, None, 0, choice)


def _option(segment: Segment, replayed: frozenset[int], choice: Choice, kept_bytes: int) -> Option:
    once = any(node.must in RUN_ONCE for node in segment.nodes)
    return Option(
        kept_bytes=kept_bytes,
        working_bytes=segment.working_bytes(replayed),
        cost=segment.cost(replayed) + sum(node.surcharge for node in segment.nodes),
        forward_cost=None if once else segment.cost(range(len(segment.nodes))),
        refill_cost=segment.cost(segment.ancestors(segment.kept(replayed))),
        choice=choice,
    )
