"""A plan for each stage, so that every device stays within one budget."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from remat._errors import BudgetError
from remat._units import Share, show_bytes
from remat.display.progress import progress
from remat.pipeline import hosts
from remat.pipeline.compile.stages import CompiledStage, blamed
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.devices import is_local
from remat.pipeline.memory.accounts import Footprint, PipelinePlan, most_held, peak_bytes
from remat.planner.stages import StagePlan, stage_plans
from remat.planner.verify.search import Proposals, Search
from remat.targets.measuring import Measurement
from remat.trees.marks import is_inexact


def fit(step: CompiledStep, budget: int | Share) -> None:
    """Swap the step's stages for ones that recompute, until each device was measured to fit."""
    plan = plan_of(step)
    peak, refused = max(plan.peak_bytes), any(plan.peak_is_estimate)
    limit = int(budget.fraction * peak) if isinstance(budget, Share) else budget
    if peak <= limit and not refused:
        return
    if not step.signature.trains and isinstance(budget, Share):  # A share is of a training step.
        return
    meshes = step.layout.meshes
    # Processes that do not run a mesh of several devices still plan it, to learn its shardings.
    devices = {mesh: _Device(step, mesh) for mesh in meshes if is_local(mesh) or mesh.size > 1}
    with progress("Planning the stages"):
        chosen = hosts.agreed(lambda: {mesh: device.choose(limit) for mesh, device in devices.items()})
    _check(step, [chosen[mesh][1] if mesh in chosen else Measurement(0) for mesh in meshes], limit)
    for mesh, (rungs, _) in chosen.items():
        for stage, rung in zip(devices[mesh].stages, rungs, strict=True):
            step.substitute(stage.plain, stage.at(rung))


def plan_of(step: CompiledStep) -> PipelinePlan:
    """The step's memory, as compiled. Every process must make this call."""
    first, meshes = step.stages[0], step.layout.meshes
    local = {mesh: _Device(step, mesh).plain for mesh in filter(is_local, set(meshes))}
    peaks, refused = _in_any_process([local.get(mesh, Measurement(0)) for mesh in meshes])
    return PipelinePlan(
        microbatches_held=tuple(most_held(step.order, index) for index in range(len(first))),
        kept_bytes=hosts.maximum([Footprint.of(stage).held["F"] for stage in first]),
        extra_flops=hosts.maximum([stage.extra_flops for stage in first]),
        peak_bytes=peaks,
        peak_is_estimate=refused,
    )


