"""How many rows a pass takes at a time."""

from __future__ import annotations

import math

from remat.graph.axes import Cut
from remat.graph.ir import Value
from remat.planner.tiling.nests.choosing.passes import Pass
from remat.planner.tiling.nests.choosing.survey import Survey
from remat.planner.tiling.nests.tiles.skipping import masks_in
from remat.planner.tiling.nests.tiles.steps import Step

_LEAST_SQUARE_TILES = 8
_LEAST_SKIPPED_ROWS = 128  # below which a trip costs more than skipping it saves
LEAST_SKIPPED_LENGTH = _LEAST_SQUARE_TILES * _LEAST_SKIPPED_ROWS


def avoided_bytes(survey: Survey, loop: Pass, step: Step) -> int:
    """The largest thing that a step makes only a tile of."""
    if not any(step.split.ports):
        return 0
    made = (value for value, cut in step.makes() if isinstance(cut, Cut) and value not in loop.results)
    return max([0 if step.is_sequential else survey.hidden(step.op), *map(survey.size, made)])


def tile_size(survey: Survey, loop: Pass) -> int:
    """As many as bring each value under the limit, or more where a loop within can do the rest for less."""
    length = len(loop.rows)
    largest = max(avoided_bytes(survey, loop, step) for step in loop.steps)
    if largest <= survey.limit:
        return length
    size = max(1, length * survey.limit // largest)
    heavy = _heavy(survey, loop, largest)
    shared = {value for step in heavy for value, cut in step.reads() if not cut} - survey.generated
    # Thin tiles would spend their time reading what is not sliced, such as all the keys for a few queries.
    # Nor does a mask ever hide one of them whole.
    is_masked = any(masks_in(survey.graph, [step.op for step in heavy]))
    if is_masked or sum(map(survey.size, shared)) > survey.limit:
        across = min(_longest_other_axis(survey, step) for step in heavy)
        if across > _LEAST_SQUARE_TILES * size:
            size = max(size, min(math.isqrt(size * across), length // _LEAST_SQUARE_TILES))
    least = 1 if loop.reverse is not None else -(-size // 2)  # a scan cannot step back
    fitting = (each for each in range(size, least - 1, -1) if not length % each)
    return next(fitting, -(-length // -(-length // size)))


def square_bytes(survey: Survey, loop: Pass, size: int) -> int | None:
    """If `size` rows are a strip of a masked matrix, the size of the squares that may be skipped."""
    largest = max(avoided_bytes(survey, loop, step) for step in loop.steps)
    heavy, length = _heavy(survey, loop, largest), len(loop.rows)
    masks = {mask.op for mask in masks_in(survey.graph, [step.op for step in heavy])}
    across = [_longest_other_axis(survey, step) for step in heavy if step.op in masks]
    if not across or min(across) < _LEAST_SQUARE_TILES * size or size < _LEAST_SKIPPED_ROWS:
        return None
    return largest * size // length * size // min(across)


def _heavy(survey: Survey, loop: Pass, largest: int) -> list[Step]:
    return [step for step in loop.steps if any(step.split.ports) and 4 * survey.weight(step.op) > largest]


def _longest_other_axis(survey: Survey, step: Step) -> int:
    """The length of the longest further axis along which the step's largest value can be tiled."""

    def size(entry: tuple[int, Value]) -> int:
        return survey.size(entry[1]) if isinstance(step.split.ports[entry[0]], Cut) else 0

    port, _ = max(enumerate(step.op.ports), key=size)
    cut = step.split.ports[port]
    others = (axis for axis in range(len(step.op.shapes[port])) if isinstance(cut, Cut) and axis != cut.axis)
    return max((step.op.shapes[port][a] for a in others if survey.step(step.op, port, Cut(a))), default=1)
