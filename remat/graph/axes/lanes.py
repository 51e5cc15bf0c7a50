"""Rules for the ops that treat the entries along some axes independently and alike.

A lane is one such axis, followed through an op: its position in each input, then in each output. None is
an input that lacks the axis. Any subset of a lane's entries can be computed from that subset of the inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from jax.ad_checkpoint import checkpoint_name

from remat.graph.axes.cuts import SUMMED, Cut, Shape, Split, Summed, Tile, port_shapes
from remat.graph.ir import Op

Lane: TypeAlias = tuple[int | Summed | None, ...]
LaneRule: TypeAlias = Callable[[dict[str, Any], list[Shape]], Iterable[Lane]]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz
    complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor
    fma ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max
    min mul name ne neg nextafter not one_minus_square or polygamma population_count pow pvary real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta""".split()  # noqa: SIM905
)
SCATTERS = frozenset({"scatter", *(f"scatter-{how}" for how in ("add", "max", "min", "mul", "sub"))})


def split_along_lane(op: Op, port: int, cut: Cut) -> Split | None:
    """The split in which the op's `port` has this cut, if that axis lies in a lane."""
    shapes = port_shapes(op)
    for lane in LANES[op.name](op.params, shapes):
        if lane[port] == cut.axis:
            cuts: Any = [a if a is None or a is SUMMED else replace(cut, axis=int(a)) for a in lane]
            return _split(op, tuple(cuts[: len(op.inputs)]), tuple(cuts[len(op.inputs) :]), shapes[-1])
    return None


def _split(op: Op, inputs: tuple[Cut | None, ...], outputs: tuple[Cut | Summed, ...], shape: Shape) -> Split:
    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(out := outputs[0], Cut):
            pairs = zip(inputs, operands, strict=True)
            return op.bind(*(cut.without_repeats(x, tile) if cut else x for cut, x in pairs))
        if op.name == "name":  # Under JAX_REMAT3 its equation is tied to one shape.
            return [checkpoint_name(operands[0], op.params["name"])]
        key = _SHAPE_PARAMS.get(op.name)
        return op.bind(*operands, **({key: out.tile_shape(shape, tile)} if key else {}))

    return Split(inputs, outputs, apply)


def _elementwise(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    out = shapes[-1]
    if all(len(shape) in (0, len(out)) for shape in shapes):
        for axis, size in enumerate(out):
            yield tuple(axis if shape and shape[axis] == size else None for shape in shapes)


def _untouched(touched: Callable[[dict[str, Any], list[Shape]], Iterable[int]]) -> LaneRule:
    """For an op whose values are scalars or of one rank, and which works on the `touched` axes alone."""

    def rule(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
        rank = len(shapes[0])
        if rank and all(len(shape) in (0, rank) for shape in shapes):
            for axis in sorted(set(range(rank)) - {a % rank for a in touched(params, shapes)}):
                if all(shape[axis] == shapes[0][axis] for shape in shapes if shape):
                    yield tuple(axis if shape else None for shape in shapes)

    return rule


def _along(key: str) -> LaneRule:
    return _untouched(lambda params, shapes: [params.get(key, -1)])


def _padded(params: dict[str, Any], shapes: list[Shape]) -> list[int]:
    return [axis for axis, config in enumerate(params["padding_config"]) if any(config)]


def _pooled(params: dict[str, Any], shapes: list[Shape]) -> list[int]:
    keys = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    return [
        axis
        for axis, padding in enumerate(params["padding"])
        if any(padding) or any(params[key][axis] != 1 for key in keys)
    ]


def _dropping(key: str, dropped: Summed | None = None) -> LaneRule:
    """For an op that removes the axes in `params[key]` from its one input."""

    def rule(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
        gone = params[key] if isinstance(params[key], tuple) else (params[key],)
        for out, axis in enumerate(a for a in range(len(shapes[0])) if a not in gone):
            yield axis, *[out] * (len(shapes) - 1)
        if dropped:
            yield from ((axis, dropped) for axis in gone)

    return rule


def _stack(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    for axis in range(len(shapes[0])):
        yield *[axis] * (len(shapes) - 1), axis + int(axis >= params["axis"])


def _broadcast(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    source, out = shapes
    kept = {to: axis for axis, to in enumerate(params["broadcast_dimensions"]) if source[axis] == out[to]}
    return ((kept.get(axis), axis) for axis in range(len(out)))


def _transpose(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    return ((axis, out) for out, axis in enumerate(params["permutation"]))


def _dot(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    (left_sum, right_sum), (left_batch, right_batch) = params["dimension_numbers"]
    kept: list[Lane] = [*zip(left_batch, right_batch, strict=True)]
    kept += [(a, None) for a in range(len(shapes[0])) if a not in (*left_sum, *left_batch)]
    kept += [(None, a) for a in range(len(shapes[1])) if a not in (*right_sum, *right_batch)]
    yield from ((*pair, out) for out, pair in enumerate(kept))
    yield from ((*pair, SUMMED) for pair in zip(left_sum, right_sum, strict=True))


def _convolution(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    image, kernel, out = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield image[0], None, out[0]
        if params["feature_group_count"] == 1:
            yield None, kernel[0], out[1]


def _scatter(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    numbers, (operand, _, updates, _) = params["dimension_numbers"], shapes
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(operand)) if axis not in dropped]
    for axis, window in zip(windows, numbers.update_window_dims, strict=True):
        if updates[window] == operand[axis] and axis not in numbers.scatter_dims_to_operand_dims:
            yield axis, None, window, axis
    indexed = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for axis, batch in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        yield axis, batch, indexed[batch], axis


LANES: dict[str, LaneRule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("argmax", "argmin", "reduce_max", "reduce_min", "reduce_prod"), _dropping("axes")),
    **dict.fromkeys(("reduce_and", "reduce_or", "reduce_xor"), _dropping("axes")),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), _along("axis")),
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), _untouched(_pooled)),
    **dict.fromkeys(SCATTERS, _scatter),
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    # A start index is clamped to 0 on an axis that the window fills.
    "dynamic_slice": _untouched(lambda params, shapes: ()),
    "dynamic_update_slice": _untouched(lambda params, shapes: ()),
    "pad": _untouched(_padded),
    "reduce_sum": _dropping("axes", SUMMED),
    "rev": _untouched(lambda params, shapes: params["dimensions"]),
    "sort": _along("dimension"),
    "split": _along("axis"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "tile": _untouched(lambda params, shapes: ()),
    "top_k": _along("axis"),
    "transpose": _transpose,
    "unstack": _dropping("axis"),
}

# The parameter that spells out the result's shape.
_SHAPE_PARAMS = {"broadcast_in_dim": "shape", "dynamic_slice": "slice_sizes"}