def _in_any_process(measurements: Sequence[Measurement]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """The largest of each peak, and whether it is only an estimate."""
    peaks, refused = hosts.maximum(
        [[m.temp_bytes for m in measurements], [bool(m.refusal) for m in measurements]]
    )
    return tuple(peaks), tuple(map(bool, refused))


def _check(step: CompiledStep, needs: Sequence[Measurement], limit: int) -> None:
    peaks, refusals = _in_any_process(needs)
    refused, floor = max(sizes := list(zip(refusals, peaks, strict=True)))
    if floor <= limit and not refused:
        return
    layout, worst = step.layout, sizes.index((refused, floor))
    sharing = [index for index, mesh in enumerate(layout.meshes) if mesh == layout.meshes[worst]]
    names = " and ".join(layout.stages[index].label(index) for index in sharing)
    held = " and ".join(str(most_held(step.order, index)) for index in sharing)
    problem = "No plan fits the device:" if refused else f"The budget is {show_bytes(limit)} per device, but"
    names += "" if step.signature.trains else ", in a forward pass alone,"
    raise BudgetError(
        f"{problem} the smallest plan for {names} needs {show_bytes(floor, estimated=refused)}, with {held} "
        f"microbatch(es) of {step.signature.sizes[0]} rows in flight. "
        f"{'Use more stages' if refused else 'Raise the budget'}, use more microbatches, or choose a "
        f"schedule that holds fewer of them. {needs[worst].refusal}".rstrip(),
        minimum_bytes=floor,
        minimum_is_estimate=refused,
    )


class _Candidates:
    """One stage's ladder of plans, from none to the floor. Each is compiled when it is first asked for."""

    def __init__(self, stage: CompiledStage, copies: int) -> None:
        self.plain, self._copies = stage, copies
        self._compiled = {0: stage}

    @functools.cached_property
    def rungs(self) -> list[StagePlan]:
        job = self.plain.job
        # A forward pass alone has nothing to recompute, but gains from the tiles of its gradient's plans.
        floats = map(is_inexact, (*job.inputs.shapes, *job.varying))
        wanted = floats if job.kinds == "F" else job.wanted
        if not (argnums := tuple(itertools.compress(itertools.count(), wanted))):
            return []
        with blamed(job.stage, job.index, 0), jax.set_mesh(job.mesh):
            return stage_plans(
                job.flat, *job.inputs.shapes, *job.varying, argnums=argnums, copies=self._copies
            )

    def at(self, rung: int) -> CompiledStage:
        if rung not in self._compiled:
            self._compiled[rung] = self.plain.planned(self.rungs[rung])
        return self._compiled[rung]

    def estimate(self, rung: int) -> tuple[int, int, int]:
        """The cost, the bytes kept for all its microbatches, and the working bytes."""
        if not self.rungs:
            return 0, 0, 0
        at = self.rungs[rung]
        return at.cost, self._copies * at.estimated_kept_bytes, at.estimated_working_bytes

    def price(self, rung: int) -> float:
        """The FLOPs per byte saved of stepping down to `rung`, as estimated."""
        saved = sum(self.estimate(rung - 1)[1:]) - sum(self.estimate(rung)[1:])
        return (self.rungs[rung].extra_flops - self.rungs[rung - 1].extra_flops) / max(saved, 1)


@dataclass(frozen=True)
class _Choice:
    """A candidate of the budget search: one rung for each stage on a device."""

    steps: tuple[int, ...]
    cost: int
    peak_bytes: int


class _Device:
    """The stages that share a mesh, and so share the budget."""

    def __init__(self, step: CompiledStep, mesh: Mesh) -> None:
        self._step, self._mesh = step, mesh
        stages = [stage for chain in step.variants for stage in chain if stage.job.mesh == mesh]
        self.stages = [_Candidates(stage, most_held(step.order, stage.job.index)) for stage in stages]
        self._untouched = (0,) * len(stages)
        self.plain = self._measure(self._untouched)

    def choose(self, limit: int) -> tuple[tuple[int, ...], Measurement]:
        """The cheapest rungs found to fit, or else the lowest peak that a budget can ask for."""
        if self.plain.fits(limit):
            return self._untouched, self.plain
        path = self._path()
        # As compiled, the last choice is not always the smallest.
        deepest = [path[(len(path) - 1) * quarters // 4] for quarters in range(5)]
        peaks = [choice.peak_bytes for choice in path]
        proposals = Proposals(
            lambda most: next(c for c in path if c.peak_bytes <= most), min(peaks), peaks[0]
        )
        search = Search(lambda choice, _: self._measure(choice.steps), lambda: proposals, lambda: deepest)
        trial = search.within(limit) or search.floor
        return trial.candidate.steps, trial.measurement

    def _path(self) -> list[_Choice]:
        """Choices from no plan to the floor, each taking the cheapest step that is left."""
        path = [self._untouched]
        while steps := [
            (stage.price(rung + 1), index)
            for index, (stage, rung) in enumerate(zip(self.stages, path[-1], strict=True))
            if rung + 1 < len(stage.rungs)
        ]:
            path.append(tuple(rung + (index == min(steps)[1]) for index, rung in enumerate(path[-1])))
        return list(map(self._choice, path))

    def _choice(self, rungs: tuple[int, ...]) -> _Choice:
        costs, kept, working = zip(*map(_Candidates.estimate, self.stages, rungs), strict=True)
        return _Choice(rungs, sum(costs), sum(kept) + max(working))

    def _measure(self, rungs: Sequence[int]) -> Measurement:
        compiled = {stage.plain: stage.at(rung) for stage, rung in zip(self.stages, rungs, strict=True)}
        footprints = {plain: Footprint.of(stage) for plain, stage in compiled.items()}
        peak = peak_bytes(self._mesh, self._step.order, self._step.stages, footprints)
        return Measurement(peak, refusal=max(stage.refusal for stage in compiled.values()))
