"""Splitting an op by its axis maps: any subset of the positions along one comes from that subset alone.

The map (0, None, 0) of `x @ w` gives the split `x[tile] @ w`. The map (1, 0, SUMMED) gives
`x[:, tile] @ w[tile]`, with zeros in the rows that the last tile repeats, so that none counts twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from remat._types import Array
from remat.graph.axes.cuts import Cut, Split, Tile, at_full_size
from remat.graph.axes.following import AxisFollower
from remat.graph.ir import Op
from remat.graph.primitives.axis_maps import Summed


def split_mapped(op: Op, port: int, cut: Cut) -> Split | None:
    """The split in which the op's `port` has this cut, if one of its axis maps has that axis."""
    maps = op.traits.axes(op.params, op.shapes) if op.traits.axes else ()
    if (found := next((axes for axes in maps if axes[port] == cut.axis), None)) is None:
        return None
    states = [
        axis if axis is None or isinstance(axis, Summed) else replace(cut, axis=int(axis)) for axis in found
    ]
    cuts = tuple(state if isinstance(state, Cut) else None for state in states)
    inputs, outputs = cuts[: len(op.inputs)], tuple(states[len(op.inputs) :])
    if op.traits.fixed_size:
        return at_full_size(op, inputs, cuts[len(op.inputs) :])

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        if not isinstance(out := outputs[0], Cut):
            pairs = zip(inputs, operands, strict=True)
            return op.bind(*(cut.without_repeats(x, tile) if cut else x for cut, x in pairs))
        if op.name == "name":  # Under JAX_REMAT3 its equation is tied to one shape.
            return [checkpoint_name(operands[0], op.params["name"])]
        key = op.traits.shape_param
        return op.bind(*operands, **({key: out.tile_shape(op.shapes[-1], tile)} if key else {}))

    return Split(inputs, outputs, apply)


def split_exponents(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    """The equations of `frexp` and `ldexp` are tied to their shapes, but the functions make new ones."""

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        with op.context():
            return jnp.frexp(*operands) if op.name == "Frexp" else [jnp.ldexp(*operands)]

    split = split_mapped(op, port, cut)
    return split and Split(split.inputs, split.outputs, apply)


def split_kernel(prover: AxisFollower, op: Op, port: int, cut: Cut) -> Split | None:
    split = split_mapped(op, port, cut)
    # A tiled custom_vjp transposes its backward rule, which JAX cannot do to a kernel.
    return split and replace(split, drawback="is a kernel")
