"""Starting a search from the plan for a nearby shape.

That plan's decisions would be too mild for a larger shape and wasteful for a smaller one. What carries over
is how far the compiler's figure lay from the model's, and under which variant.
"""

from __future__ import annotations

from collections.abc import Hashable

from remat._latest import Latest
from remat.placement.hosts import several
from remat.planner.search.budgets import Bias
from remat.planner.verify.measuring import GradientStep

_NEAR = 2.5  # times the bytes that a forward pass makes


class Nearby:
    """The latest biases for one wrapped function, with and without nests."""

    def __init__(self) -> None:
        self._latest = Latest[Hashable, tuple[int, Bias]]()

    def recall(self, step: GradientStep, *, in_nests: bool) -> Bias:
        made_bytes, bias = self._latest.get(_key(step, in_nests), (0, Bias()))
        is_near = made_bytes / _NEAR <= step.program.made_bytes <= made_bytes * _NEAR
        # Every process must compile the same programs, whatever it has planned before.
        return bias if is_near and not several() else Bias()

    def note(self, step: GradientStep, bias: Bias, *, in_nests: bool) -> None:
        self._latest.note(_key(step, in_nests), (step.program.made_bytes, bias))


def _key(step: GradientStep, in_nests: bool) -> Hashable:
    names = tuple(op.name for op in step.program.normal_form[0].ops)
    return names, step.varied, step.splits, step.target.kind, in_nests
