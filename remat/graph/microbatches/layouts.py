"""Whether a part's trace arranges its entries as the whole's does, and works along the same axes.

JAX adds and drops reshapes and the like when an axis has length 1, so those cannot be paired one by one.
What counts is where each entry comes from. `repeat(w, n // 2)` is only a broadcast and a reshape, yet which
entry of `w` a row gets depends on where the row is.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from remat._types import Shape
from remat.graph.axes import Cut, Prover
from remat.graph.ir import Op
from remat.graph.primitives.axis_maps import Summed
from remat.graph.primitives.folds import Indices

# Two arrangements by strides that differ do so at most entries, so a few of those tell them apart.
_PLACES = np.random.default_rng(0).random(64)
_AXES = ("axes", "axis", "dimension", "dimensions")


class Arrangement(NamedTuple):
    """The layout ops that make a value and its twin, last first. `reader` is the site and port of an op."""

    ours: Sequence[Op]
    theirs: Sequence[Op]
    reader: tuple[Hashable, int] | None

    def agrees(self, prover: Prover, cut: Cut | None, share: Fraction) -> bool:
        """Whether the twin is the part's `share` of the value, given that of what both are made from."""
        ours, theirs = list[_Move](), [_Move(op, *_ends(op)) for op in self.theirs]
        shape = _ends(self.ours[0])[1] if self.ours else theirs[-1].source
        if math.prod(_ends(self.ours[-1])[0] if self.ours else shape) <= 1:
            return True
        for op in self.ours:
            split = prover.by_rule(op, 1, cut) if cut else None
            if cut and not split:
                return False
            (source, result), below = _ends(op), split.inputs[0] if split else None
            ours.append(_Move(op, part_shape(source, below, share), part_shape(result, cut, share)))
            cut = below
        count = math.prod(ours[0].result if ours else theirs[0].result)
        if count != math.prod(theirs[0].result if theirs else ours[0].result):
            return True  # Its reader is refused for that.
        places = (_PLACES * count).astype(np.int64)
        return not count or np.array_equal(_origins(ours, places), _origins(theirs, places))


class _Move(NamedTuple):
    op: Op
    source: Shape
    result: Shape


def part_shape(shape: Shape, cut: Cut | Summed | None, share: Fraction) -> Shape:
    if not isinstance(cut, Cut):
        return shape
    return (*shape[: cut.axis], int(shape[cut.axis] * share), *shape[cut.axis + 1 :])


def has_same_axes(op: Op, shapes: Sequence[Shape], twin: Op) -> bool:
    """Whether `twin` works along the axes that `op` would at these shapes, but for those of length 1.

    After `x.squeeze()`, axis 1 is another axis if there is only one row.
    """
    theirs = twin.shapes
    if op.name == "dot_general":
        sides = zip(
            shapes, theirs, *(each.params["dimension_numbers"][0] for each in (op, twin)), strict=False
        )
        return all(set(_long(a, ours)) == set(_long(b, others)) for a, b, ours, others in sides)
    key = next((key for key in _AXES if key in op.params), None)
    if key is None and op.name not in ("slice", "pad"):
        return True
    if any([n for n in a if n != 1] != [n for n in b if n != 1] for a, b in zip(shapes, theirs, strict=True)):
        return False
    port = max(range(len(shapes)), key=lambda port: (len(shapes[port]), math.prod(shapes[port])))
    return key is None or _long(shapes[port], op.params[key]) == _long(theirs[port], twin.params[key])


def _long(shape: Shape, axes: int | Iterable[int | str]) -> list[int]:
    """Which of the axes longer than 1 these are. A mesh's axes are none."""
    named = axes if isinstance(axes, Iterable) else [axes]
    own = {axis % len(shape) for axis in named if shape and isinstance(axis, int | np.integer)}
    return [place for place, axis in enumerate(a for a, n in enumerate(shape) if n != 1) if axis in own]


def _ends(op: Op) -> tuple[Shape, Shape]:
    shapes = op.shapes
    return shapes[0], shapes[-1]


def _origins(steps: Sequence[_Move], places: Indices) -> Indices:
    """Where the entries at these flat places come from."""
    for op, source, result in steps:
        order = op.params.get("permutation") or (op.name == "reshape" and op.params["dimensions"])
        if order:
            index = np.unravel_index(places, [source[axis] for axis in order])
            places = np.ravel_multi_index([index[place] for place in np.argsort(order)], source)
        elif not source:
            places = places * 0
        elif op.name in ("broadcast_in_dim", "tile"):
            index = np.unravel_index(places, result)
            axes = op.params.get("broadcast_dimensions", range(len(source)))
            places = np.ravel_multi_index([index[axis] for axis in axes], source, mode="wrap")
    return places
