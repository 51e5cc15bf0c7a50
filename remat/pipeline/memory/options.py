"""The ways in which one stage can save memory, from none to the floor.

The planner says what to keep from a forward pass to its backward pass. A stage whose backward pass is split
also holds arrays from the first half to the second, and each plan goes with each `Span` for that. The one
that saves the most, "early", repeats nothing but keeps the neighbour waiting, so the simulator prices them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from remat.pipeline.compile.passes import Span
from remat.pipeline.compile.stages import CompiledStage, Work, blamed
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.memory.accounts import Footprint, most_held, most_held_bytes
from remat.planner.stages import StagePlan, stage_plans
from remat.targets.target import Target
from remat.trees.marks import is_inexact


@dataclass(frozen=True)
class StageOption:
    """All its figures are estimates.

    Attributes:
        delay: What the span adds to the step's time for each microbatch, in FLOPs.
        held_bytes: The most that the stage holds between actions, for all its microbatches.
    """

    plan: StagePlan | None
    span: Span
    delay: int = 0
    held_bytes: int = 0
    working_bytes: int = 0

    @property
    def cost(self) -> int:
        return self.delay + (self.plan.cost if self.plan else 0)

    @property
    def flops(self) -> int:
        return self.delay + (self.plan.extra_flops if self.plan else 0)

    @property
    def size_bytes(self) -> int:
        return self.held_bytes + self.working_bytes


def host_price(mesh: Mesh) -> int:
    """The FLOPs that take as long as to move a byte to the host."""
    target = Target.of([*mesh.devices.flat])
    if target.hardware.flops_per_host_byte is None:
        raise ValueError(
            f"offload=True needs devices with memory apart from the host's, but a stage is on {target.kind}. "
            "Leave it out, or use GPUs or TPUs."
        )
    return target.hardware.flops_per_host_byte


class StageOptions:
    """One stage's options by *level*, where 0 is the stage as it is. Each is compiled on first use."""

    def __init__(self, stage: CompiledStage, step: CompiledStep, offload: bool) -> None:
        self.plain, self._step = stage, step
        self._host_price = host_price(stage.job.mesh) if offload else None
        self._compiled = {0: stage}

    @functools.cached_property
    def levels(self) -> list[StageOption]:
        found = [option for plan in self._plans() for option in self._with_spans(plan)]
        if "W" not in self.plain.actions or not found:
            return found or [StageOption(None, self.plain.span)]
        levels = found[:1]
        for option in sorted(found[1:], key=lambda option: (option.cost, option.size_bytes)):
            if option.size_bytes < levels[-1].size_bytes:
                levels.append(option)
        return levels

    def at(self, level: int) -> CompiledStage:
        if level not in self._compiled:
            self._compiled[level] = self.plain.planned(self.levels[level].plan, self.levels[level].span)
        return self._compiled[level]

    def price(self, level: int) -> float:
        """The FLOPs per byte saved of stepping down to `level`."""
        before, after = self.levels[level - 1 : level + 1]
        return (after.flops - before.flops) / max(before.size_bytes - after.size_bytes, 1)

    def _plans(self) -> list[StagePlan]:
        job = self.plain.job
        # A forward pass alone has nothing to recompute, but gains from the tiles of its gradient's plans.
        floats = map(is_inexact, (*job.inputs.shapes, *job.varying))
        wanted = floats if job.kinds == "F" else job.wanted
        if not (argnums := tuple(itertools.compress(itertools.count(), wanted))):
            return []
        copies = most_held(self._step.order, job.index)
        with blamed(job.stage, job.index, 0), jax.set_mesh(job.mesh):
            return stage_plans(job.flat, *job.inputs.shapes, *job.varying, argnums=argnums, copies=copies)

    def _with_spans(self, plan: StagePlan) -> Iterator[StageOption]:
        kept, working = plan.estimated_kept_bytes, plan.estimated_working_bytes

        def option(span: Span, between: int, working: int, delay: int = 0) -> StageOption:
            held = most_held_bytes(self._step.order, self.plain.job.index, {"F": kept, "I": between})
            return StageOption(plan, span, delay, held, working)

        if "W" not in self.plain.actions:
            yield option(self.plain.span, 0, working)
            return
        plain, delays = self._footprint, self._delays(plan.extra_flops)
        if self.plain.span == "keep":  # The first half replays all that the second reads, whatever the plan.
            most = max(working, plain.working["I"])
            yield option("keep", plain.held["I"], most)
            if self._host_price is not None:
                yield option("offload", 0, most, delays["offload"])
        yield option("recompute", kept + plain.received["I"], working, delays["recompute"])
        yield option("early", 0, working, delays["early"])

    @functools.cached_property
    def _footprint(self) -> Footprint:
        return Footprint.of(self.plain)

    def _delays(self, replayed: int) -> Mapping[Span, int]:
        """Against the stage's own span, if every stage were like this one."""
        schedule, (forward, inputs, weights) = self._step.layout.schedule, self.plain.work
        first = inputs + replayed * any(self.plain.job.x_wanted)
        whole = inputs + replayed + weights
        copy = self._footprint.held["I"] * (self._host_price or 0)  # It can overlap its own half's work.
        work: dict[Span, Work] = {
            "keep": Work(forward, first, whole - first),
            "offload": Work(forward, max(first, copy), max(whole - first, copy)),
            "recompute": Work(forward, first, whole),
            "early": Work(forward, whole, 0),
        }
        times = {span: schedule.simulate(*each).makespan for span, each in work.items()}
        actions = schedule.microbatches * schedule.stages // schedule.ranks
        return {span: int(max(0, time - times[self.plain.span]) / actions) for span, time in times.items()}
