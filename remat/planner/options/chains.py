"""A block as a chain of segments, each with its options.

A segment's options come from minimum cuts, for each of a few ever finer tilings. A scan, cond, shard_map or
call that keeps much is a segment by itself. Its options are the solutions of its body's own chain, and for a
scan, each of those again under every way of nesting the loop.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator

from remat.compat.bodies import scan_arity
from remat.graph.ir import Value
from remat.graph.toolkit import REBUILDABLE
from remat.loops.arithmetic import loop_options
from remat.planner.cost.times import op_cost
from remat.planner.options.cuts import segment_bounds, stands_alone
from remat.planner.options.replays import replay_of, unreplayed_reads, with_traffic
from remat.planner.options.segments import Translation
from remat.planner.options.tiled import TiledBlock
from remat.planner.options.totals import total_of
from remat.planner.solver.chain import Chain, Link
from remat.planner.solver.options import Option, plain_option, segment_options, undominated
from remat.planner.solver.segment import Segment
from remat.planner.solver.steps import Choice, Tiles
from remat.planner.solver.sweeps import body_solutions
from remat.planner.tiling import Group
from remat.planner.trace.musts import RUN_ONCE
from remat.planner.trace.normalise import inner_musts
from remat.targets.chips import Hardware

_FINEST_TILING = 256


class ChainBuilder:
    """Segments that are alike, such as repeated layers, are solved once."""

    def __init__(
        self, hardware: Hardware, *, offload: bool = False, keep_fused: bool = True, finely: bool = False
    ) -> None:
        self._hardware, self._finely = hardware, finely
        host = hardware.flops_per_host_byte
        self._offload_price = price = 2 * host if offload and host else None
        self._solve = functools.partial(segment_options, offload_price=price, keep_fused=keep_fused)
        self._solved: dict[tuple[Segment, tuple[tuple[Tiles, ...], ...]], tuple[Option, ...]] = {}

    def chain(self, block: TiledBlock) -> Chain:
        bounds = segment_bounds(block, finely=self._finely)
        inputs = [[v for v in block.inputs_of(*bound) if v not in block.free] for bound in bounds]
        shared = {value for value, readers in Counter(itertools.chain(*inputs)).items() if readers > 1}
        makers = {value: index for index, bound in enumerate(bounds) for value in block.outputs_of(*bound)}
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
            live.update(block.outputs_of(start, stop))
        return Chain(tuple(links), block.boundary.trips)

    def _options(
        self, block: TiledBlock, start: int, stop: int, shared: Collection[Value]
    ) -> tuple[Option, ...]:
        def segment(tiles: tuple[Tiles, ...]) -> Segment:
            return Translation(block, start, stop, self._hardware, tiles, prepaid=shared).segment

        def run_once(tiles: tuple[Tiles, ...]) -> Option:
            return dataclasses.replace(plain_option(segment(tiles), tiles), forward_cost=None)

        if stands_alone(block, start):
            if block.graph.ops[start].name in REBUILDABLE:
                return tuple(undominated(self._body_options(block, start, shared)))
            return (run_once(()),)

        tilings = tuple(dict.fromkeys(_tilings(block, start, stop)))
        if (key := (segment(()), tilings)) not in self._solved:
            options = self._solve(key[0], ())
            for tiles in tilings:
                has_loss = block.ends_in_loss(start, tiles)
                options += [run_once(tiles)] if has_loss else self._solve(segment(tiles), tiles)
            self._solved[key] = tuple(undominated(options))
        return self._solved[key]

    def _body_options(self, block: TiledBlock, index: int, shared: Collection[Value]) -> Iterator[Option]:
        """Options for a scan, cond, shard_map or call, from plans for its bodies."""
        op, bodies = block.graph.ops[index], block.bodies(index)
        sweeps = [body_solutions(self.chain(body)) for body in bodies]
        once = op.has_side_effects or bool(inner_musts(op) & RUN_ONCE)
        forward = op_cost(block, op, self._hardware)
        cotangents = sum(map(block.gradient_bytes, set(op.ports)))

        def option(kept: int, working: int, cost: int, choice: Choice) -> Option:
            return Option(kept, working + cotangents, cost, None if once else forward, forward, choice)

        if op.name != "scan":
            # Only one branch runs, but the residuals of all have a place.
            for rank in range(max(map(len, sweeps))):
                picked = [sweep[min(rank, len(sweep) - 1)] for sweep in sweeps]
                working = max(s.peak_bytes - s.kept_bytes for s in picked)
                choice = Choice(bodies=tuple(s.steps for s in picked))
                yield option(sum(s.kept_bytes for s in picked), working, max(s.cost for s in picked), choice)
            return

        (body,), (sweep,), trips = bodies, sweeps, bodies[0].boundary.trips
        consts, carries = scan_arity(op.eqn)
        carry = sum(map(body.size_bytes, body.graph.inputs[consts : consts + carries]))
        ports = range(consts, consts + carries)
        carried = tuple(port for port in ports if 32 * body.size_bytes(body.graph.inputs[port]) > carry)
        # Each level of a nest adds up the gradients of the constants in buffers of its own.
        summed = sum(map(block.size_bytes, block.active.intersection(op.inputs[:consts])))
        is_total = block.lines and not once and total_of(block, index) is not None
        # A replay competes with groups, which pay for their traffic. In nests it competes with other loops.
        price = with_traffic if block.tilings else op_cost
        replay = replay_of(body, functools.partial(price, hardware=self._hardware))
        read_again = sum(map(body.size_bytes, replay.reads & {body.graph.inputs[port] for port in ports}))

        def held(reads: Collection[Value]) -> int:
            """The constants and `xs` that stand behind these values of the body."""
            found = {op.inputs[p] for p, v in enumerate(body.graph.inputs) if v in reads and p not in ports}
            return sum(map(block.price_bytes, found.difference(shared)))

        everything, replayed = held(body.graph.inputs), held(replay.reads)
        for solution in sweep:
            direct = held(replay.reads & (body.invariant | unreplayed_reads(body, solution.steps)))
            cost, choice = trips * solution.cost, Choice(bodies=(solution.steps,))
            # Each backward trip starts by copying its slice out of what was kept.
            one_trip = solution.kept_bytes // trips
            yield option(direct + solution.kept_bytes, one_trip + solution.working_bytes, cost, choice)
            if is_total:
                gradients = sum(map(block.gradient_bytes, set(op.inputs)))
                working = one_trip + solution.working_bytes + cotangents - gradients + summed
                yield Option(
                    gradients, working, cost, None, 0, dataclasses.replace(choice, with_gradient=True)
                )
            if self._offload_price and carried and not once:
                sent = trips * sum(body.size_bytes(body.graph.inputs[port]) for port in carried)
                yield Option(
                    replayed + trips * carry - sent,
                    one_trip + solution.working_bytes + carry + cotangents,
                    cost + forward + round(self._offload_price * sent),
                    None,
                    0,
                    dataclasses.replace(choice, offloaded_inputs=carried),
                )
            for loop in () if once else loop_options(trips):
                if loop.replays:
                    inside = (
                        loop.bodies_held * one_trip + solution.working_bytes + (loop.replays - 1) * summed
                    )
                    whole, each = (everything, carry) if loop.replays > 1 else (replayed, read_again)
                    yield option(
                        whole + loop.carries_kept * each,
                        (loop.carries_held - loop.carries_kept) * carry + inside,
                        cost + (loop.replays - 1) * forward + trips * replay.cost,
                        dataclasses.replace(choice, checkpoints=loop.checkpoints),
                    )


def _tilings(block: TiledBlock, start: int, stop: int) -> Iterator[tuple[Tiles, ...]]:
    """Ever finer tilings of a segment. Each brings every group's largest value under one size."""
    groups = [block.groups[index] for index in range(start, stop) if index in block.groups]
    sizes = [_largest_bytes(block, group) for group in groups]
    for halvings in range(1, _FINEST_TILING.bit_length() if groups else 0):
        limit = max(sizes) / 2**halvings
        wanted = [(g, math.ceil(size / limit)) for g, size in zip(groups, sizes, strict=True) if size > limit]
        yield tuple(Tiles(group.start - start, *_way_and_count(group, count)) for group, count in wanted)


def _largest_bytes(block: TiledBlock, group: Group) -> int:
    return max(block.size_bytes(v) for op in block.graph.ops[group.start : group.stop] for v in op.outputs)


def _way_and_count(group: Group, least: int) -> tuple[int, int]:
    """The best way that reaches `least` tiles, or else the one that comes closest."""
    offers = [(number, count) for number, way in enumerate(group.ways) for count in sorted(way.tile_counts())]
    return next((offer for offer in offers if offer[1] >= least), max(offers, key=lambda offer: offer[1]))
