"""A plan for each stage, so that every device stays within one budget."""

from __future__ import annotations

import bisect
import functools
import itertools
import warnings
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from remat._errors import BudgetError, RematWarning
from remat._units import Share, show_bytes
from remat.display.progress import progress
from remat.pipeline import hosts
from remat.pipeline.devices import is_local
from remat.pipeline.memory import Footprint, PipelinePlan, most_held, peak_bytes
from remat.pipeline.stages import CompiledStage, blamed
from remat.pipeline.steps import Step
from remat.planner.ladder import Rung, ladder


def fit(step: Step, budget: int | Share) -> None:
    """Swap the step's stages for ones that recompute, until each device was measured to fit."""
    peak = max(plan_of(step).peak_bytes)
    limit = int(budget.fraction * peak) if isinstance(budget, Share) else budget
    if peak <= limit:
        return
    if not step.signature.trains:
        if not isinstance(budget, Share):
            warnings.warn(
                f"A forward pass alone needs {show_bytes(peak)}, above the budget of {show_bytes(limit)}, "
                "and it keeps nothing that could be recomputed. Evaluate a smaller batch.",
                RematWarning,
                stacklevel=5,
            )
        return
    meshes = step.layout.meshes
    # Processes that do not run a mesh of several devices still plan it, to learn its shardings.
    devices = {mesh: _Device(step, mesh) for mesh in meshes if is_local(mesh) or mesh.size > 1}
    with progress("Planning the stages"):
        needs = hosts.agreed(lambda: [devices[m].need(limit) if m in devices else 0 for m in meshes])
        _check(step, hosts.maximum(needs), limit)
        choices = hosts.agreed(lambda: [device.choose(limit) for device in devices.values()])
    for plain, planned in itertools.chain(*choices):
        step.substitute(plain, planned)


def plan_of(step: Step) -> PipelinePlan:
    """The step's memory, as compiled. Every process must make this call."""
    first = step.stages[0]
    peaks = {mesh: _Device(step, mesh).plain_peak for mesh in filter(is_local, set(step.layout.meshes))}
    return PipelinePlan(
        microbatches_held=tuple(most_held(step.order, index) for index in range(len(first))),
        kept_bytes=hosts.maximum([Footprint.of(stage).held["F"] for stage in first]),
        extra_flops=hosts.maximum([stage.extra_flops for stage in first]),
        peak_bytes=hosts.maximum([peaks.get(mesh, 0) for mesh in step.layout.meshes]),
    )


def _check(step: Step, needs: Sequence[int], limit: int) -> None:
    if (floor := max(needs)) <= limit:
        return
    layout = step.layout
    sharing = [index for index, mesh in enumerate(layout.meshes) if mesh == layout.meshes[needs.index(floor)]]
    names = " and ".join(layout.stages[index].label(index) for index in sharing)
    held = " and ".join(str(most_held(step.order, index)) for index in sharing)
    raise BudgetError(
        f"The budget is {show_bytes(limit)} per device, but the smallest plan for {names} needs "
        f"{show_bytes(floor)}, with {held} microbatch(es) of {step.signature.sizes[0]} rows in flight. "
        "Raise the budget, use more microbatches, or choose a schedule that holds fewer of them.",
        minimum_bytes=floor,
    )


class _Candidates:
    """One stage's ladder of plans, from none to the floor. Each is compiled when it is first asked for."""

    def __init__(self, stage: CompiledStage, copies: int) -> None:
        self.plain, self._copies = stage, copies
        self._compiled = {0: stage}

    @functools.cached_property
    def rungs(self) -> list[Rung]:
        job = self.plain.job
        if not (argnums := tuple(itertools.compress(itertools.count(), job.wanted))):
            return []
        with blamed(job.stage, job.index, 0), jax.set_mesh(job.mesh):
            return ladder(job.flat, *job.inputs.shapes, *job.varying, argnums=argnums, copies=self._copies)

    def at(self, rung: int) -> CompiledStage:
        if rung not in self._compiled:
            self._compiled[rung] = self.plain.planned(self.rungs[rung])
        return self._compiled[rung]

    def price(self, rung: int) -> float:
        """The FLOPs per byte saved of stepping down to `rung`, as estimated."""

        def estimate(rung: Rung) -> int:
            return self._copies * rung.estimated_kept_bytes + rung.estimated_working_bytes

        above, below = self.rungs[rung - 1 : rung + 1]
        return (below.extra_flops - above.extra_flops) / max(estimate(above) - estimate(below), 1)


class _Device:
    """The stages that share a mesh, and so share the budget. A choice is one rung for each."""

    def __init__(self, step: Step, mesh: Mesh) -> None:
        self._step, self._mesh = step, mesh
        stages = [stage for chain in step.variants for stage in chain if stage.job.mesh == mesh]
        self._stages = [_Candidates(stage, most_held(step.order, stage.job.index)) for stage in stages]
        self.plain_peak = self._peak([0] * len(stages))

    def need(self, limit: int) -> int:
        """The peak of a choice within `limit`, or else the lowest peak that a budget can ask for."""
        if self.plain_peak <= limit:
            return self.plain_peak
        peaks = [self.plain_peak]
        for choice in self._deepest:
            peaks.append(self._peak(choice))
            if peaks[-1] <= limit:
                break
        return min(peaks)

    def choose(self, limit: int) -> list[tuple[CompiledStage, CompiledStage]]:
        """Each stage, and its cheapest plan that a bisection finds to fit. `need` showed that one does."""
        if self.plain_peak <= limit:
            return []

        def fits(choice: Sequence[int]) -> bool:
            return self._peak(choice) <= limit

        last = self._path.index(next(filter(fits, self._deepest)))
        choice = self._path[bisect.bisect_left(self._path, True, lo=1, hi=last, key=fits)]
        return [(stage.plain, stage.at(rung)) for stage, rung in zip(self._stages, choice, strict=True)]

    @functools.cached_property
    def _path(self) -> list[list[int]]:
        """Choices from no plan to the floor, each taking the cheapest step that is left."""
        path = [[0] * len(self._stages)]
        while steps := [
            (stage.price(rung + 1), index)
            for index, (stage, rung) in enumerate(zip(self._stages, path[-1], strict=True))
            if rung + 1 < len(stage.rungs)
        ]:
            path.append([rung + (index == min(steps)[1]) for index, rung in enumerate(path[-1])])
        return path

    @property
    def _deepest(self) -> list[list[int]]:
        """Where to look for the floor: as compiled, the last choice is not always the smallest."""
        last = len(self._path) - 1
        return [self._path[index] for index in dict.fromkeys(last * share // 4 for share in (4, 3, 2, 1))]

    def _peak(self, choice: Sequence[int]) -> int:
        footprints = {s.plain: Footprint.of(s.at(rung)) for s, rung in zip(self._stages, choice, strict=True)}
        return peak_bytes(self._mesh, self._step.order, self._step.stages, footprints)
