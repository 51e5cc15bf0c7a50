"""`frontier`: what each amount of memory costs in recomputation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax

from remat._types import Function, PyTree
from remat._units import show_bytes, show_flops
from remat.display import plots
from remat.display.tables import Column, Displayed, Table
from remat.planner.planning import Planner
from remat.planner.plans import Plan
from remat.planner.storage.records import Options
from remat.planner.trace.program import Argnums, Program
from remat.planner.verify.measuring import GradientStep
from remat.targets.target import CompilerOption

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Frontier(Displayed):
    """Plans from the floor to the unannotated step. It is a sequence of them, and printable."""

    name: str
    points: tuple[Plan, ...]

    def __len__(self) -> int:
        return len(self.points)

    def __iter__(self) -> Iterator[Plan]:
        return iter(self.points)

    def __getitem__(self, index: int) -> Plan:
        return self.points[index]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw extra FLOPs against memory with matplotlib, on `ax` or a new figure."""
        return plots.curve(
            [(plan.peak_bytes / 2**20, 100 * plan.extra_share) for plan in self],
            label="remat.auto",
            x_label="compiled peak (MiB)" + "; the largest is an estimate" * self[-1].peak_is_estimate,
            y_label="extra FLOPs (%)",
            title=self.name,
            ax=ax,
        )

    def tables(self) -> list[Table]:
        headings = ("Peak", "Of unannotated", "Extra FLOPs", "Of the step", "Estimated time")
        columns = [Column(heading, "right") for heading in headings]
        rows = [
            [
                show_bytes(plan.peak_bytes, estimated=plan.peak_is_estimate),
                f"{plan.peak_bytes / max(plan.unplanned_bytes, 1):.0%}",
                show_flops(plan.extra_flops),
                f"{plan.extra_share:+.1%}",
                f"{plan.estimated_extra_time:+.0%}",
            ]
            for plan in self
        ]
        notes = [
            "Peaks are measured by compiling; FLOPs and times are estimates. Each row is a Plan, which can "
            "be applied."
        ]
        if self[-1].peak_is_estimate:
            notes.append(
                "The function as it is does not fit the device, so its peak and the shares are estimates."
            )
        return [Table(f"Memory against recomputation for {self.name}", columns, rows, notes)]


def frontier(
    fun: Function,
    *args: PyTree,
    argnums: Argnums = 0,
    has_aux: bool = False,
    kwargs: Mapping[str, PyTree] | None = None,
    points: int = 10,
    tile: bool = True,
    offload: bool = False,
    device: str | jax.Device | None = None,
    compiler_options: Mapping[str, CompilerOption] | None = None,
) -> Frontier:
    """About `points` plans for the gradient of `fun(*args, **kwargs)`, from the floor to `fun` as it is.

    It compiles once or twice per point and never runs `fun`. The other options are those of `plan`.

    >>> import jax.numpy as jnp
    >>> def loss(ws, x):
    ...     for w in ws:
    ...         x = jnp.tanh(x @ w)
    ...     return x.sum()
    >>> found = frontier(loss, [jnp.eye(16)] * 12, jnp.ones((512, 16)), points=2)
    >>> found[0].peak_bytes < found[-1].peak_bytes, found[-1].extra_flops
    (True, 0)
    """
    if isinstance(points, bool) or not isinstance(points, int) or points < 2:
        raise ValueError(f"points must be an integer of at least 2, for the two ends, not {points!r}.")
    options = Options.parse(argnums, tile, offload, compiler_options)
    program = Program(fun, args, kwargs, device=device)
    step = GradientStep.checked(program, argnums, has_aux, options.compiler_options)
    plans = [Plan.of(record, step) for record in Planner(step, options).survey(points)]
    return Frontier(program.name, tuple(_efficient(plans)))


def _efficient(plans: list[Plan]) -> Iterator[Plan]:
    """Each plan that recomputes less than all smaller ones, and then the function as it is."""
    (unplanned,) = (plan for plan in plans if plan.layout is None)
    least = float("inf")
    for plan in sorted(plans, key=lambda plan: (plan.peak_bytes, plan.extra_flops)):
        smaller = plan.peak_bytes < unplanned.peak_bytes or unplanned.peak_is_estimate
        if plan is not unplanned and smaller and plan.extra_flops < least:
            least = plan.extra_flops
            yield plan
    yield unplanned
