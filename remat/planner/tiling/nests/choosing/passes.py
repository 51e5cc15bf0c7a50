"""Putting each op in the loops that need it, from the results backwards.

A loop asks for tiles of its operands, and the ops that make those join it. An op that several loops ask joins
each, or has its result stored. What is needed whole ends a loop of an earlier *pass*:

    y = (x - x.mean(0)) ** 2,  x = f(u)        pass 1:  for rows of u:  add up f(u)
    y.sum()                                    pass 2:  for rows of u:  add up (f(u) - mean) ** 2

*Levels* count passes from the end. Loops of one level over the same rows are one loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from remat.graph.axes import Cut
from remat.graph.ir import Op, Value
from remat.planner.tiling.nests.choosing.directions import best_step, outlook
from remat.planner.tiling.nests.choosing.survey import Survey
from remat.planner.tiling.nests.tiles.steps import Step


@dataclass(eq=False)
class Pass:
    """One loop over `rows`, which these `mesh_axes` split. `results` has the step that makes each."""

    level: int
    rows: range
    mesh_axes: tuple[tuple[str, int], ...]
    steps: list[Step] = field(default_factory=list)
    results: dict[Value, Step] = field(default_factory=dict)
    reverse: bool | None = None  # the order that its scans need

    def reads(self) -> list[tuple[Value, Cut | None]]:
        """What it takes from outside, and which part of that each tile sees."""
        made: set[Hashable] = set()
        found = {}
        for step in self.steps:
            found.update(dict.fromkeys(each for each in step.reads() if each not in made))
            made.update(() if step.is_sequential else step.makes())
            made.update(each for each in step.makes() if each[1])
        return list(found)


def arranged(survey: Survey) -> list[Op | Pass]:
    """The graph's work, in an order that can run."""
    arrangement = _Arrangement(survey)
    for op in reversed(survey.graph.ops):
        arrangement.place(op)
    for each in arrangement.passes:
        each.steps.reverse()
    ranked: list[tuple[int, int, Op | Pass]] = [(-each.level, 1, each) for each in arrangement.passes]
    ranked += [(-level, 0, op) for op, level in reversed(arrangement.wholes.items())]
    return [work for *_, work in sorted(ranked, key=lambda entry: entry[:2])]


class _Arrangement:
    """An op that runs whole does so just before the passes of its level."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.passes: list[Pass] = []
        self.wholes: dict[Op, int] = {}
        self._due = dict.fromkeys(survey.graph.outputs, -1)  # the level by which a value must exist whole
        self._asked: dict[Value, dict[tuple[Pass, Cut | None], None]] = defaultdict(dict)
        self._next_effect = -1

    def place(self, op: Op) -> None:
        offers: dict[Pass, dict[Hashable, Step | None]] = defaultdict(dict)
        for port, value in enumerate(op.outputs, len(op.inputs)):
            for loop, cut in self._asked[value]:
                step = self._offer(loop, op, port, cut)
                offers[loop][step and step.split.ports] = step
        joining = [(loop, step) for loop, steps in offers.items() for step in steps.values() if step]
        is_due = op.has_side_effects or any(value in self._due for value in op.outputs)
        # A backward rule that is not linear must get its whole cotangent at once.
        is_remade = not self.survey.remade.isdisjoint(op.outputs)
        is_shared = len(joining) > 1 and (not is_remade or any(step.split.nonlinear for _, step in joining))
        if is_due or is_shared or any(None in steps for steps in offers.values()):
            self._store(op, offers)
        else:
            for loop, step in joining:
                self._join(loop, step)

    def _offer(self, loop: Pass, op: Op, port: int, cut: Cut | None) -> Step | None:
        survey = self.survey
        if (step := survey.step(op, port, cut)) is None or not self._suits(loop, step):
            return None
        # At a small result the loop can end, and one along a better axis begin.
        is_small = all(survey.size(value) <= survey.limit for value in op.outputs)
        if is_small and survey.is_large(op) and not survey.generated.issuperset(op.inputs):
            best = best_step(survey, op, op.outputs)
            if best and best[1].is_much_better(outlook(survey, step, loop.rows)):
                return None
        return step

    def _suits(self, loop: Pass, step: Step) -> bool:
        if not step.is_sequential:
            return self.survey.sharding(step) in ((), loop.mesh_axes)
        in_order = loop.reverse in (None, step.op.params["reverse"])
        return in_order and not loop.mesh_axes and loop.rows == range(step.op.params["length"])

    def _store(self, op: Op, offers: dict[Pass, dict[Hashable, Step | None]]) -> None:
        """Make the op's results whole: in the first loop that reads them, in a new one, or with none."""
        levels = [self._due[value] for value in op.outputs if value in self._due]
        wanted = [value for value in op.outputs if value in self._due or self._asked[value]]
        if offers:
            first = max(offers, key=lambda loop: loop.level)
            step, *others = offers[first].values()
            later = [*levels, *(loop.level for loop in offers if loop is not first)]
            if step and not others and step.rows(wanted) == first.rows and max(later) < first.level:
                self._join(first, step, wanted)
                return
        level = max([*levels, *(loop.level for loop in offers)], default=-1)
        # A loop that ends in a scalar can make its gradient too.
        is_total = op.name == "reduce_sum" and not op.shapes[-1]
        if (self.survey.is_large(op) or is_total) and (best := best_step(self.survey, op, wanted)):
            self._join(self._pass_for(best[0], wanted, level + 1), best[0], wanted)
            return
        if op.has_side_effects:
            level = self._next_effect = max(level, self._next_effect)
        self.wholes[op] = level
        self._need(op.inputs, level)

    def _pass_for(self, step: Step, wanted: Sequence[Value], level: int) -> Pass:
        rows, mesh_axes = step.rows(wanted), self.survey.sharding(step)
        assert rows is not None
        assert mesh_axes is not None
        for loop in self.passes:
            if (loop.level, loop.rows, loop.mesh_axes) == (level, rows, mesh_axes) and self._suits(
                loop, step
            ):
                return loop
        self.passes.append(Pass(level, rows, mesh_axes))
        return self.passes[-1]

    def _join(self, loop: Pass, step: Step, results: Collection[Value] = ()) -> None:
        loop.steps.append(step)
        loop.results.update(dict.fromkeys(results, step))
        if step.is_sequential:
            loop.reverse = step.op.params["reverse"]
        for port, (value, cut) in enumerate(step.reads()):
            if cut or (value in self.survey.generated and port not in step.carries):
                self._asked[value][loop, cut] = None
            else:
                self._need([value], loop.level)

    def _need(self, values: Sequence[Value], level: int) -> None:
        self._due.update((value, max(level, self._due.get(value, level))) for value in values)
