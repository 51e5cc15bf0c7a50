"""Where a loss is cut and what that costs, as tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from remat._units import show_bytes, show_flops
from remat.display.tables import Column, Displayed, Table
from remat.graph.costs import eqn_cost
from remat.pipeline.devices import device_bytes, is_local
from remat.pipeline.executables import total_type
from remat.pipeline.schedules import Schedule
from remat.pipeline.schedules.actions import peak_held
from remat.pipeline.splitting.chain import Work
from remat.pipeline.splitting.split import Split
from remat.pipeline.stages import CompiledStage
from remat.pipeline.steps import Step


@dataclass(frozen=True)
class StageSummary:
    """`parameters` are those that it owns, in order of use. `tied` ones it reads from another stage."""

    rank: int
    starts_at: str
    parameters: tuple[str, ...]
    tied: tuple[str, ...]
    flops: int
    sent_bytes: int


@dataclass(frozen=True)
class RankSummary:
    """The memory of each device of a rank. `working_bytes` is None if another process compiles its stages."""

    devices: str
    parameter_bytes: int
    gradient_bytes: int
    activation_bytes: int
    working_bytes: int | None

    @property
    def total_bytes(self) -> int:
        return self.parameter_bytes + self.gradient_bytes + self.activation_bytes + (self.working_bytes or 0)


@dataclass(frozen=True, repr=False)
class Summary(Displayed):
    """A pipeline's cuts and memory. FLOPs and bytes sent are per microbatch, and `bubble` is simulated."""

    schedule: Schedule
    stages: tuple[StageSummary, ...]
    ranks: tuple[RankSummary, ...]
    bubble: float

    def tables(self) -> list[Table]:
        return [self._stage_table(), self._rank_table()]

    def _stage_table(self) -> Table:
        rows = [
            [
                str(index),
                str(s.rank),
                s.starts_at,
                _span(s.parameters),
                show_flops(s.flops),
                show_bytes(s.sent_bytes),
            ]
            for index, s in enumerate(self.stages)
        ]
        notes = [
            f"Stage {index} also reads {_span(stage.tied)}, which another stage owns."
            for index, stage in enumerate(self.stages)
            if stage.tied
        ]
        notes.append(
            f"Simulated bubble: {self.bubble:.1%} ({self.schedule.name}, {self.schedule.microbatches} "
            "microbatches, time in proportion to FLOPs, free transfers)."
        )
        columns = [
            *_right("Stage", "Rank"),
            Column("Starts at"),
            Column("Parameters"),
            *_right("Work", "Sends"),
        ]
        return Table("Stages, per microbatch", columns, rows, notes)

    def _rank_table(self) -> Table:
        def cells(rank: RankSummary) -> list[str]:
            sizes = (
                rank.parameter_bytes,
                rank.gradient_bytes,
                rank.activation_bytes,
                rank.working_bytes,
                rank.total_bytes,
            )
            return [rank.devices, *("?" if size is None else show_bytes(size) for size in sizes)]

        columns = [
            *_right("Rank"),
            Column("Devices"),
            *_right("Parameters", "Gradients", "Activations", "Working", "Total"),
        ]
        rows = [[str(index), *cells(rank)] for index, rank in enumerate(self.ranks)]
        return Table("Memory per device", columns, rows, ["The batch and the optimizer's state come on top."])


def summarise(split: Split, step: Step) -> Summary:
    schedule, compiled = step.layout.schedule, step.stages[0]
    work = [_work(stage) for stage in compiled]
    stages = tuple(
        _stage(split, stage, schedule, sum(flops)) for stage, flops in zip(compiled, work, strict=True)
    )
    ranks = tuple(_rank(step, rank) for rank in range(schedule.ranks))
    forward, backward_input, backward_weight = zip(*work, strict=True)
    return Summary(
        schedule, stages, ranks, schedule.simulate(forward, backward_input, backward_weight).bubble
    )


def _work(stage: CompiledStage) -> Work:
    """Counted in the programs that run, so it includes what a budget makes them recompute."""
    programs = {"F": stage.passes.forward} | {
        kind: half.program for kind, half in stage.passes.backward.items()
    }
    flops = {kind: sum(eqn_cost(op.eqn).flops for op in program.ops) for kind, program in programs.items()}
    return Work(flops["F"], flops.get("I", flops["B"]), flops.get("W", 0))


def _stage(split: Split, compiled: CompiledStage, schedule: Schedule, flops: int) -> StageSummary:
    index, layout = compiled.job.index, split.layout
    stage = split.stages[compiled.job.rows][index]
    names: dict[bool, list[str]] = {True: [], False: []}
    for position in dict.fromkeys((*stage.params, *layout.owned[index])):
        names[layout.owners[position] == index].append(layout.name(position))
    return StageSummary(
        rank=schedule.rank_of(index),
        starts_at=str(stage.first_op.source) if stage.first_op else "(no work)",
        parameters=tuple(names[True]),
        tied=tuple(names[False]),
        flops=flops,
        sent_bytes=0 if compiled.job.is_last else _bytes(compiled.result.shapes),
    )


def _rank(step: Step, rank: int) -> RankSummary:
    schedule, compiled = step.layout.schedule, step.stages[0]
    own = [stage for stage in compiled if schedule.rank_of(stage.job.index) == rank]
    kept = [_bytes(stage.types[value] for value in stage.passes.kept) for stage in compiled]
    row = [action for action in schedule.rows[rank] if action.microbatch < len(step.stages)]
    trained = [shape for stage in own for shape in stage.job.inputs.params.shapes]
    return RankSummary(
        devices=_span([str(device) for device in own[0].job.mesh.devices.flat]),
        parameter_bytes=_bytes(trained) + sum(_bytes(_untrained(stage)) for stage in own),
        gradient_bytes=_bytes(map(total_type, trained)),
        activation_bytes=int(peak_held(row, kept)),
        working_bytes=_working_bytes(own),
    )


def _untrained(stage: CompiledStage) -> Iterable[Any]:
    extras = stage.job.inputs.extras
    return extras.static.fill(extras.shapes)[0].fixed.values()  # type: ignore[no-any-return]


def _working_bytes(stages: Sequence[CompiledStage]) -> int | None:
    if not is_local(stages[0].job.mesh):
        return None
    programs = [action.compiled for stage in stages for action in stage.actions.values() if action.compiled]
    return max((int(program.memory_analysis().temp_size_in_bytes) for program in programs), default=0)


def _bytes(shapes: Iterable[Any]) -> int:
    return sum(map(device_bytes, shapes))


def _span(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} ... {names[-1]} ({len(names)})"


def _right(*headings: str) -> list[Column]:
    return [Column(heading, "right") for heading in headings]
