"""From a program and a budget to the record of a plan.

The *floor* is the smallest of a few last resorts that do not depend on the budget. That is why a
`BudgetError`'s `minimum_bytes` always succeeds.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import jax

from remat._errors import BudgetError
from remat._units import FLOOR, Share
from remat.display.progress import progress
from remat.planner.explaining import explained, refusal
from remat.planner.search.levels import HOPELESS, Found, Level, Levels
from remat.planner.search.nearby import Nearby
from remat.planner.search.tuning import check_tunable, step_seconds
from remat.planner.solver.steps import Layout
from remat.planner.solver.sweeps import solutions
from remat.planner.storage.records import Options, Record
from remat.planner.trace.identity import Identity
from remat.planner.verify.hints import proved
from remat.planner.verify.measuring import GradientStep
from remat.planner.verify.setting import Setting
from remat.targets.measuring import Measurement

_WORTH_SKIPPING = 0.75  # of the forward pass, or a quarter of the step
_SURELY_SKIPPED = 1 / 8  # of what is expected


class Planner:
    """Makes plans for one program. It remembers its chains and measurements, so later budgets are cheap.

    A `judge` measures each layout in place of the gradient alone, as part of a larger program. Then use only
    the methods that give layouts. `nearby` links the searches for one function's shapes.
    """

    def __init__(
        self,
        step: GradientStep,
        options: Options,
        judge: Callable[[Layout], Measurement] | None = None,
        nearby: Nearby | None = None,
    ) -> None:
        self._step, self._program, self._options = step, step.program, options
        self._nearby = nearby or Nearby()
        self._judge = judge or (lambda layout: step.measure(step.planned(layout)))
        self._say: Callable[[str], None] = lambda text: None
        self._compiles = itertools.count(1)
        if options.tune:
            check_tunable(step)
        if options.offload and step.target.hardware.flops_per_host_byte is None:
            raise ValueError(
                "offload=True needs a device with memory apart from the host's, but this is for "
                f"{step.target.kind}. Leave it out, place the arguments on a GPU or TPU, or give device=."
            )

    @cached_property
    def unplanned(self) -> Measurement:
        return self._step.measure(self._as_given)

    @cached_property
    def _as_given(self) -> jax.stages.Traced:
        return self._step.traced(self._program.unplanned)

    def within(self, budget: int | Share, earlier: Record | None = None) -> Record:
        """The function as it is if that fits, or else as `earlier` has it, or else a new plan."""
        with progress(f"Planning {self._program.name}") as self._say:
            self._say("compiling it as it is")
            whole = self.unplanned.temp_bytes
            budget_bytes = int(budget.fraction * whole) if isinstance(budget, Share) else budget
            if budget == FLOOR:
                budget_bytes = self._least.temp_bytes
            # One for a tighter budget would recompute more than it need.
            hint = earlier.layout if earlier and earlier.budget_bytes >= budget_bytes else None
            for limit in _limits(self._step, budget_bytes):
                if self._options.tune and (tuned := self._fastest(limit, budget_bytes)):
                    return tuned
                if self.unplanned.fits(limit):
                    return self._record(None, budget_bytes)
                if earlier and hint and (measurement := _confirmed(self._step, hint, limit)):
                    record = self._record(Found(hint, measurement, 0), budget_bytes)
                    return replace(record, estimated_extra_time=earlier.estimated_extra_time)
                if found := self._cheapest(limit):
                    return self._record(found, budget_bytes)
            raise self._refusal(budget_bytes)

    def layout_within(self, limit_bytes: int) -> Layout | None:
        """The cheapest one that was measured to fit, if any was."""
        return found.layout if (found := self._cheapest(limit_bytes)) else None

    def fastest_layout(self, limit_bytes: int, *others: Layout) -> Layout:
        """Of `others` and the best of each family that fits, the one whose gradient alone runs fastest."""
        layouts = list(dict.fromkeys((*others, *self._rivals(limit_bytes))))
        seconds = self._timed(layouts)
        return layouts[seconds.index(min(seconds))]

    @property
    def floor_layout(self) -> Layout:
        return self._floor.layout

    def survey(self, count: int) -> list[Record]:
        """About `count` plans. All fit the device but perhaps the last, which is the function as it is."""
        with progress(f"Surveying {self._program.name}") as self._say:
            trials, chain = [self._floor], (top := self._tops[0]).chain
            found = solutions(chain, 4 * count)
            limit = next(_limits(self._step, max(self.unplanned.temp_bytes, chain.unplanned().peak_bytes)))
            if not self.unplanned.fits(limit) and (largest := self._cheapest(limit)):
                lower = [s for s in solutions(chain, 16 * count) if s.cost > largest.cost]
                found = [found[0], *(() if largest.layout.limit_bytes else lower)]
                trials.append(largest)
                count -= 1
            places = {round(n * (len(found) - 1) / (count - 1)) for n in range(1, count - 1)} - {0}
            trials += [top.found(top.search.measured(found[place])) for place in sorted(places)]
            fitting = [trial for trial in trials if not trial.measurement.refusal]
            if self.unplanned.refusal and not fitting:
                raise self._refusal(limit)
            plans = [self._record(trial, trial.measurement.temp_bytes) for trial in fitting]
            return [*plans, self._record(None, self.unplanned.temp_bytes)]

    @cached_property
    def _tops(self) -> list[Level]:
        """The compiler may time transfers so that they cost memory, so a search without any runs too."""
        offloads = (True, False) if self._options.offload else (False,)
        bias = self._nearby.recall(self._step, in_nests=False)
        return [Level(self._step, cache(self._measure), self._options.tile, each, bias) for each in offloads]

    @cached_property
    def _nests(self) -> list[Levels]:
        bias = self._nearby.recall(self._step, in_nests=True)
        return [Levels(top, bias) for top in self._tops] if self._options.tile else []

    def _cheapest(self, limit_bytes: int) -> Found | None:
        if (found := self._searched(limit_bytes)) and found.bias:
            self._nearby.note(self._step, found.bias, in_nests=bool(found.layout.limit_bytes))
        return found

    def _searched(self, limit_bytes: int) -> Found | None:
        """Nests take longer to plan, so they come second unless the model sees no other hope."""

        @cache
        def best(*searches: Level | Levels) -> Found | None:
            fitting = (found for search in searches if (found := search.within(limit_bytes)))
            return min(fitting, key=lambda found: found.cost, default=None)

        top = self._tops[0]
        if top.least_bytes <= HOPELESS * limit_bytes and (found := best(*self._tops)):
            if found.cost > top.forward_cost and (plain := top.by_hand()).measurement.fits(limit_bytes):
                found = min(plain, found, key=lambda each: each.cost)
            # Only nests keep each device to its own rows, and only they skip what a mask hides.
            if top.block.reduces_on_each_trip(found.layout.steps):
                return best(*self._nests) or found
            if self._nests and top.skippable_cost > _WORTH_SKIPPING * top.chain.forward_cost:
                # What is skipped is only known at run time, so they must win even if little is.
                most_cost = found.cost - (1 - _SURELY_SKIPPED) * top.skippable_cost
                return self._nests[0].within(limit_bytes, most_cost) or found
            return found
        found = best(*self._nests) or best(*self._tops)
        return found or (self._floor if self._floor.measurement.fits(limit_bytes) else None)

    def _rivals(self, limit_bytes: int) -> dict[Layout, Found]:
        """The best that fits of each family of plans, since the model errs most between families."""
        top = self._tops[0]
        searches: list[Level | Levels] = [*self._tops, replace(top, tile=False), *self._nests[:1]]
        found = [self._cheapest(limit_bytes), top.by_hand(), *(s.within(limit_bytes) for s in searches)]
        return {each.layout: each for each in found if each and each.measurement.fits(limit_bytes)}

    def _timed(self, layouts: Sequence[Layout | None]) -> list[float]:
        self._say(f"timing {len(layouts)} candidates")
        forms = [self._step.planned(layout) if layout else self._program.unplanned for layout in layouts]
        return step_seconds(self._step, forms)

    def _fastest(self, limit_bytes: int, budget_bytes: int) -> Record | None:
        fitting = [*[None] * self.unplanned.fits(limit_bytes), *self._rivals(limit_bytes).values()]
        if not fitting:
            return None
        seconds = self._timed([each.layout if each else None for each in fitting])
        fastest = fitting[seconds.index(min(seconds))]
        return replace(self._record(fastest, budget_bytes), tuned_seconds=tuple(sorted(seconds)))

    @cached_property
    def _floor(self) -> Found:
        levels = [*self._tops, *(nests.of_the_floor for nests in self._nests if nests.of_the_floor)]
        return min((level.floor for level in levels), key=lambda found: found.measurement.size)

    @property
    def _least(self) -> Measurement:
        """That of the floor, or of the function as it is if no plan needs less."""
        return min(self.unplanned, self._floor.measurement, key=lambda each: each.size)

    def _measure(self, layout: Layout) -> Measurement:
        self._say(f"compiling candidate {next(self._compiles)}")
        return self._judge(layout)

    @cached_property
    def _unplanned_flops(self) -> int:
        program = self._program
        is_bare = program.bare_jaxpr is program.jaxpr
        return self._step.flops(self._as_given if is_bare else program.unannotated)

    def _record(self, found: Found | None, budget_bytes: int) -> Record:
        """With nothing `found`, that of the function as it is."""
        bare = Record(
            identity=Identity.of(self._program),
            budget_bytes=budget_bytes,
            options=self._options,
            setting=Setting.of(self._step),
            unplanned_bytes=self.unplanned.temp_bytes,
            unplanned_is_estimate=bool(self.unplanned.refusal),
            unplanned_flops=self._unplanned_flops,
            layout=found.layout if found else None,
            estimated_extra_time=self._extra_time(found),
            unplanned_digest=self.unplanned.digest or self._step.digest(self._program.unplanned),
        )
        return explained(bare.measured(found.measurement if found else self.unplanned), self._step)

    def _extra_time(self, found: Found | None) -> float:
        """A backward pass takes twice as long as a forward pass."""
        return found.cost / max(3 * self._tops[0].forward_cost, 1) if found else 0.0

    def _refusal(self, budget_bytes: int) -> BudgetError:
        is_planned = self._least is not self.unplanned
        return refusal(self._step, budget_bytes, self.floor_layout, self._least, is_planned=is_planned)


def measured_again(record: Record, step: GradientStep) -> Record | None:
    """`record` with a new measurement, if its decisions are still sound and still fit."""
    found = _confirmed(step, record.layout, next(_limits(step, record.budget_bytes)))
    return record.measured(found) if found else None


def _confirmed(step: GradientStep, layout: Layout | None, limit_bytes: int) -> Measurement | None:
    measurement = (evaluate := proved(step, layout)) and step.measure(evaluate)
    return measurement if measurement and measurement.fits(limit_bytes) else None


def _limits(step: GradientStep, budget_bytes: int) -> Iterator[int]:
    """What to aim at, in turn. A plan that also fits the device beats one that only meets a larger budget."""
    if (room := step.room_bytes) is not None and 0 < room < budget_bytes:
        yield room
    yield budget_bytes
