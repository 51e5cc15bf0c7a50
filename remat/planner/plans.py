"""`plan`, and the `Plan` that it returns."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar, cast

import jax

from remat._types import Function, PyTree
from remat._units import Size, parse_budget, show_bytes
from remat.display.tables import Displayed, Table
from remat.planner.emit.explain import decision_table, sharding_notes
from remat.planner.planning import Planner
from remat.planner.reuse import AppliedPlans
from remat.planner.storage import files
from remat.planner.storage.records import Options, Record
from remat.planner.trace.operands import mesh_of
from remat.planner.trace.program import Argnums, Program
from remat.planner.verify.measuring import GradientStep
from remat.regions.wrapping import wrapping
from remat.targets.target import CompilerOption, parse_compiler_options

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, repr=False)
class Plan(Displayed, Record):
    """How one loss, at one set of shapes, fits one budget. Made by `remat.plan`, and printable.

    Attributes:
        peak_bytes: The compiled temp memory of `jit(value_and_grad(...))` under this plan, per device.
        host_bytes: What it offloads to the host's memory, as compiled. None if its file does not say.
        budget_bytes: The budget that it was made for.
        unplanned_bytes: The same measurement as `peak_bytes` for the function as it was given.
        unplanned_is_estimate: Whether that did not fit the device, and so could only be estimated.
        extra_flops: An estimate of the FLOPs per device that the plan recomputes.
        unplanned_flops: An estimate of the FLOPs per device of the step with nothing recomputed.
        estimated_extra_time: The time that the plan adds, as a share of that step's. None if its file does
            not say.
        tuned_seconds: With `tune=True`, the measured time of each candidate, this plan's first.
        rows: What is kept, recomputed, offloaded and tiled, by source line and module.
        collectives: How often the compiled step runs each kind, as pairs. None if its file does not say.
    """

    @classmethod
    def of(cls, record: Record, step: GradientStep) -> Plan:
        """`record`, with the devices of the example arguments that `step` was traced for."""
        seen = replace(record, examples=step.target.devices, examples_show=mesh_of(step.structs) is not None)
        return cls(**vars(seen))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"examples": ()}  # devices cannot be pickled

    @property
    def extra_share(self) -> float:
        """`extra_flops` as a share of `unplanned_flops`."""
        return self.extra_flops / max(self.unplanned_flops, 1)

    @property
    def peak_is_estimate(self) -> bool:
        """True only for a frontier's last point, if the function as it is does not fit the device."""
        return self.layout is None and self.unplanned_is_estimate

    def apply(
        self, fun: Callable[P, R], *, compiler_options: Mapping[str, CompilerOption] | None = None
    ) -> Callable[P, R]:
        """`fun`, evaluated as planned, and never over the plan's budget.

        If the compiler would be given anything but what was measured, a call compiles once to measure again.
        If the plan then no longer fits, it plans again at the same budget. `compiler_options` replaces those
        that the plan was made with.

        Raises:
            ValueError: On a call that traces to another program than the one planned.
            BudgetError: When a derivative is traced, if no plan fits the budget.
        """
        options = self.options
        if compiler_options is not None:
            options = replace(options, compiler_options=parse_compiler_options(compiler_options))
        return cast(Callable[P, R], wrapping(fun, AppliedPlans(options, self)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as versioned JSON. An interruption leaves any earlier file as it was."""
        files.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a saved plan, or raise `ValueError` saying what is wrong with the file."""
        return cls(**vars(files.load(path)))

    def tables(self) -> list[Table]:
        title = (
            f"Plan for {self.identity.name}: {show_bytes(self.peak_bytes, estimated=self.peak_is_estimate)} "
            f"of a {show_bytes(self.budget_bytes)} budget, from "
            f"{show_bytes(self.unplanned_bytes, estimated=self.unplanned_is_estimate)}, for "
            f"{self.extra_share:+.1%} FLOPs"
        )
        if self.estimated_extra_time is not None:
            title += f" and an estimated {self.estimated_extra_time:+.0%} time"
        notes = [
            *sharding_notes(math.prod(size for _, size in self.setting.mesh), self.collectives),
            *self.notes,
        ]
        if self.tuned_seconds:
            times = ", ".join(f"{1000 * seconds:.3g}" for seconds in self.tuned_seconds)
            notes.insert(0, f"It ran fastest of the candidates, whose steps took {times} ms.")
        if self.host_bytes:
            notes.insert(0, f"It also holds {show_bytes(self.host_bytes)} in the host's memory, as compiled.")
        if not self.peak_is_estimate:
            kind = self.setting.device_kind
            notes.insert(0, f"The peak was measured by compiling for {kind}; the rows are estimates.")
        return [decision_table(title, self.rows, notes)]


def plan(
    fun: Function,
    *args: PyTree,
    budget: Size,
    argnums: Argnums = 0,
    has_aux: bool = False,
    kwargs: Mapping[str, PyTree] | None = None,
    tile: bool = True,
    offload: bool = False,
    tune: bool = False,
    device: str | jax.Device | None = None,
    compiler_options: Mapping[str, CompilerOption] | None = None,
) -> Plan:
    """Find the cheapest way for the gradient of `fun(*args, **kwargs)` to fit in `budget`.

    It compiles the gradient a few times and runs it only with `tune`, so the arguments may be
    `ShapeDtypeStruct`s of any size, placed on any devices. With `device`, a name that `remat.devices` knows,
    it plans for one such device, which need not be present. See `auto` for the other options.

    >>> import jax.numpy as jnp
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
    wanted, options = parse_budget(budget), Options.parse(argnums, tile, offload, compiler_options, tune)
    program = Program(fun, args, kwargs, device=device)
    step = GradientStep.checked(program, argnums, has_aux, options.compiler_options)
    return Plan.of(Planner(step, options).within(wanted), step)
