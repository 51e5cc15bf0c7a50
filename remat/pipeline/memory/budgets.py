"""A plan for each stage, so that every device stays within one budget.

Each stage lists its options by *level*, from 0, which recomputes nothing, to the floor. Stages on one
device share its budget, so their levels are merged into one path, on which each step is the one that saves
bytes for the fewest FLOPs:

    (0, 0)  (1, 0)  (2, 0)  (2, 1)  (3, 1) ...

The planner's budget search then picks from that path, and confirms each pick by compiling its stages.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from remat._errors import BudgetError
from remat._units import FLOOR, Share, Size, parse_budget, parse_size, show_bytes
from remat.display.progress import progress
from remat.display.tables import to_text
from remat.graph.sources import stack_of
from remat.pipeline import hosts
from remat.pipeline.compile.stages import CompiledStage
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.devices import is_local
from remat.pipeline.memory.accounts import Footprint, PipelinePlan, most_held, peak_bytes
from remat.pipeline.memory.options import StageOptions
from remat.pipeline.memory.residents import OptimizerMemory, Residents
from remat.planner.search.budgets import Proposals, Search
from remat.targets.breakdowns import breakdown
from remat.targets.buffers import HeldArray, Role, compiled_arrays
from remat.targets.measuring import Measurement, device_bytes

# A process that does not plan a stage sees the first that can apply.
_SPANS = ("", "keep", "offload", "recompute", "early")


@dataclass(frozen=True)
class Limit:
    """A `budget=`, or if it `is_total`, a `memory=`. With `offload`, host memory may help to meet it."""

    size: int | Share
    is_total: bool = False
    offload: bool = False

    @classmethod
    def of(cls, budget: Size | None, memory: Size | None, offload: bool) -> Limit | None:
        if budget is not None and memory is not None:
            raise ValueError(
                "Give budget=, for the activations, or memory=, for all that a device holds. Not both."
            )
        if memory is not None:
            return cls(parse_size(memory, what="memory"), True, offload)
        if budget is None and offload:
            raise ValueError("offload=True is a way to meet a limit, so give budget= or memory= too.")
        return None if budget is None else cls(parse_budget(budget), False, offload)

    def needed_by(self, plan: PipelinePlan) -> int:
        return max(plan.total_bytes if self.is_total else plan.peak_bytes)


def join_pairs_within(step: CompiledStep, limit: Limit, optimizer: OptimizerMemory | None) -> None:
    """A pair works on two microbatches at once, so it is joined only if the limit leaves room for that."""
    size = limit.size
    assert isinstance(size, int)
    step.join_pairs(lambda: limit.needed_by(plan_of(step, optimizer)) <= size)


def fit(step: CompiledStep, asked: Limit, optimizer: OptimizerMemory | None) -> Limit:
    """Swap the stages for ones that recompute, until each device was measured to fit. Returns it in bytes."""
    plan, budget = plan_of(step, optimizer), asked.size
    peak, refused = asked.needed_by(plan), any(plan.peak_is_estimate)
    limit = int(budget.fraction * peak) if isinstance(budget, Share) else budget
    if peak <= limit and not refused:
        return replace(asked, size=limit)
    meshes = step.layout.meshes
    # Processes that do not run a mesh of several devices still plan it, to learn its shardings.
    residents = _residents(step, optimizer) if asked.is_total else dict.fromkeys(meshes, Residents())
    devices = {
        m: _Device(step, m, own, asked.offload) for m, own in residents.items() if is_local(m) or m.size > 1
    }

    def within(limit: int) -> tuple[dict[CompiledStage, CompiledStage], list[Measurement]]:
        chosen = hosts.agreed(lambda: {mesh: device.choose(limit) for mesh, device in devices.items()})
        planned = {
            stage.plain: stage.at(level)
            for mesh, (levels, _) in chosen.items()
            for stage, level in zip(devices[mesh].stages, levels, strict=True)
        }
        return planned, [chosen[mesh][1] if mesh in chosen else Measurement(0) for mesh in meshes]

    with progress("Planning the stages"):
        if budget == FLOOR:  # The fullest device sets it, and the others may use as much.
            limit = max(_in_any_process(within(0)[1])[0])
        planned, needs = within(limit)
    _check(step, needs, limit, planned.values(), residents)
    for plain, stage in planned.items():
        step.substitute(plain, stage)
    return replace(asked, size=limit)


def _residents(step: CompiledStep, optimizer: OptimizerMemory | None) -> dict[Mesh, Residents]:
    meshes = dict.fromkeys(step.layout.meshes)
    return {m: Residents.on(m, step, optimizer) for m in meshes}


def plan_of(step: CompiledStep, optimizer: OptimizerMemory | None) -> PipelinePlan:
    """The step's memory, as compiled. Every process must make this call."""
    first, meshes = step.stages[0], step.layout.meshes
    local = {mesh: _Device(step, mesh, Residents()).plain for mesh in filter(is_local, set(meshes))}
    peaks, refused = _in_any_process([local.get(mesh, Measurement(0)) for mesh in meshes])
    residents = _residents(step, optimizer)
    return PipelinePlan(
        microbatches_held=tuple(most_held(step.order, index) for index in range(len(first))),
        kept_bytes=hosts.maximum([Footprint.of(stage).held["F"] for stage in first]),
        extra_flops=hosts.maximum([stage.extra_flops for stage in first]),
        spans=tuple(_SPANS[code] for code in hosts.maximum([_SPANS.index(_span(stage)) for stage in first])),
        peak_bytes=peaks,
        peak_is_estimate=refused,
        optimizer_bytes=tuple(optimizer.state[mesh] if optimizer else 0 for mesh in meshes),
        total_bytes=tuple(residents[mesh].total(peak) for mesh, peak in zip(meshes, peaks, strict=True)),
    )


