"""`plan`: from a loss and a budget to a `Plan`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from remat._errors import BudgetError
from remat._units import Share, Size, parse_budget, show_bytes
from remat.display.progress import progress
from remat.planner import explain
from remat.planner.block import Block
from remat.planner.emit import evaluator, worth_respelling
from remat.planner.hardware import hardware_of
from remat.planner.identity import Identity, Setting
from remat.planner.measure import Meter
from remat.planner.menus import Menus
from remat.planner.plans import Plan
from remat.planner.program import Argnums, Program
from remat.planner.search import Search, Trial
from remat.planner.solver.chain import Chain
from remat.planner.solver.steps import Layout, Steps
from remat.planner.solver.sweeps import solutions
from remat.regions.fence import FENCE_NEEDED


def plan(
    fun: Callable[..., Any],
    *args: Any,
    budget: Size,
    argnums: Argnums = 0,
    has_aux: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    tile: bool = True,
    offload: bool = False,
) -> Plan:
    """Find the cheapest way for the gradient of `fun(*args, **kwargs)` to fit in `budget`.

    It compiles the gradient a few times and runs nothing, so the arguments may be `ShapeDtypeStruct`s of any
    size, placed on any devices. See `auto` for the options.

    >>> import jax, jax.numpy as jnp
    >>> def loss(ws, x):
    ...     for w in ws:
    ...         x = jnp.tanh(x @ w)
    ...     return x.sum()
    >>> ws, x = [jax.ShapeDtypeStruct((64, 64), "f")] * 16, jax.ShapeDtypeStruct((4096, 64), "f")
    >>> plan(loss, ws, x, budget="12MiB").peak_bytes <= 12 * 2**20
    True

    Raises:
        BudgetError: If no plan fits. Its `minimum_bytes` is a budget that does.
    """
    wanted = parse_budget(budget)
    program = Program(fun, args, kwargs)
    return Planner.of(program, Options(argnums, has_aux, tile, offload)).within(wanted)


@dataclass(frozen=True)
class Options:
    argnums: Argnums
    has_aux: bool
    tile: bool
    offload: bool


class Planner:
    """Makes plans for one program. It remembers its menus and measurements, so later budgets come cheaply."""

    def __init__(self, meter: Meter, options: Options) -> None:
        self._meter, self._program, self._options = meter, meter.program, options
        self._hardware = hardware_of(meter.device_kind)
        self._say: Callable[[str], None] = lambda text: None
        self._compiles = itertools.count(1)
        if options.offload and self._hardware.flops_per_host_byte is None:
            raise ValueError(
                "offload=True needs a device with memory apart from the host's, but this is for "
                f"{meter.device_kind}. Leave it out, or place the arguments on a GPU or TPU."
            )

    @classmethod
    def of(cls, program: Program, options: Options) -> Planner:
        return cls(Meter.checked(program, options.argnums, options.has_aux), options)

    @cached_property
    def unplanned_bytes(self) -> int:
        return self._meter.peak_bytes(self._program.unplanned)

    def within(self, budget: int | Share) -> Plan:
        with progress(f"Planning {self._program.name}") as self._say:
            self._say("compiling it as it is")
            budget_bytes = (
                int(budget.fraction * self.unplanned_bytes) if isinstance(budget, Share) else budget
            )
            if self.unplanned_bytes <= budget_bytes:
                return self._plan(None, budget_bytes)
            if trials := [trial for search in self._searches if (trial := search.within(budget_bytes))]:
                return self._plan(min(trials, key=lambda trial: trial.solution.cost), budget_bytes)
            raise self._refusal(budget_bytes)

    def survey(self, count: int) -> list[Plan]:
        """About `count` measured plans, the floor and the function as it is among them."""
        with progress(f"Surveying {self._program.name}") as self._say:
            found = solutions(self.chain, 4 * count)
            places = {round(step * (len(found) - 1) / (count - 1)) for step in range(1, count - 1)} - {0}
            between = [self._searches[0].measured(found[place]) for place in sorted(places)]
            plans = [self._plan(trial, trial.peak_bytes) for trial in (self._floor, *between)]
            return [*plans, self._plan(None, self.unplanned_bytes)]

    def floor_bytes(self) -> int:
        """The lowest budget that is sure to succeed."""
        return max(2, min(self.unplanned_bytes, self._floor.peak_bytes))  # a budget of 1 is refused

    @cached_property
    def _block(self) -> Block:
        return self._program.block(
            self._meter.varied, self._meter.splits, is_loss=True, tile=self._options.tile
        )

    @cached_property
    def chain(self) -> Chain:
        return Menus(self._hardware, offload=self._options.offload).chain(self._block)

    @cached_property
    def _searches(self) -> list[Search]:
        """The compiler may time transfers so that they cost memory, so a search without any runs too."""
        staying = [Menus(self._hardware).chain(self._block)] if self._options.offload else []
        return list(map(self._search, (self.chain, *staying), (self._options.offload, False)))

    @property
    def _floor(self) -> Trial:
        return min((search.floor for search in self._searches), key=lambda trial: trial.peak_bytes)

    def _search(self, chain: Chain, offload: bool) -> Search:
        fences = (False,) if self._meter.device_kind != "cpu" else (True,) if FENCE_NEEDED else (False, True)
        matmuls_only = Menus(self._hardware, offload=offload, keep_fused=False)
        return Search(chain, lambda: matmuls_only.chain(self._block), self._measure, fences)

    def _measure(self, steps: Steps, fence: bool) -> int:
        self._say(f"compiling candidate {next(self._compiles)}")
        return self._meter.peak_bytes(evaluator(self._program, self._block, self._layout(steps, fence)))

    def _layout(self, steps: Steps, fence: bool) -> Layout:
        return Layout(steps, fence, self._options.tile, worth_respelling(self._meter))

    @cached_property
    def _unplanned_flops(self) -> int:
        return self._meter.flops(self._program.unannotated)

    def _plan(self, trial: Trial | None, budget_bytes: int) -> Plan:
        rows: tuple[explain.Decision, ...] = ()
        notes: tuple[str, ...] = ("The function fits as it is, so the plan changes nothing.",)
        if trial is not None:
            rows = explain.decisions(self._block, trial.solution.steps, self._hardware)
            notes = explain.notes(self._block, trial.solution.steps)
        return Plan(
            peak_bytes=trial.peak_bytes if trial else self.unplanned_bytes,
            budget_bytes=budget_bytes,
            unplanned_bytes=self.unplanned_bytes,
            extra_flops=sum(row.flops for row in rows),
            unplanned_flops=self._unplanned_flops,
            rows=rows,
            notes=(*notes, *explain.guesses(self._program.normal_form[0])),
            identity=Identity.of(self._program),
            setting=Setting.of(self._meter, self._options.argnums),
            layout=self._layout(trial.solution.steps, trial.fence) if trial else None,
            _made_here=True,
        )

    def _refusal(self, budget_bytes: int) -> BudgetError:
        floor = self.floor_bytes()
        causes = explain.floor_causes(self._block, self._floor.solution.steps, self._hardware)
        return BudgetError(
            f"The budget is {show_bytes(budget_bytes)}, but the smallest plan for {self._program.name} needs "
            f"{show_bytes(floor)} ({floor} bytes). These lines set that floor:\n"
            + "".join(f"  {cause}\n" for cause in causes)
            + "Raise the budget, or shrink the batch or those values.",
            minimum_bytes=floor,
        )
