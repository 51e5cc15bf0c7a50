"""Rules for the ops that treat the entries along some axes independently and alike.

A lane is one such axis, followed through an op: its position in each input, then in each output. None is
an input that lacks the axis. Any subset of a lane's entries can be computed from that subset of the inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from jax import lax
from jax.ad_checkpoint import checkpoint_name

from remat.graph.axes.cuts import SUMMED, Cut, Shape, Split, Summed, Tile, at_full_size, port_shapes
from remat.graph.ir import Op

Lane: TypeAlias = tuple[int | Summed | None, ...]
LaneRule: TypeAlias = Callable[[dict[str, Any], list[Shape]], Iterable[Lane]]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz
    complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor
    fma ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max
    min mul name ne neg nextafter not one_minus_square or polygamma population_count pow pvary real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta acospi asinpi atan2pi
    atanpi cospi exp2m1 fmuladd igamma_grad_a log2p1 mulhi polynomial random_gamma_grad
    regularized_incomplete_beta sinpi tanpi""".split()  # noqa: SIM905
)
SCATTERS = frozenset({"scatter", *(f"scatter-{how}" for how in ("add", "max", "min", "mul", "sub"))})


def split_along_lane(op: Op, port: int, cut: Cut, rule: LaneRule | None = None) -> Split | None:
    """The split in which the op's `port` has this cut, if that axis lies in a lane."""
    shapes = port_shapes(op)
    for lane in (rule or LANES[op.name])(op.params, shapes):
        if lane[port] == cut.axis:
            cuts: Any = [a if a is None or a is SUMMED else replace(cut, axis=int(a)) for a in lane]
            return _split(op, tuple(cuts[: len(op.inputs)]), tuple(cuts[len(op.inputs) :]), shapes[-1])
    return None


def _split(op: Op, inputs: tuple[Cut | None, ...], outputs: tuple[Any, ...], shape: Shape) -> Split:
    if op.name in _FIXED_SIZE:
        return at_full_size(op, inputs, outputs)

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
        if any(padding) or any(params[key][axis] != 1 for key in keys if key in params)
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


def _reduce(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    """`lax.reduce` has as many initial values and results as operands."""
    count = len(shapes) // 3
    for out, axis in enumerate(a for a in range(len(shapes[0])) if a not in params["dimensions"]):
        yield *[axis] * count, *[None] * count, *[out] * count


def leading(shapes: list[Shape], count: int) -> Iterator[Lane]:
    """The first `count` axes, which all values but scalars share. An input may be broadcast along one."""
    for axis, size in enumerate(shapes[-1][:count]):
        if all(not shape or shape[axis : axis + 1] in ((size,), (1,)) for shape in shapes):
            yield tuple(axis if shape and shape[axis] == size else None for shape in shapes)


def _batched(core: int) -> LaneRule:
    """For an op on a stack of problems, each of which takes the last `core` axes of the first input."""
    return lambda params, shapes: leading(shapes, len(shapes[0]) - core)


def _triangular_solve(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    rank = len(shapes[0])
    yield from leading(shapes, rank - 2)
    if len(shapes[1]) == rank:  # Each right-hand side is solved by itself.
        sides = rank - 1 if params["left_side"] else rank - 2
        yield None, sides, sides


def _tridiagonal_solve(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    rank = len(shapes[0])
    yield from leading(shapes, rank - 1)
    yield None, None, None, rank, rank


def _search(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    _, queries, out = shapes
    for axis in range(len(queries)):
        is_shared = axis < params["batch_dims"]
        if is_shared and axis < params["dimension"]:
            yield axis, axis, axis
        elif not is_shared:
            yield None, axis, axis + len(out) - len(queries)


def one_by_one(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    """For an op that hands each input on as a result."""
    count = len(shapes) // 2
    for port, shape in enumerate(shapes[:count]):
        for axis in range(len(shape)):
            yield tuple(axis if other % count == port else None for other in range(len(shapes)))


def _concatenate(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    yield from _along("dimension")(params, shapes)
    axis = params["dimension"]
    if sum(shape[axis] > 0 for shape in shapes[:-1]) == 1:  # As `jnp.pad` does to an axis that it leaves.
        yield tuple(axis if shape[axis] else None for shape in shapes)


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
            yield image[1], kernel[1], SUMMED


def _scatter(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    numbers, (operand, _, updates, _) = params["dimension_numbers"], shapes
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(operand)) if axis not in dropped]
    for axis, window in zip(windows, numbers.update_window_dims, strict=True):
        is_clipped = params["mode"] == lax.GatherScatterMode.CLIP  # To 0, where the window fills the axis.
        if updates[window] == operand[axis] and (
            is_clipped or axis not in numbers.scatter_dims_to_operand_dims
        ):
            yield axis, None, window, axis
    indexed = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for axis, batch in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        yield axis, batch, indexed[batch], axis


_DECOMPOSITIONS = """cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr
    schur svd symmetric_product tridiagonal""".split()  # noqa: SIM905
_POOLS = """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter select_and_scatter_add""".split()  # noqa: SIM905

LANES: dict[str, LaneRule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("argmax", "argmin", "reduce_max", "reduce_min", "reduce_prod"), _dropping("axes")),
    **dict.fromkeys(("reduce_and", "reduce_or", "reduce_xor"), _dropping("axes")),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), _along("axis")),
    **dict.fromkeys(("Frexp", "Ldexp"), _elementwise),
    **dict.fromkeys(_DECOMPOSITIONS, _batched(2)),
    **dict.fromkeys(_POOLS, _untouched(_pooled)),
    **dict.fromkeys(SCATTERS, _scatter),
    "Nonzero": lambda params, shapes: leading(shapes, min(params["axes"], default=0)),
    "SearchSorted": _search,
    "approx_top_k": _along("reduction_dimension"),
    "bitcast_convert_type": lambda params, shapes: leading(shapes, min(map(len, shapes))),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    # A start index is clamped to 0 on an axis that the window fills.
    "dynamic_slice": _untouched(lambda params, shapes: ()),
    "dynamic_update_slice": _untouched(lambda params, shapes: ()),
    "fft": _untouched(lambda params, shapes: range(-len(params["fft_lengths"]), 0)),
    "layout_constraint": _elementwise,
    "lu_pivots_to_permutation": _batched(1),
    "pad": _untouched(_padded),
    "reduce": _reduce,
    "reduce_sum": _dropping("axes", SUMMED),
    "rev": _untouched(lambda params, shapes: params["dimensions"]),
    "sort": _along("dimension"),
    "split": _along("axis"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "tile": _untouched(lambda params, shapes: ()),
    "top_k": _along("axis"),
    "transpose": _transpose,
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": _tridiagonal_solve,
    "unstack": _dropping("axis"),
}

# Their equations hold the types of their operands, or say where the whole operand must lie.
_FIXED_SIZE = frozenset({"Frexp", "Ldexp", "Nonzero", "SearchSorted", "device_put", "pallas_call"})

# The parameter that spells out the result's shape.
_SHAPE_PARAMS = {"broadcast_in_dim": "shape", "dynamic_slice": "slice_sizes"}
