"""The prover, with its rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from remat.graph.axes.cuts import Cut, Split
from remat.graph.axes.following import AxisFollower
from remat.graph.axes.rules import bodies, custom_rules, draws, indexing, mapped
from remat.graph.ir import Op
from remat.graph.primitives.axis_maps import SUMMED
from remat.graph.primitives.traits import SplitRule

_BY_BODIES: dict[SplitRule, Callable[[AxisFollower, Op, Mapping[int, Cut]], Split | None]] = {
    "checkpoint": bodies.split_checkpoint,
    "cond": bodies.split_cond,
    "custom_jvp": custom_rules.split_custom_rule,
    "custom_vjp": custom_rules.split_custom_rule,
    "expansion": bodies.split_expansion,
    "linear_solve": bodies.split_linear_solve,
    "scan": bodies.split_scan,
    "while": bodies.split_while,
}
_BY_PORT: dict[SplitRule, Callable[[AxisFollower, Op, int, Cut], Split | None]] = {
    "bits": draws.split_bits,
    "convolution": indexing.split_convolution,
    "exponents": mapped.split_exponents,
    "gather": indexing.split_gather,
    "iota": indexing.split_iota,
    "kernel": mapped.split_kernel,
    "keys": draws.split_per_key,
    "pad": indexing.split_pad,
    "reshape": indexing.split_reshape,
    "scatter": indexing.split_scatter,
    "slice": indexing.split_slice,
    "tile": indexing.split_tile,
}


class Prover(AxisFollower):
    """Proves parts of one graph separable, by the rules that the table of primitives names."""

    def by_rule(self, op: Op, port: int, cut: Cut) -> Split | None:
        name = op.traits.split
        if name in _BY_PORT:
            split = _BY_PORT[name](self, op, port, cut)
        else:
            split = _BY_BODIES[name](self, op, {port: cut}) if name in _BY_BODIES else None
            split = split or mapped.split_mapped(op, port, cut)
        adds_flags = split and split.outputs == (SUMMED,) and op.avals[-1].dtype == bool
        return None if adds_flags else split

    def jointly(self, op: Op, cuts: Mapping[int, Cut]) -> Split | None:
        name, rows = op.traits.split, {cut.rows(op.shapes[port]) for port, cut in cuts.items()}
        is_joint = self.runs_tiles and len(rows) == 1 and not op.has_side_effects
        return _BY_BODIES[name](self, op, cuts) if is_joint and name in _BY_BODIES else None
