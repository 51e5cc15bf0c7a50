"""A block as a chain of segments, each with its menu of options."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator

from remat.compat.bodies import scan_arity
from remat.graph.ir import Value
from remat.loops.arithmetic import loop_options
from remat.planner.cost.block import HAS_BODIES, Block, inner_musts
from remat.planner.options.cuts import segment_bounds, stands_alone
from remat.planner.options.segments import model_of, op_cost, region_inputs, region_outputs
from remat.planner.solver.chain import Chain, Link
from remat.planner.solver.options import Option, plain_option, segment_options, undominated
from remat.planner.solver.segment import Must, Segment
from remat.planner.solver.steps import Choice, Tiles
from remat.planner.solver.sweeps import body_solutions
from remat.planner.tiling import Group
from remat.targets.chips import Hardware

_FINEST_TILING = 256


class Menus:
    """Builds chains. Segments that are alike, such as repeated layers, are solved once."""

    def __init__(self, hardware: Hardware, *, offload: bool = False, keep_fused: bool = True) -> None:
        self._hardware = hardware
        host = hardware.flops_per_host_byte
        price = 2 * host if offload and host else None
        self._menu = functools.partial(segment_options, offload_price=price, keep_fused=keep_fused)
        self._solved: dict[tuple[Segment, tuple[tuple[Tiles, ...], ...]], tuple[Option, ...]] = {}

    def chain(self, block: Block) -> Chain:
        bounds = segment_bounds(block)
        inputs = [[v for v in region_inputs(block, *bound) if v not in block.free] for bound in bounds]
        shared = shared_values(block, bounds)
        makers = {
            value: index for index, bound in enumerate(bounds) for value in region_outputs(block, *bound)
        }
        live = {value for value in block.graph.inputs if value not in block.free}
        seen: set[Value] = set()
        links = []
        for (start, stop), read in zip(bounds, inputs, strict=True):
            first_read = [value for value in read if value not in seen]
            seen.update(read)
            live = {value for value in live if block.last_use.get(value, -1) >= stop}
            # A value that several segments read is held until the first of them has run backward.
            held = sum(block.price_bytes(value) for value in first_read if value in shared)
            options = self._options(block, start, stop, shared)
            links.append(
                Link(
                    start,
                    stop,
                    tuple(dataclasses.replace(o, kept_bytes=o.kept_bytes + held) for o in options),
                    entering=tuple((makers.get(value, -1), block.price_bytes(value)) for value in first_read),
                    passing_bytes=sum(
                        block.gradient_bytes(v) if v in seen else block.size_bytes(v) for v in live
                    ),
                )
            )
            live.update(region_outputs(block, start, stop))
        return Chain(tuple(links), block.trips)

    def _options(self, block: Block, start: int, stop: int, shared: Collection[Value]) -> tuple[Option, ...]:
        def segment(tiles: tuple[Tiles, ...]) -> Segment:
            return model_of(block, start, stop, self._hardware, tiles=tiles, prepaid=shared).segment

        op = block.graph.ops[start]
        if stands_alone(block, start):
            if op.name in HAS_BODIES:
                return tuple(undominated(self._body_options(block, start, shared)))
            return (dataclasses.replace(plain_option(segment(())), forward_cost=None),)

        tilings = tuple(_tilings(block, start, stop))
        if (key := (segment(()), tilings)) not in self._solved:
            options = self._menu(key[0], ())
            for tiles in tilings:
                if any(block.groups[start + entry.offset].ends_in_loss for entry in tiles):
                    options.append(
                        dataclasses.replace(plain_option(segment(tiles), tiles), forward_cost=None)
                    )
                else:
                    options += self._menu(segment(tiles), tiles)
            self._solved[key] = tuple(undominated(options))
        return self._solved[key]

    def _body_options(self, block: Block, index: int, shared: Collection[Value]) -> Iterator[Option]:
        """Options for a scan, cond, shard_map or call, from plans for its bodies."""
        op, bodies = block.graph.ops[index], block.bodies(index)
        ladders = [body_solutions(self.chain(body)) for body in bodies]
        once = op.has_side_effects or bool(inner_musts(op) - {Must.RECOMPUTE})
        forward = op_cost(block, op, self._hardware)
        cotangents = sum(map(block.gradient_bytes, {*op.inputs, *op.outputs}))

        def option(kept: int, working: int, cost: int, choice: Choice) -> Option:
            return Option(kept, working + cotangents, cost, None if once else forward, forward, choice)

        if op.name != "scan":
            # Only one branch runs, but the residuals of all have a place.
            for rung in range(max(map(len, ladders))):
                picked = [ladder[min(rung, len(ladder) - 1)] for ladder in ladders]
                kept, working = (
                    sum(s.kept_bytes for s in picked),
                    max(s.peak_bytes - s.kept_bytes for s in picked),
                )
                yield option(
                    kept, working, max(s.cost for s in picked), Choice(bodies=tuple(s.steps for s in picked))
                )
            return

        (body,), (ladder,) = bodies, ladders
        consts, carries = scan_arity(op.eqn)
        read = {*op.inputs[:consts], *op.inputs[consts + carries :]}.difference(shared)
        held = sum(map(block.price_bytes, read))
        carry = sum(map(body.size_bytes, body.graph.inputs[consts : consts + carries]))
        for solution in ladder:
            cost, choice = body.trips * solution.cost, Choice(bodies=(solution.steps,))
            # Each backward trip starts by copying its slice out of what was kept.
            one_trip = solution.kept_bytes // body.trips
            yield option(held + solution.kept_bytes, one_trip + solution.working_bytes, cost, choice)
            for loop in () if once else loop_options(body.trips):
                if loop.replays:
                    inside = loop.bodies_held * one_trip + solution.working_bytes
                    yield option(
                        held + loop.carries_kept * carry,
                        (loop.carries_held - loop.carries_kept) * carry + inside,
                        cost + round(loop.replays * forward),
                        dataclasses.replace(choice, checkpoints=loop.checkpoints),
                    )


def shared_values(block: Block, bounds: Collection[tuple[int, int]]) -> frozenset[Value]:
    """The values that more than one segment takes as input."""
    readers = Counter(value for bound in bounds for value in region_inputs(block, *bound))
    return frozenset(value for value, count in readers.items() if count > 1)


def _tilings(block: Block, start: int, stop: int) -> Iterator[tuple[Tiles, ...]]:
    """Ever finer tilings of a segment. Each brings every group's largest value under one size."""
    groups = [block.groups[index] for index in range(start, stop) if index in block.groups]
    sizes = [_largest_bytes(block, group) for group in groups]
    found: dict[tuple[Tiles, ...], None] = {}
    for halvings in range(1, _FINEST_TILING.bit_length() if groups else 0):
        limit = max(sizes) / 2**halvings
        wanted = [(g, math.ceil(size / limit)) for g, size in zip(groups, sizes, strict=True) if size > limit]
        found[tuple(Tiles(group.start - start, *_way_and_count(group, count)) for group, count in wanted)] = (
            None
        )
    return iter(found)


def _largest_bytes(block: Block, group: Group) -> int:
    return max(block.size_bytes(v) for op in block.graph.ops[group.start : group.stop] for v in op.outputs)


def _way_and_count(group: Group, least: int) -> tuple[int, int]:
    """The best way that reaches `least` tiles, or else the one that comes closest."""
    offers = [(number, count) for number, way in enumerate(group.ways) for count in sorted(way.tile_counts())]
    return next((offer for offer in offers if offer[1] >= least), max(offers, key=lambda offer: offer[1]))
