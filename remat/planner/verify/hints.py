"""Proving that a plan's decisions are sound for a program.

Decisions name ops by position. They may come from an older planner that ordered ops in another way, or from
a trace with other constants and derivative rules. So none is taken on trust: whatever passes here gives the
program's own gradients, and a measurement then says whether it fits.
"""

from __future__ import annotations

import itertools

from remat.loops.arithmetic import loop_options
from remat.planner.cost.block import HAS_BODIES, Block, inner_musts
from remat.planner.emit.evaluation import evaluator
from remat.planner.options.segments import model_of, region_inputs
from remat.planner.solver.segment import Must
from remat.planner.solver.steps import Layout, Nest, Span, Steps, Tiles, spans_of
from remat.planner.trace.program import Evaluate
from remat.planner.verify.measuring import Meter
from remat.targets.chips import hardware_of

_RUN_ONCE = {Must.SAVE, Must.OFFLOAD}


def block_of(meter: Meter, tile: bool) -> Block:
    return meter.program.block(meter.varied, meter.splits, is_loss=True, tile=tile)


def proved(meter: Meter, layout: Layout | None) -> Evaluate | None:
    """The meter's program as `layout` has it, or None if that is not sound."""
    if layout is None:
        return meter.program.unplanned
    if not is_sound(block := block_of(meter, layout.tile), layout.steps):
        return None
    return evaluator(meter.program, block, layout, meter)


def is_sound(block: Block, steps: Steps) -> bool:
    """Whether `steps` run each op, tile only what is proved, and repeat nothing that must run once."""
    spans = [(s, isinstance(step, Nest)) for step in steps for s in spans_of(step)]
    bounds = [0, *(bound for span, _ in spans for bound in (span.start, span.stop)), len(block.graph.ops)]
    in_order = all(a <= b for a, b in itertools.pairwise(bounds)) and bounds[::2] == bounds[1::2]
    return in_order and all(_is_sound(block, span, nested) for span, nested in spans)


def _is_sound(block: Block, span: Span, nested: bool) -> bool:
    choice, ops = span.choice, block.graph.ops[span.start : span.stop]
    if (nested or choice.region or choice.checkpoints) and any(op.has_side_effects for op in ops):
        return False
    musts = {block.must(op) for op in ops}.union(*map(inner_musts, ops))
    if (nested or choice.checkpoints) and musts & _RUN_ONCE:
        return False
    if choice.bodies:
        return len(ops) == 1 and _has_sound_bodies(block, span)
    inputs = range(len(region_inputs(block, span.start, span.stop)))
    return (
        all(position in inputs for position in choice.offloaded_inputs)
        and all(_is_offered(block, span, tiles) for tiles in choice.tiles)
        and (not any(map(block.must, ops)) or _keeps_musts(block, span))
    )


def _has_sound_bodies(block: Block, span: Span) -> bool:
    op, choice = block.graph.ops[span.start], span.choice
    if op.name not in HAS_BODIES or len(bodies := block.bodies(span.start)) != len(choice.bodies):
        return False
    nestings = [loop.checkpoints for loop in loop_options(bodies[0].trips)] if op.name == "scan" else []
    return choice.checkpoints in (None, *nestings) and all(map(is_sound, bodies, choice.bodies))


def _is_offered(block: Block, span: Span, tiles: Tiles) -> bool:
    group = block.groups.get(span.start + tiles.offset)
    if group is None or tiles.offset < 0 or group.stop > span.stop or tiles.way not in range(len(group.ways)):
        return False
    return tiles.count in group.ways[tiles.way].tile_counts()


def _keeps_musts(block: Block, span: Span) -> bool:
    choice = span.choice
    segment = model_of(block, span.start, span.stop, hardware_of("cpu"), tiles=choice.tiles).segment
    held = {i for i, node in enumerate(segment.nodes) if node.offset in choice.saved + choice.offloaded}
    replayed = segment.ancestors(segment.needs, held)
    broken = (
        (node.must in _RUN_ONCE and index in replayed)
        or (node.must in (Must.RECOMPUTE, Must.OFFLOAD) and node.offset in choice.saved)
        for index, node in enumerate(segment.nodes)
    )
    return (choice.region or span.stop == span.start + 1) and not any(broken)
