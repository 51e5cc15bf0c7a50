"""`frontier`: what each amount of memory costs in recomputation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from remat._units import show_bytes, show_flops
from remat.display import plots
from remat.display.tables import Column, Displayed, Table
from remat.planner.planning import Options, Planner
from remat.planner.plans import Plan
from remat.planner.program import Argnums, Program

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
        points = [plots.Point(plan.peak_bytes / 2**20, 100 * plan.extra_share) for plan in self]
        return plots.curves(
            [plots.Curve("remat.auto", points)],
            x_label="compiled peak (MiB)",
            y_label="extra FLOPs (%)",
            title=self.name,
            ax=ax,
        )

    def tables(self) -> list[Table]:
        columns = [
            Column(heading, "right") for heading in ("Peak", "Of unannotated", "Extra FLOPs", "Of the step")
        ]
        rows = [
            [
                show_bytes(plan.peak_bytes),
                f"{plan.peak_bytes / max(plan.unplanned_bytes, 1):.0%}",
                show_flops(plan.extra_flops),
                f"{plan.extra_share:+.1%}",
            ]
            for plan in self
        ]
        note = (
            "Peaks are measured by compiling; FLOPs are estimates. Each row is a Plan, which can be applied."
        )
        return [Table(f"Memory against recomputation for {self.name}", columns, rows, [note])]


def frontier(
    fun: Callable[..., Any],
    *args: Any,
    argnums: Argnums = 0,
    has_aux: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    points: int = 10,
    tile: bool = True,
    offload: bool = False,
) -> Frontier:
    """About `points` plans for the gradient of `fun(*args, **kwargs)`, from the floor to `fun` as it is.

    It compiles once or twice per point and runs nothing. The other options are those of `auto`.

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
    program = Program(fun, args, kwargs)
    plans = Planner.of(program, Options(argnums, has_aux, tile, offload)).survey(points)
    return Frontier(program.name, tuple(_efficient(plans)))


def _efficient(plans: list[Plan]) -> Iterator[Plan]:
    """Each plan that recomputes less than all smaller ones, and then the function as it is."""
    (unplanned,) = (plan for plan in plans if plan.layout is None)
    least = float("inf")
    for plan in sorted(plans, key=lambda plan: (plan.peak_bytes, plan.extra_flops)):
        if plan.peak_bytes < unplanned.peak_bytes and plan.extra_flops < least:
            least = plan.extra_flops
            yield plan
    yield unplanned
