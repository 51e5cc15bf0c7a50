"""The public face of a schedule."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remat._files import write_atomically
from remat._units import Size
from remat.display import plots, timelines
from remat.pipeline.schedules import drawing, files, kinds, search, simulation
from remat.pipeline.schedules.actions import Action
from remat.pipeline.schedules.arguments import Amounts, check_size, count, infer_chunks, sizes
from remat.pipeline.schedules.greedy import Problem
from remat.pipeline.schedules.simulation import Costs, Simulation
from remat.pipeline.schedules.validation import as_rows, validate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Schedule:
    """What each rank of a pipeline does, in order. Every `Schedule` that exists has passed the validator.

    Attributes:
        rows: For each rank, its actions as `(stage, kind, microbatch)`.
        placement: The rank of each stage.

    >>> print(Schedule.build("1f1b", ranks=2, microbatches=3))
    1f1b: makespan 12, bubble 25.0%, peak live 2
    rank 0  F0 F1 .. .. B0 -- F2 B1 -- .. B2 --
    rank 1  .. F0 B0 -- F1 B1 -- F2 B2 -- .. ..
    """

    rows: tuple[tuple[Action, ...], ...]
    name: str = field(default="custom", compare=False)
    placement: tuple[int, ...] = field(init=False, compare=False)
    microbatches: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        rows = as_rows(self.rows)
        placement, microbatches = validate(rows)
        for name, value in {"rows": rows, "placement": placement, "microbatches": microbatches}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def build(cls, kind: str, *, ranks: int, microbatches: int, chunks: int | None = None) -> Schedule:
        """A published schedule, for any number of microbatches.

        Args:
            kind: "gpipe", "1f1b", "zb-h1" or "zb-h2", which put one stage on each rank; "zb-v" or
                "dualpipe-v", which put two; or "interleaved", "looped-bfs" or "interleaved-zb".
            chunks: Stages per rank. The last three kinds take any number, and default to 2.

        >>> Schedule.build("zb-h1", ranks=4, microbatches=8).simulate().makespan
        27
        """
        return cls(tuple(kinds.build(kind, ranks, microbatches, chunks)), kind)

    @classmethod
    def search(
        cls,
        *,
        ranks: int,
        microbatches: int,
        chunks: int | None = None,
        forward: Amounts = 1,
        backward_input: Amounts = 1,
        backward_weight: Amounts = 1,
        transfer: Amounts = 0,
        memory_limit: Size | Sequence[Size] | None = None,
        activation_size: Size | Sequence[Size] = 1,
    ) -> Schedule:
        """A schedule for these costs that simulates at least as fast as every built-in one that fits.

        It takes about a second, and always gives the same answer. The costs are those of `simulate`.

        Args:
            chunks: Stages per rank. By default, as many as the per-stage costs imply, or else 1.
            memory_limit: The most that a rank may hold: one limit, or one per rank. It counts live
                activations, as `peak_live` does, unless `activation_size` gives them a size.
            activation_size: What a stage holds per live microbatch: one size, or one per stage.

        >>> found = Schedule.search(ranks=4, microbatches=8, memory_limit=3)
        >>> max(found.simulate().peak_live)
        3
        """
        ranks, microbatches = count(ranks, "ranks"), count(microbatches, "microbatches")
        if chunks is None:
            chunks = infer_chunks(ranks, forward, backward_input, backward_weight, activation_size)
        stages = ranks * count(chunks, "chunks")
        check_size(stages, microbatches)
        if isinstance(memory_limit, str) and isinstance(activation_size, int) and activation_size == 1:
            raise ValueError(f"memory_limit={memory_limit!r} is in bytes, so give activation_size as well.")
        problem = Problem(
            ranks,
            microbatches,
            Costs.of(stages, forward, backward_input, backward_weight, transfer),
            sizes(activation_size, stages, "activation_size", per="stage"),
            sizes(math.inf if memory_limit is None else memory_limit, ranks, "memory_limit", per="rank"),
        )
        found = search.search(problem)
        return cls(tuple(map(tuple, found.rows)), found.name)

    @classmethod
    def parse(cls, text: str) -> Schedule:
        """The schedule in a table such as `load` reads, with one line per rank.

        >>> Schedule.parse("0F0 0B0 \\n 1F0 1I0 1W0").simulate().makespan
        5
        """
        return cls(files.parse(text))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Schedule:
        """Read a CSV table of torch.distributed.pipelining, also after a spreadsheet has saved it."""
        try:
            return cls(files.parse(files.read_text(path)), Path(path).name)
        except ValueError as error:
            raise ValueError(f"Cannot load {path}. {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table in torch's "compute_only" CSV format."""
        write_atomically(path, files.to_csv(self.rows))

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
        """Time one step, with each rank running its row as early as it can.

        Each cost is one number, or one per stage. A B costs both halves. `transfer` delays whatever
        crosses between ranks without occupying either: one number, or one per pair of adjacent stages.

        >>> Schedule.build("1f1b", ranks=2, microbatches=4).simulate(forward=[1, 3])
        Simulation(makespan=23, bubble=0.30434782608695654, peak_live=(2, 1))
        """
        costs = Costs.of(self.stages, forward, backward_input, backward_weight, transfer)
        return simulation.simulate(self.rows, self.placement, self.microbatches, costs)

    def plot(self, ax: Axes | None = None, **costs: Amounts) -> Axes:
        """Draw the timeline with matplotlib, under the costs of `simulate`, and return the axes."""
        step = self.simulate(**costs)
        return plots.timeline(drawing.timeline(self.name, self.placement, step, abridge=False), ax=ax)

    def _timeline(self) -> timelines.Timeline:
        return drawing.timeline(self.name, self.placement, self.simulate(), abridge=True)

    def __str__(self) -> str:
        return timelines.to_text(self._timeline(), width=shutil.get_terminal_size((120, 24)).columns)

    def __repr__(self) -> str:
        shape = f"ranks={self.ranks}, stages={self.stages}, microbatches={self.microbatches}"
        return f"Schedule({self.name!r}, {shape})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return timelines.to_html(self._timeline())
