"""From a limit to the remedies that meet it, the mildest first.

    1. the function as it is
    2. a plan for each marked loss, which recomputes and tiles
    3. loops over tiles round the large values of all other work
    4. with `offload`, all of that again with the optimizer's state on the host

Each loss has the planner's own search, but what is measured is the whole step. Several losses take turns:
the largest has what it can use while the others are at their least, and so on.

Compilations take most of the time, so a candidate is only traced if its estimate is well above that of one
that missed. Estimates can be twice too high, so they are compared with each other and never with the limit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from remat.display.progress import Show
from remat.planner.planning import Planner
from remat.planner.search.nearby import Nearby
from remat.planner.solver.steps import Layout
from remat.steps.state import largest_value_bytes
from remat.steps.whole import Limits, Remedies, WholeStep
from remat.targets.measuring import Measurement, device_bytes

_LEAST_VALUE_BYTES = 2**12
_NEGLIGIBLE = 64  # times smaller than the arguments and the results
_LEAST_GAIN = 0.9  # of the temporaries, for smaller tiles to be worth another try
_HOPELESS = 2  # times the estimate of one candidate that missed
_UNLIKELY = 1.01  # times those of two
_CONTENDERS = 3  # of the last resorts
_WIDELY_MAPPED = 8  # times a loss's own values, from which a loop over its copies is tried before a plan


class StepSearch:
    """The remedies for one call. Its last resorts do not depend on the limit, so the floor always fits."""

    def __init__(self, step: WholeStep, limits: Limits, say: Show, nearby: Nearby | None = None) -> None:
        self.step, self.limits, self._say, self._nearby = step, limits, say, nearby
        self._compiles = itertools.count(1)
        self._misses: set[Remedies] = set()

    def size(self, remedies: Remedies) -> float:
        """Its total bytes, or infinity if the device or the host cannot hold it."""
        if not self.step.is_measured(remedies):
            self._say(f"compiling candidate {next(self._compiles)}")
        held, most = self.step.holdings(remedies), self.limits.host_memory_bytes
        if held.total_bytes > self.limits.memory_bytes and not held.refusal:
            self._misses.add(remedies)
        return math.inf if held.refusal or (most is not None and held.host_bytes > most) else held.total_bytes

    def fits(self, remedies: Remedies) -> bool:
        return not self._is_hopeless(remedies) and self.size(remedies) <= self.limits.memory_bytes

    def afresh(self) -> StepSearch:
        """One that takes just the course of a first call's. It compiles nothing twice."""
        return StepSearch(self.step, self.limits, self._say)

    @cached_property
    def cheapest(self) -> Remedies | None:
        """The mildest remedies that were found to fit."""
        *others, last = self._starts
        for start in (*(each for each in others if self._room(each) > 0), last):
            if self.fits(start):
                return start
            ways = [self._planned, self._tiled_and_planned]
            if self._tileable_bytes > self._room(start):  # No plan for a loss shrinks a value of other work.
                ways.reverse()
            is_wide = self._mapped_bytes >= _WIDELY_MAPPED * self._loss_value_bytes
            ways.insert(0 if is_wide else len(ways), self._tiled_across_copies)
            if found := next(filter(None, (way(start) for way in ways)), None):
                return found
        return self.floor if self.size(self.floor) <= self.limits.memory_bytes else None

    def tuned(self, remedies: Remedies) -> Remedies:
        """`remedies`, which fit, with the plan that runs fastest for each loss that asks for that."""
        for key, layout in remedies.layouts:
            if self.step.losses[key].options.tune:
                planner = self._planner(key, self._judge(remedies, key), tune=True)
                remedies = remedies.planning(
                    key, planner.fastest_layout(max(self._room(remedies), 0), layout)
                )
        return remedies

    @cached_property
    def floor(self) -> Remedies:
        """The smallest, as measured, of the few last resorts that are estimated to be."""
        estimate, start = self.step.estimated_bytes, self._starts[-1]
        contenders = self._last_resorts
        if not self._offloads:
            ranked = dict.fromkeys((self.likeliest, *sorted(contenders, key=estimate)))
            close = [each for each in ranked if estimate(each) <= _HOPELESS * estimate(self.likeliest)]
            contenders = close[:_CONTENDERS]
        return min(
            [start] * self.step.is_measured(start) + contenders,
            key=lambda each: (self.size(each), self.step.holdings(each).total_bytes),
        )

    @cached_property
    def likeliest(self) -> Remedies:
        """The last resort that is likeliest to be the floor, which takes no compilation to tell."""
        start = self._starts[-1]
        rivals = (
            self._in_tiles(self._at_least(start, -1), self._tileable_bytes)[-1],
            self._at_least(start, 0),
            self._in_tiles(start, self._mapped_bytes)[-1],
        )
        return min(rivals, key=self.step.estimated_bytes)

    @cached_property
    def _last_resorts(self) -> list[Remedies]:
        """Those that may need the least, the more drastic first."""
        start = self._starts[-1]
        count = max(map(len, self._last_layouts.values()), default=0)
        return [
            *self._in_tiles(start, self._mapped_bytes),
            *(self._at_least(start, n) for n in range(count)),
            *self._in_tiles(self._at_least(start, -1), self._tileable_bytes),
        ][::-1]

    def _in_tiles(self, start: Remedies, value_bytes: int) -> list[Remedies]:
        """`start`, and then with ever smaller tiles of its values, of which the largest has this size."""
        limits = (self._least_value_bytes * times for times in (64, 16, 4, 1))
        return [start, *(replace(start, largest_value_bytes=n) for n in limits if n < value_bytes)]

    def _is_hopeless(self, remedies: Remedies) -> bool:
        if not self._misses or self._offloads or self.step.is_measured(remedies):
            return False
        own = self.step.estimated_bytes(remedies)
        least, *others = sorted(map(self.step.estimated_bytes, self._misses))
        return own > _HOPELESS * least or (bool(others) and own > _UNLIKELY * others[0])

    @property
    def _offloads(self) -> bool:
        """If so, estimates rank badly, since the compiler may time transfers so that they cost memory."""
        asked = self.limits.offload or any(loss.options.offload for loss in self.step.losses.values())
        return asked and self.step.has_host

    @cached_property
    def _starts(self) -> list[Remedies]:
        """The function as it is, and then with as much state on the host as that has room for."""
        step, most = self.step, self.limits.host_memory_bytes
        on_host = set(step.as_it_is.on_host)
        movable = step.movable if self.limits.offload and step.has_host else []
        for n in sorted(movable, key=lambda n: -device_bytes(step.structs[n])):
            if most is None or step.host_bytes(on_host | {n}) <= most:
                on_host.add(n)
        return list(dict.fromkeys((step.as_it_is, Remedies(on_host=tuple(sorted(on_host))))))

    def _room(self, remedies: Remedies) -> int:
        """An estimate of what the arguments, the results and the gradients leave for other temporaries."""
        held = self.step.estimated_holdings(remedies.on_host)
        gradient_bytes = max((loss.gradient_bytes for loss in self.step.losses.values()), default=0)
        # Gradients that are not results themselves can use the memory of those until the end.
        return self.limits.memory_bytes - held.argument_bytes - max(held.result_bytes, gradient_bytes)

    def _planned(self, start: Remedies) -> Remedies | None:
        losses, room = self.step.losses, self._room(start)
        if not losses or room <= 0:
            return None
        found = self._at_least(start, -1) if len(losses) > 1 else start
        for key in sorted(losses, key=lambda key: -losses[key].step.program.made_bytes):
            if layout := self._planner(key, self._judge(found, key)).layout_within(room):
                found = found.planning(key, layout)
        return found if self.fits(found) else None

    def _judge(self, others: Remedies, key: str) -> Callable[[Layout], Measurement]:
        """Measures the whole step, and leaves out what a loss's own model does not count."""
        held = self.limits.memory_bytes - self._room(others)

        def judge(layout: Layout) -> Measurement:
            if self._is_hopeless(remedies := others.planning(key, layout)):
                size_bytes = max(self.step.estimated_bytes(remedies), self.limits.memory_bytes + 1)
                return Measurement(size_bytes - held)
            is_refused = self.size(remedies) == math.inf
            temp_bytes = max(1, self.step.holdings(remedies).total_bytes - held)
            return Measurement(temp_bytes, refusal="It does not fit." * is_refused)

        return judge

    def _planner(self, key: str, judge: Callable[[Layout], Measurement], tune: bool = False) -> Planner:
        loss = self.step.losses[key]
        offload = self.step.has_host and (self.limits.offload or loss.options.offload)
        return Planner(loss.step, replace(loss.options, offload=offload, tune=tune), judge, self._nearby)

    @cached_property
    def _last_layouts(self) -> dict[str, list[Layout]]:
        """For each loss, all that its planner would measure to find the floor."""

        def asked(key: str) -> list[Layout]:
            layouts: dict[Layout, Measurement] = {}
            _ = self._planner(key, lambda layout: layouts.setdefault(layout, Measurement(0))).floor_layout
            return list(layouts)

        return {key: asked(key) for key in self.step.losses}

    def _at_least(self, start: Remedies, number: int) -> Remedies:
        """`start`, with each loss under that one of its last resorts."""
        for key, layouts in self._last_layouts.items():
            start = start.planning(key, layouts[min(number, len(layouts) - 1)])
        return start

    def _tiled_and_planned(self, start: Remedies) -> Remedies | None:
        if self._room(start) <= 0 or self._least_value_bytes >= self._tileable_bytes:
            return None
        tiled = self._tiled(self._at_least(start, -1), self._tileable_bytes)
        return tiled and (self._planned(tiled) or tiled)

    def _tiled_across_copies(self, start: Remedies) -> Remedies | None:
        """No plan for a loss can split the axis of a `vmap` round it, as in per-example gradients."""
        is_useless = self._room(start) <= 0 or self._least_value_bytes >= self._mapped_bytes
        return None if is_useless else self._tiled(start, self._mapped_bytes)

    def _tiled(self, start: Remedies, value_bytes: int) -> Remedies | None:
        """The largest tiles that fit. Temporaries shrink with them, until something else sets the peak."""
        room, least_bytes, misses = self._room(start), math.inf, 0
        limit = _power_of_two(min(room, value_bytes) / 2)
        while misses < 2 and limit >= _LEAST_VALUE_BYTES:
            if self.fits(tiled := replace(start, largest_value_bytes=limit)):
                return tiled
            if not self.step.is_measured(tiled):
                limit //= 2
                continue
            temp_bytes = self.step.holdings(tiled).temp_bytes
            misses = misses + 1 if temp_bytes > _LEAST_GAIN * least_bytes else 0
            least_bytes = min(least_bytes, temp_bytes)
            limit = _power_of_two(limit * min(max(room / max(temp_bytes, 1), 1 / 8), 1 / 2))
        return None

    @property
    def _least_value_bytes(self) -> int:
        held = self.step.estimated_holdings(self._starts[-1].on_host)
        return max(_LEAST_VALUE_BYTES, _power_of_two(held.total_bytes / _NEGLIGIBLE))

    @cached_property
    def _tileable_bytes(self) -> int:
        """The size of the largest value that is no marked loss's to plan, or 0 if none is worth a loop."""
        step = self.step
        if not step.losses:
            return largest_value_bytes(step.graph, differentiated=True)
        largest = largest_value_bytes(step.graph, differentiated=False)
        is_allowed = all(loss.options.tile for loss in step.losses.values())
        # An optimizer's values are about as large as its arguments, so tiles would gain little.
        argument_bytes = max(map(step.graph.size_bytes, step.graph.inputs), default=0)
        return largest if is_allowed and largest > 2 * argument_bytes else 0

    @cached_property
    def _mapped_bytes(self) -> int:
        """The size of the largest value, if a `vmap` has made that larger than any of a marked loss, or 0."""
        losses = self.step.losses.values()
        if not losses or not all(loss.options.tile for loss in losses):
            return 0
        largest = largest_value_bytes(self.step.graph, differentiated=True)
        return largest if largest >= 2 * self._loss_value_bytes and largest > self._tileable_bytes else 0

    @cached_property
    def _loss_value_bytes(self) -> int:
        """The size of the largest operand or value of any marked loss."""
        graphs = [loss.step.program.normal_form[0] for loss in self.step.losses.values()]
        operands = [each.size_bytes(value) for each in graphs for value in (*each.inputs, *each.constants)]
        made = [largest_value_bytes(each, differentiated=True) for each in graphs]
        return max(operands + made, default=0)


def _power_of_two(most: float) -> int:
    return int(2 ** (int(most).bit_length() - 1))
