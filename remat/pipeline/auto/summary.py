"""Where a loss is cut and what that costs, as tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from remat._units import show_bytes, show_flops
from remat.display.tables import Column, Table
from remat.pipeline.auto.split import CutLoss
from remat.pipeline.compile.executables import total_type
from remat.pipeline.compile.stages import CompiledStage
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.memory.accounts import PipelinePlan, bytes_per_device
from remat.pipeline.schedules import Schedule


@dataclass(frozen=True)
class StageSummary:
    """`parameters` are those that it owns, in order of use. `tied` ones it reads from another stage."""

    starts_at: str
    parameters: tuple[str, ...]
    tied: tuple[str, ...]
    flops: int
    sent_bytes: int


@dataclass(frozen=True)
class DeviceSummary:
    """The memory of a device, or of each device of a mesh. `peak_bytes` is what a budget bounds."""

    name: str
    stages: tuple[int, ...]
    parameter_bytes: int
    gradient_bytes: int
    peak_bytes: int
    peak_is_estimate: bool


@dataclass(frozen=True, repr=False)
class AutoPipelinePlan(PipelinePlan):
    """A pipeline's plan, with its cuts. FLOPs and bytes sent are per microbatch; `bubble` is simulated."""

    schedule: Schedule
    stages: tuple[StageSummary, ...]
    devices: tuple[DeviceSummary, ...]
    bubble: float

    def tables(self) -> list[Table]:
        return [self._stage_table(), self._device_table()]

    def _stage_table(self) -> Table:
        columns = [*_right("Stage"), Column("Starts at"), Column("Parameters")]
        columns += _right("Work", "Recomputed", "Sends")
        rows, notes = [], self._span_notes()
        for index, (stage, extra) in enumerate(zip(self.stages, self.extra_flops, strict=True)):
            figures = [show_flops(stage.flops), show_flops(extra), show_bytes(stage.sent_bytes)]
            rows.append([str(index), stage.starts_at, _span(stage.parameters), *figures])
            if stage.tied:
                notes.append(f"Stage {index} also reads {_span(stage.tied)}, which another stage owns.")
        notes.append(
            f"Simulated bubble: {self.bubble:.1%} ({self.schedule.name}, {self.schedule.microbatches} "
            "microbatches, time in proportion to FLOPs, free transfers)."
        )
        return Table("Stages, per microbatch", columns, rows, notes)

    def _device_table(self) -> Table:
        sizes = ["Parameters", "Gradients", *["Optimizer"] * any(self.optimizer_bytes)]
        rows = []
        for device in self.devices:
            held = (device.parameter_bytes, device.gradient_bytes, self.optimizer_bytes[device.stages[0]])
            figures = [*map(show_bytes, held[: len(sizes)]), *self._peaks(device.stages[0])]
            rows.append([device.name, ", ".join(map(str, device.stages)), *figures])
        columns = [Column("Device"), Column("Stages"), *_right(*sizes, "Peak", "Total")]
        return Table("Memory per device", columns, rows, [self._total_note()])


def summarise(split: CutLoss, step: CompiledStep, plan: PipelinePlan) -> AutoPipelinePlan:
    schedule, compiled = step.layout.schedule, step.stages[0]
    by_mesh = [[s for s in compiled if s.job.mesh == mesh] for mesh in dict.fromkeys(step.layout.meshes)]
    return AutoPipelinePlan(
        **asdict(plan),
        schedule=schedule,
        stages=tuple(_stage(split, stage) for stage in compiled),
        devices=tuple(_device(stages, plan) for stages in by_mesh),
        bubble=step.simulated().bubble,
    )


def _stage(split: CutLoss, compiled: CompiledStage) -> StageSummary:
    index, layout = compiled.job.index, split.layout
    stage = split.stages[compiled.job.rows][index]
    held = dict.fromkeys((*(i for i in stage.inputs if i < len(layout.pieces)), *layout.owned[index]))
    return StageSummary(
        starts_at=str(stage.first_op.source) if stage.first_op else "(no work)",
        parameters=tuple(layout.name(position) for position in held if layout.owners[position] == index),
        tied=tuple(layout.name(position) for position in held if layout.owners[position] != index),
        flops=sum(compiled.work),
        sent_bytes=0 if compiled.job.is_last else bytes_per_device(compiled.result.shapes),
    )


def _device(stages: Sequence[CompiledStage], plan: PipelinePlan) -> DeviceSummary:
    jobs = [stage.job for stage in stages]
    params = [job.inputs.params.shapes for job in jobs]
    extras = (job.inputs.extras.types[0] for job in jobs)
    return DeviceSummary(
        name=_span([str(device) for device in jobs[0].mesh.devices.flat]),
        stages=tuple(job.index for job in jobs),
        parameter_bytes=bytes_per_device(params) + sum(bytes_per_device(each.fixed) for each in extras),
        gradient_bytes=bytes_per_device(
            [total_type(stage.types[v]) for stage in stages for v in stage.trained]
        ),
        peak_bytes=plan.peak_bytes[jobs[0].index],
        peak_is_estimate=plan.peak_is_estimate[jobs[0].index],
    )


def _span(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} ... {names[-1]}"


def _right(*headings: str) -> list[Column]:
    return [Column(heading, "right") for heading in headings]