def _span(stage: CompiledStage) -> str:
    if "W" not in stage.actions:
        return ""
    return "keep" if stage.span == "recompute" and not any(stage.job.x_wanted) else stage.span


def _in_any_process(measurements: Sequence[Measurement]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """The largest of each peak, and whether it is only an estimate."""
    peaks, refused = hosts.maximum(
        [[m.temp_bytes for m in measurements], [bool(m.refusal) for m in measurements]]
    )
    return tuple(peaks), tuple(map(bool, refused))


def _check(
    step: CompiledStep,
    needs: Sequence[Measurement],
    limit: int,
    planned: Iterable[CompiledStage],
    residents: Mapping[Mesh, Residents],
) -> None:
    peaks, refusals = _in_any_process(needs)
    refused, floor = max(sizes := list(zip(refusals, peaks, strict=True)))
    if floor <= limit and not refused:
        return
    layout, worst = step.layout, sizes.index((refused, floor))
    sharing = [index for index, mesh in enumerate(layout.meshes) if mesh == layout.meshes[worst]]
    names = " and ".join(layout.stages[index].label(index) for index in sharing)
    held = " and ".join(str(most_held(step.order, index)) for index in sharing)
    beside = residents[layout.meshes[worst]]
    what = "memory" if beside.during_bytes else "budget"
    problem = "No plan fits the device:" if refused else f"The {what} is {show_bytes(limit)} per device, but"
    if floor == beside.closing_bytes:
        raise BudgetError(
            f"{problem} the weights of {names} need {show_bytes(floor)} at the end of a step, with their "
            "gradients and any optimizer's updates, old state and new state. Use more stages, or shard them.",
            minimum_bytes=floor,
        )
    weights = (
        f"{show_bytes(beside.during_bytes)} of that is weights, gradients, optimizer state and the batch. "
    )
    names += "" if step.signature.trains else ", in a forward pass alone,"
    own = (
        _arrays(each, most_held(step.order, each.job.index)) for each in planned if each.job.index in sharing
    )
    arrays = max(own, key=lambda found: sum(array.size_bytes for array in found), default=[])
    raise BudgetError(
        f"{problem} the smallest plan for {names} needs {show_bytes(floor, estimated=refused)}, with {held} "
        f"microbatch(es) of {step.signature.sizes[0]} rows in flight. {weights * bool(beside.during_bytes)}"
        f"{'Use more stages' if refused else f'Raise the {what}'}, use more microbatches, or choose a "
        f"schedule that holds fewer of them. {needs[worst].refusal}".rstrip()
        + f"\n{to_text(breakdown(arrays, floor - beside.during_bytes))}".rstrip(),
        minimum_bytes=floor,
        minimum_is_estimate=refused,
    )


def _arrays(stage: CompiledStage, microbatches: int) -> list[HeldArray]:
    """What a stage holds during its first backward pass, or during a forward pass if it has none."""
    passes, kind = stage.passes, next(kind for kind in "BIF" if kind in stage.actions)
    # A value's first op makes it, or else is the first to read it.
    ops = {value: op for op in reversed((*passes.prepare.ops, *passes.forward.ops)) for value in op.ports}
    held = [(value, Role.KEPT) for value in (*passes.prepare.outputs, *passes.kept * microbatches)]
    if kind == "F":
        held += [(value, Role.FORWARD) for value in passes.outputs]
    else:  # the cotangents that it is sent and sends
        held += [
            (value, Role.GRADIENT)
            for value in itertools.compress(passes.outputs, stage.seeded)
            if not stage.job.is_last
        ]
        held += [(value, Role.GRADIENT) for value in itertools.compress(passes.varying, stage.job.x_wanted)]
    found = compiled_arrays(stage.actions[kind].compiled)
    for value, role in held:
        x, stack = stage.types[value], stack_of((*op.callers, op.eqn) if (op := ops.get(value)) else ())
        found.append(HeldArray(device_bytes(x), str(x.dtype), x.sharding.shard_shape(x.shape), role, stack))
    return found


@dataclass(frozen=True)
class _DevicePlan:
    """A candidate of the budget search: one level for each stage on a device."""

    steps: tuple[int, ...]
    cost: int
    peak_bytes: int


class _Device:
    """The stages that share a mesh, and so share the budget."""

    def __init__(self, step: CompiledStep, mesh: Mesh, residents: Residents, offload: bool = False) -> None:
        self._step, self._mesh, self._residents = step, mesh, residents
        stages = [stage for chain in step.variants for stage in chain if stage.job.mesh == mesh]
        self.stages = [StageOptions(stage, step, offload) for stage in stages]
        self._untouched = (0,) * len(stages)
        self.plain = self._measure(self._untouched)

    def choose(self, limit: int) -> tuple[tuple[int, ...], Measurement]:
        """The cheapest levels found to fit, or else the lowest peak that a budget can ask for."""
        if self.plain.fits(max(limit, self._residents.closing_bytes)):  # Then no plan would lower the need.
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

    def _path(self) -> list[_DevicePlan]:
        """Choices from no plan to the floor, each taking the cheapest step that is left."""
        path = [self._untouched]
        while steps := [
            (stage.price(level + 1), index)
            for index, (stage, level) in enumerate(zip(self.stages, path[-1], strict=True))
            if level + 1 < len(stage.levels)
        ]:
            path.append(tuple(level + (index == min(steps)[1]) for index, level in enumerate(path[-1])))
        return list(map(self._choice, path))

    def _choice(self, levels: tuple[int, ...]) -> _DevicePlan:
        options = [stage.levels[level] for stage, level in zip(self.stages, levels, strict=True)]
        peak = sum(option.held_bytes for option in options) + max(option.working_bytes for option in options)
        return _DevicePlan(
            levels, sum(option.cost for option in options), self._residents.during_bytes + peak
        )

    def _measure(self, levels: Sequence[int]) -> Measurement:
        compiled = {stage.plain: stage.at(level) for stage, level in zip(self.stages, levels, strict=True)}
        footprints = {plain: Footprint.of(stage) for plain, stage in compiled.items()}
        peak = peak_bytes(self._mesh, self._step.order, self._step.stages, footprints, self._step.joints)
        return Measurement(
            self._residents.total(peak), refusal=max(stage.refusal for stage in compiled.values())
        )
