"""Proving that a plan's decisions are sound for a program.

Decisions name ops by position. They may come from an older planner that ordered ops in another way, or from
a trace with other constants and derivative rules. So none is taken on trust: whatever passes here gives the
program's own gradients, and a measurement then says whether it fits.
"""

from __future__ import annotations

import itertools

from remat._types import FlatFunction
from remat.graph.toolkit import REBUILDABLE
from remat.loops.arithmetic import loop_options
from remat.planner.options.segments import Translation
from remat.planner.options.tiled import TiledBlock
from remat.planner.options.totals import total_of
from remat.planner.solver.steps import Layout, Nest, Span, Steps, Tiles, spans_of
from remat.planner.trace.musts import RUN_ONCE, Must
from remat.planner.trace.normalise import inner_musts
from remat.planner.verify.measuring import GradientStep
from remat.targets.chips import hardware_of


def proved(step: GradientStep, layout: Layout | None) -> FlatFunction | None:
    """The step's program as `layout` has it, or None if that is not sound."""
    if layout is None:
        return step.program.unplanned
    return step.planned(layout) if is_sound(step.block_of(layout), layout.steps) else None


def is_sound(block: TiledBlock, steps: Steps) -> bool:
    """Whether `steps` run each op, tile only what is proved, and repeat nothing that must run once."""
    spans = [(s, isinstance(step, Nest)) for step in steps for s in spans_of(step)]
    bounds = [0, *(bound for span, _ in spans for bound in (span.start, span.stop)), len(block.graph.ops)]
    in_order = all(a <= b for a, b in itertools.pairwise(bounds)) and bounds[::2] == bounds[1::2]
    return in_order and all(_is_sound(block, span, nested) for span, nested in spans)


def _is_sound(block: TiledBlock, span: Span, nested: bool) -> bool:
    choice, ops = span.choice, block.graph.ops[span.start : span.stop]
    is_replayed = (
        nested or choice.checkpoints or choice.with_gradient or (choice.bodies and choice.offloaded_inputs)
    )
    if (is_replayed or choice.region) and any(op.has_side_effects for op in ops):
        return False
    musts = {block.must(op) for op in ops}.union(*map(inner_musts, ops))
    if is_replayed and musts & RUN_ONCE:
        return False
    if choice.bodies:
        return len(ops) == 1 and _has_sound_bodies(block, span)
    inputs = range(len(block.inputs_of(span.start, span.stop)))
    return (
        all(position in inputs for position in choice.offloaded_inputs)
        and all(_is_offered(block, span, tiles) for tiles in choice.tiles)
        and (not any(map(block.must, ops)) or _keeps_musts(block, span))
    )


def _has_sound_bodies(block: TiledBlock, span: Span) -> bool:
    op, choice = block.graph.ops[span.start], span.choice
    if op.name not in REBUILDABLE or len(bodies := block.bodies(span.start)) != len(choice.bodies):
        return False
    if choice.with_gradient and total_of(block, span.start) is None:
        return False
    loops = loop_options(bodies[0].boundary.trips) if op.name == "scan" else ()
    is_offered = choice.checkpoints in (None, *(loop.checkpoints for loop in loops))
    return is_offered and all(map(is_sound, bodies, choice.bodies))


def _is_offered(block: TiledBlock, span: Span, tiles: Tiles) -> bool:
    group = block.groups.get(span.start + tiles.offset)
    if group is None or tiles.offset < 0 or group.stop > span.stop or tiles.way not in range(len(group.ways)):
        return False
    return tiles.count in group.ways[tiles.way].tile_counts()


def _keeps_musts(block: TiledBlock, span: Span) -> bool:
    choice = span.choice
    segment = Translation(block, span.start, span.stop, hardware_of("cpu"), choice.tiles).segment
    replayed = segment.replayed(choice)
    broken = (
        (node.must in RUN_ONCE and index in replayed)
        or (node.must in (Must.RECOMPUTE, Must.OFFLOAD) and node.offset in choice.saved)
        for index, node in enumerate(segment.nodes)
    )
    return (choice.region or span.stop == span.start + 1) and not any(broken)
