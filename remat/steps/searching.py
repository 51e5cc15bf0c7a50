"""From a limit to the remedies that meet it, the mildest first.

    1. the function as it is
    2. a plan for each marked loss, which recomputes and tiles
    3. with `offload`, both again with the optimizer's state on the host

Each loss has the planner's own search, but what is measured is the whole step. Several losses take turns:
the largest has what it can use while the others are at their least, and so on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from remat.display.progress import Show
from remat.planner.planning import Planner
from remat.planner.solver.steps import Layout
from remat.steps.whole import Limits, Remedies, WholeStep
from remat.targets.measuring import Measurement, device_bytes


class StepSearch:
    """The remedies for one call. Those of `floor` do not depend on the limit, so their size always fits."""

    def __init__(self, step: WholeStep, limits: Limits, say: Show) -> None:
        self.step, self.limits, self._say = step, limits, say
        self._compiles = itertools.count(1)
        self._planners: dict[tuple[Remedies, str], Planner] = {}

    def fits(self, remedies: Remedies) -> bool:
        refused, size_bytes = self.size(remedies)
        return not refused and size_bytes <= self.limits.memory_bytes

    def size(self, remedies: Remedies) -> tuple[bool, int]:
        """A key under which whatever the device and the host can hold comes first."""
        if not self.step.is_measured(remedies):
            self._say(f"compiling candidate {next(self._compiles)}")
        held, most = self.step.holdings(remedies), self.limits.host_memory_bytes
        return bool(held.refusal) or (most is not None and held.host_bytes > most), held.total_bytes

    def within(self) -> Remedies | None:
        """The cheapest remedies that were found to fit."""
        *others, last = self._starts()
        for start in (*(each for each in others if self._room(each) > 0), last):
            if self.fits(start):
                return start
            if self.fits(planned := self._planned(start, self._cheapest)):
                return planned
        return self.floor() if self.fits(self.floor()) else None

    def floor(self) -> Remedies:
        start = self._starts()[-1]
        planned = self._planned(start, lambda planner, _: planner.floor_layout)
        return min((start, planned), key=self.size)

    def likely_floor(self) -> Remedies:
        """A guess at the floor that costs no compilation."""
        start = self._starts()[-1]
        for key, loss in self.step.losses.items():
            planner = Planner(
                loss.step, replace(loss.options, offload=self._offloads(key)), lambda _: Measurement(0)
            )
            start = start.planning(key, planner.floor_layout)
        return start

    def _starts(self) -> list[Remedies]:
        """The function as it is, and then with as much state on the host as that has room for."""
        step, most = self.step, self.limits.host_memory_bytes
        on_host = set(step.as_it_is.on_host)
        movable = step.movable if self.limits.offload and step.has_host else []
        for n in sorted(movable, key=lambda n: -device_bytes(step.structs[n])):
            if most is None or step.host_bytes(on_host | {n}) <= most:
                on_host.add(n)
        return list(dict.fromkeys((step.as_it_is, Remedies(on_host=tuple(sorted(on_host))))))

    def _planned(self, start: Remedies, choose: Callable[[Planner, int], Layout]) -> Remedies:
        losses = self.step.losses
        found = replace(self.likely_floor(), on_host=start.on_host) if len(losses) > 1 else start
        for key in sorted(losses, key=lambda key: -losses[key].made_bytes):
            found = found.planning(key, choose(self._planner(found, key), self._room(start)))
        return found

    @staticmethod
    def _cheapest(planner: Planner, room_bytes: int) -> Layout:
        return (planner.layout_within(room_bytes) if room_bytes > 0 else None) or planner.floor_layout

    def _planner(self, others: Remedies, key: str) -> Planner:
        held = self.limits.memory_bytes - self._room(others)

        def judge(layout: Layout) -> Measurement:
            refused, size_bytes = self.size(others.planning(key, layout))
            return Measurement(size_bytes - held, refusal="It does not fit." * refused)

        if (others, key) not in self._planners:
            loss = self.step.losses[key]
            options = replace(loss.options, offload=self._offloads(key))
            self._planners[others, key] = Planner(loss.step, options, judge)
        return self._planners[others, key]

    def _offloads(self, key: str) -> bool:
        return self.step.has_host and (self.limits.offload or self.step.losses[key].options.offload)

    def _room(self, remedies: Remedies) -> int:
        """An estimate of what the arguments, the results and the gradients leave for a loss's temporaries."""
        step = self.step
        held = step.estimated_holdings(remedies.on_host)
        gradient_bytes = max((loss.gradient_bytes for loss in step.losses.values()), default=0)
        # Gradients that are not results themselves can use the memory of those until the end.
        return self.limits.memory_bytes - held.argument_bytes - max(held.result_bytes, gradient_bytes)
