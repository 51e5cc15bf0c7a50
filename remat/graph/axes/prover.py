"""The prover, with its rules."""

from __future__ import annotations

from collections.abc import Callable

from remat.graph.axes.cuts import Cut, Split
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.rules import bodies, custom_rules, indexing, mapped
from remat.graph.ir import Op
from remat.graph.primitives.axis_maps import SUMMED
from remat.graph.primitives.traits import SplitRule

_RULES: dict[SplitRule, Callable[[AxisFollower, Op, int, Cut], Split | None]] = {
    "checkpoint": bodies.split_checkpoint,
    "cond": bodies.split_cond,
    "convolution": indexing.split_convolution,
    "custom_jvp": custom_rules.split_custom_rule,
    "custom_vjp": custom_rules.split_custom_rule,
    "gather": indexing.split_gather,
    "iota": indexing.split_iota,
    "kernel": mapped.split_kernel,
    "keys": mapped.split_per_key,
    "linear_solve": bodies.split_linear_solve,
    "reshape": indexing.split_reshape,
    "scan": bodies.split_scan,
    "scatter": indexing.split_scatter,
    "slice": indexing.split_slice,
    "tile": indexing.split_tile,
    "while": bodies.split_while,
}


class Prover(AxisFollower):
    """Proves parts of one graph separable, by the rules that the table of primitives names."""

    def by_rule(self, op: Op, port: int, cut: Cut) -> Split | None:
        name = op.traits.split
        split = _RULES[name](self, op, port, cut) if name else mapped.split_mapped(op, port, cut)
        adds_flags = split and SUMMED in split.outputs and op.avals[len(op.inputs)].dtype == bool
        return None if adds_flags else split
