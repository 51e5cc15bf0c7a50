"""The public face of a schedule."""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import attrgetter

from remat.pipeline.schedules import simulation
from remat.pipeline.schedules.actions import Action
from remat.pipeline.schedules.arguments import Amounts, count
from remat.pipeline.schedules.simulation import Costs, Simulation
from remat.pipeline.schedules.validation import validate


@dataclass(frozen=True)
class Schedule:
    """A table of actions with one row per rank. Making one validates it."""

    rows: tuple[tuple[Action, ...], ...]
    name: str = field(default="custom", compare=False)
    placement: tuple[int, ...] = field(init=False, compare=False)
    microbatches: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        rows = tuple(tuple(row) for row in self.rows)
        placement, microbatches = validate(rows)
        for name, value in {"rows": rows, "placement": placement, "microbatches": microbatches}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def build(cls, kind: str, *, ranks: int, microbatches: int, chunks: int | None = None) -> Schedule:
        ranks, microbatches = count(ranks, "ranks"), count(microbatches, "microbatches")
        if kind not in ("gpipe", "1f1b") or chunks not in (None, 1):
            raise ValueError(f"There is no schedule {kind!r} with chunks={chunks}.")
        rows = []
        for rank in range(ranks):
            lead = microbatches if kind == "gpipe" else min(ranks - rank, microbatches)
            row = [Action(rank, "F", index) for index in range(lead)]
            for index in range(microbatches):
                row.append(Action(rank, "B", index))
                if index + lead < microbatches:
                    row.append(Action(rank, "F", index + lead))
            rows.append(tuple(row))
        return cls(tuple(rows), kind)

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @property
    def stages(self) -> int:
        return len(self.placement)

    def rank_of(self, stage: int) -> int:
        return self.placement[stage]

    def order(self) -> tuple[Action, ...]:
        """Every action, by simulated start time. Each follows all that it waits for, and its row's order."""
        return tuple(span.action for span in sorted(self.simulate().spans, key=attrgetter("start", "rank")))

    def simulate(
        self,
        forward: Amounts = 1,
        backward_input: Amounts = 1,
        backward_weight: Amounts = 1,
        transfer: Amounts = 0,
    ) -> Simulation:
        """Time one step, with each rank running its row as early as it can."""
        costs = Costs.of(self.stages, forward, backward_input, backward_weight, transfer)
        return simulation.simulate(self.rows, self.placement, self.microbatches, costs)
