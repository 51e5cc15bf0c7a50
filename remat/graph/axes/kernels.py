"""Rules for the batch axis of cuDNN's attention, and for an axis that `vmap` gave to a Pallas kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from remat.graph.axes.cuts import SUMMED, Cut, Shape, Split
from remat.graph.axes.lanes import Lane, LaneRule, split_along_lane
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Op

if TYPE_CHECKING:
    from remat.graph.axes.proof import Prover

# Operands of cuDNN's attention. Those that a call does not use are empty.
_BIAS, _PAGE_TABLES, _COTANGENT = 3, slice(8, 10), 12
_CUDNN_BACKWARD = "dot_product_attention_bwd_wrapper"
_SPLASH_BACKWARD = tuple(f"splash_{kind}_{of}" for kind in ("mha", "mqa") for of in ("dq", "dkv"))


def split_kernel(prover: Prover, op: Op, port: int, cut: Cut) -> Split | None:
    split = split_along_lane(op, port, cut, KERNELS[op.name])
    # A tiled custom_vjp transposes its backward rule, which JAX cannot do to a kernel.
    return split and replace(split, drawback="is a kernel")


def cotangent_ports(op: Op) -> tuple[int, ...]:
    """The inputs in which an attention's backward kernel is linear, all at once. Other ops have none."""
    if op.name == _CUDNN_BACKWARD:
        return (_COTANGENT,)
    if op.name == "pallas_call" and (op.params["name"] or "").startswith(_SPLASH_BACKWARD):
        # After q, k, v and the logsumexp: the output's cotangent, and its product with the output.
        return tuple(port for port, var in enumerate(op.eqn.invars) if is_inexact(var.aval))[-2:]
    return ()


def _cudnn(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    # Its dropout has a fixed seed, and a score_mod or a page table may tell the examples apart.
    if params["dropout_rate"] or params.get("score_mod") or any(0 not in s for s in shapes[_PAGE_TABLES]):
        return
    batch = shapes[0][:1]
    lane: list[Any] = [0 if shape[:1] == batch else None for shape in shapes]
    shared = [port for port, shape in enumerate(shapes) if lane[port] is None and 0 not in shape]
    if shared and shapes[_BIAS][0] == 1:
        if "is_training" not in params and params["variadic_args"][1]:  # The last result is its gradient.
            lane[shared.pop()] = SUMMED
        shared.remove(_BIAS)
    if not shared:
        yield tuple(lane)


def _pallas(params: dict[str, Any], shapes: list[Shape]) -> Iterator[Lane]:
    """A kernel cannot see the grid axes that `vmap` adds. Each picks one row of the operands that have it."""
    grid = params["grid_mapping"]
    scalars = [None] * (len(shapes) - len(grid.block_mappings))
    for step in grid.vmapped_dims:
        axes = [_axis_of(block.index_map_jaxpr, step) for block in grid.block_mappings]
        if None not in axes[grid.num_inputs :]:
            yield *scalars, *axes


def _axis_of(index_map: Any, step: int) -> int | None:
    jaxpr = index_map.jaxpr
    return next((axis for axis, var in enumerate(jaxpr.outvars) if var is jaxpr.invars[step]), None)


KERNELS: dict[str, LaneRule] = {
    _CUDNN_BACKWARD: _cudnn,
    "dot_product_attention_fwd_wrapper": _cudnn,
    "pallas_call": _pallas,
}
