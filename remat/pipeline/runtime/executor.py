"""The core of every pipeline: stages and a schedule in, a loss and gradients out."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import Mesh

from remat._types import Array, PyTree
from remat._units import Share
from remat.pipeline import hosts
from remat.pipeline.batches import count_rows, microbatch_sizes, named_arrays, row_unit
from remat.pipeline.compile.stages import Inputs, Stage, Tree
from remat.pipeline.compile.state import StateChanges, variables_thawed
from remat.pipeline.compile.steps import CompiledStep, Divide, PipelineSpec, StepSignature
from remat.pipeline.devices import is_local, keep_freed_memory, moved, put, type_on, without_mesh
from remat.pipeline.memory import budgets
from remat.pipeline.memory.accounts import PipelinePlan
from remat.pipeline.memory.budgets import Limit
from remat.pipeline.memory.options import host_price
from remat.pipeline.memory.residents import OptimizerMemory
from remat.pipeline.runtime.cotangents import Scaler, checked_scale
from remat.pipeline.runtime.gradients import as_gradients
from remat.pipeline.runtime.recording import TracePath
from remat.pipeline.runtime.runs import StepRun
from remat.pipeline.schedules import Schedule
from remat.placement.signature import context
from remat.trees.marks import is_array, is_key
from remat.trees.partition import partition

_STEPS_KEPT = 32
_WORTH_DOUBLING = 0.75  # of the peak before. GPipe holds the whole batch, in however many parts.
_MOST_DOUBLED = 8  # times the count that the bubble asks for

_Sizer: TypeAlias = Callable[[StepSignature], OptimizerMemory]


@dataclass(frozen=True)
class StageArguments:
    """The arguments of a step, with one entry per stage.

    Attributes:
        batches: The arrays to divide into microbatches, under the names that errors should call them.
        extras: Pytrees that every microbatch sees whole, and that get no gradient.
    """

    params: Sequence[PyTree]
    batches: Sequence[Mapping[str, PyTree]]
    extras: Sequence[PyTree] | None = None
    key: Array | None = None

    def of_stage(self, index: int) -> tuple[PyTree, PyTree, PyTree]:
        return self.params[index], self.batches[index], (self.extras and self.extras[index], self.key)


class StepResult(NamedTuple):
    """`reported` and `carried` are changes of state. See `compile.state`."""

    loss: Array
    metrics: PyTree
    reported: PyTree
    carried: list[StateChanges]
    gradients: Sequence[PyTree] = ()


class Executor:
    """Runs stages in the order of `schedule`, each on the mesh of its rank. See `devices.arrange`.

    Attributes:
        optimizer: From a step's signature to what the optimizer holds, once there is one.
    """

    def __init__(
        self,
        names: Sequence[str],
        divide: Divide,
        schedule: Schedule,
        meshes: Sequence[Mesh],
        limit: Limit | None,
        *,
        chooses_count: bool,
    ) -> None:
        by_stage = tuple(meshes[schedule.rank_of(index)] for index in range(len(names)))
        hosts.agreed(lambda: hosts.check_transfers(by_stage))
        for mesh in meshes if limit and limit.offload else ():
            host_price(mesh)  # Raises now, and not only once the limit binds.
        keep_freed_memory(meshes)
        self.limit, self._chooses_count, self._fewest = limit, chooses_count, schedule.microbatches
        self.layout = PipelineSpec(tuple(map(Stage, names)), schedule, by_stage)
        self.optimizer: _Sizer | None = None
        self._step_for = functools.lru_cache(_STEPS_KEPT)(functools.partial(_compile, divide))
        self._layouts: dict[Hashable, PipelineSpec] = {}

    def choose_count(self, batch: PyTree, arguments: Callable[[], StageArguments]) -> None:
        """For microbatches="auto", set the schedule for this batch. `arguments` gives those for `layout`.

        A smaller microbatch repeats no work, so the count doubles while that spares some recomputation.
        """
        if not self._chooses_count:
            return
        if (key := (tuple(x.shape for x in partition(batch)[0]), self.optimizer)) in self._layouts:
            self.layout = self._layouts[key]
            return
        rows = max((shape[0] for shape in key[0] if shape), default=1)
        self.layout = best = self.layout.with_microbatches(min(self._fewest, max(rows, 1)))
        least = math.inf
        while self.limit and isinstance(self.limit.size, int):
            plan = self.plan_of(self.compiled(arguments(), planned=False))
            if self.limit.needed_by(plan) <= self.limit.size and not any(plan.peak_is_estimate):
                best = self.layout
                break
            if max(plan.peak_bytes) > _WORTH_DOUBLING * least:
                break
            best, least, count = self.layout, max(plan.peak_bytes), self.layout.schedule.microbatches
            if count >= min(rows, _MOST_DOUBLED * self._fewest):
                break
            self.layout = self.layout.with_microbatches(min(2 * count, rows))
        self.layout = self._layouts[key] = best

    def check_lists(self, **lists: Sequence[PyTree]) -> None:
        """Raises unless each has an entry per stage. Other processes learn of that in their exchange."""
        stages = len(self.layout.stages)
        for name, trees in lists.items():
            if not (is_list := isinstance(trees, list | tuple)) or len(trees) != stages:
                found = f"has {len(trees)}" if is_list else f"is a {type(trees).__name__}"
                hosts.fail(
                    ValueError(
                        f"{name} must be a list with one pytree for each of the {stages} stages, but it "
                        f"{found}. Give None for a stage that has none."
                    )
                )

    def place(self, params: Sequence[PyTree]) -> list[PyTree]:
        """Each stage's tree on that stage's devices."""
        self.check_lists(params=params)
        hosts.agreed(lambda: None, lambda _: self._describe("place", StageArguments(params, ())))
        return [moved(tree, mesh) for tree, mesh in zip(params, self.layout.meshes, strict=True)]

    @without_mesh("A pipeline")
    def compiled(
        self, arguments: StageArguments, *, planned: bool = True, assumed: _Sizer | None = None
    ) -> CompiledStep:
        """The programs for these arguments, which may be abstract. They are compiled on first use.

        The `assumed` optimizer stands in while there is none.
        """
        return self._compiled(arguments, True, self.limit if planned else None, "compile", assumed=assumed)[0]

    @without_mesh("A pipeline")
    def plan_of(self, step: CompiledStep) -> PipelinePlan:
        return budgets.plan_of(step, self.optimizer(step.signature) if self.optimizer else None)

    @without_mesh("A pipeline")
    def evaluate(self, arguments: StageArguments, trace: TracePath) -> StepResult:
        # A share is of a training step.
        limit = None if self.limit and isinstance(self.limit.size, Share) else self.limit
        step, _ = self._compiled(arguments, False, limit, f"evaluate, traced: {trace is not None}")
        run = StepRun(step, _fixed(step, arguments), (), trace)
        loss, metrics, _ = run.finish()
        aux, reported = step.objective.aux.fill(metrics)
        return StepResult(loss, aux, reported, run.changes())

    @without_mesh("A pipeline")
    def value_and_grad(self, arguments: StageArguments, loss_scale: Scaler, trace: TracePath) -> StepResult:
        read_scale = functools.cache(functools.partial(checked_scale, loss_scale))
        call = f"value_and_grad, traced: {trace is not None}"
        step, limit = self._compiled(arguments, True, self.limit, call, read_scale)
        scale = read_scale() or 1.0
        fixed = _fixed(step, arguments)
        last = step.stages[0][-1]
        seeded = [index for index, seed in enumerate(last.passes.seeds) if seed is not None]
        # The loss's slope by a lone term is one number, which can scale the gradients afterwards.
        is_lone = [shape.size for shape in last.seed_shapes] == [1] and step.objective.rescales
        seeds: list[Array | int] = [1] * len(seeded)
        if seeded and step.objective.loss and not is_lone:
            forward, _ = self._compiled(arguments, False, limit, "find the sums")
            _, _, slopes = StepRun(forward, fixed, (), None).finish()
            seeds = [slopes[index] for index in seeded]
        run = StepRun(step, fixed, _seeds(step, seeds, scale), trace)
        loss, metrics, slopes = run.finish()
        factor: Array | float | None = slopes[seeded[0]] if is_lone and step.objective.loss else None
        if loss_scale is not None:
            factor = (1 if factor is None else factor) / scale
        gradients = []
        for index, inputs in enumerate(step.signature.inputs):
            params = inputs.params.static.fill(fixed[index][: len(inputs.params.shapes)])
            gradients.append(as_gradients(params, run.gradients(index, factor)))
        aux, reported = step.objective.aux.fill(metrics)
        return StepResult(loss, aux, reported, run.changes(), gradients)

    def _compiled(
        self,
        arguments: StageArguments,
        trains: bool,
        limit: Limit | None,
        call: str,
        scale: Callable[[], float | None] = lambda: None,
        assumed: _Sizer | None = None,
    ) -> tuple[CompiledStep, Limit | None]:
        # The scale is read in here, since a process that refuses it must tell the others, or they would wait.
        signature, _ = hosts.agreed(
            lambda: (self._signature(arguments, trains), scale()),
            lambda found: self._describe(f"{call}, loss_scale: {found[1]}", arguments),
        )
        optimizer = (self.optimizer or assumed) if limit and limit.is_total else None
        return self._step_for(self.layout, signature, limit, optimizer)

    def _signature(self, arguments: StageArguments, trains: bool) -> StepSignature:
        inputs = tuple(
            Inputs(*(Tree.of(tree, functools.partial(type_on, mesh=mesh)) for tree in arguments.of_stage(i)))
            for i, mesh in enumerate(self.layout.meshes)
        )
        unit = row_unit([shape for each in inputs for shape in each.batch.shapes])
        sizes = microbatch_sizes(count_rows(arguments.batches), self.layout.schedule.microbatches, unit)
        return StepSignature(inputs, sizes, trains, context())

    def _describe(self, call: str, arguments: StageArguments) -> list[str]:
        """The step, on each of the topics that processes must agree on."""
        schedule = self.layout.schedule
        devices = str([[device.id for device in mesh.devices.flat] for mesh in self.layout.meshes])
        batches = [*arguments.batches, {"extras": arguments.extras, "key": arguments.key}]
        shapes = (hosts.describe(named_arrays(trees)) for trees in ([{"params": arguments.params}], batches))
        return [f"{call}, {self.limit}", _schedule_text(schedule), devices, *shapes]


def _compile(
    divide: Divide,
    spec: PipelineSpec,
    signature: StepSignature,
    limit: Limit | None,
    optimizer: _Sizer | None,
) -> tuple[CompiledStep, Limit | None]:
    """The step, and the bytes that it was fitted to."""
    step = hosts.agreed(lambda: CompiledStep(spec, signature, divide), _describe_step)
    if limit is None:
        step.join_pairs()
        return step, None
    sizes = optimizer(signature) if optimizer else None
    budgets.join_pairs_within(step, limit := budgets.fit(step, limit, sizes), sizes)
    return step, limit


def _fixed(step: CompiledStep, arguments: StageArguments) -> list[list[Array]]:
    def of_stage(index: int, inputs: Inputs) -> list[Array]:
        pairs = zip(partition(arguments.of_stage(index))[0], inputs.shapes, strict=True)
        return [put(array, shape.sharding) for array, shape in pairs]

    return list(itertools.starmap(of_stage, enumerate(step.signature.inputs)))


def _seeds(step: CompiledStep, slopes: Sequence[Array | int], scale: float) -> list[Array]:
    if not is_local(step.layout.meshes[-1]):
        return []
    pairs = zip(slopes, step.stages[0][-1].seed_shapes, strict=True)
    return [put(_filled(slope * scale, shape), shape.sharding) for slope, shape in pairs]


def _filled(value: Array | float, shape: ShapeDtypeStruct) -> Array | np.ndarray:
    if isinstance(value, jax.Array):
        return jnp.broadcast_to(value, shape.shape).astype(shape.dtype)
    return np.full(shape.shape, value, shape.dtype)


def gather(tree: PyTree) -> PyTree:
    """`tree` with its arrays copied to the host, in every process."""

    def to_host(leaf: PyTree) -> PyTree:
        if not is_array(leaf):
            return leaf
        if is_key(leaf):
            return jax.random.wrap_key_data(to_host(jax.random.key_data(leaf)), dtype=leaf.dtype)
        return hosts.on_every_host(leaf)

    hosts.agreed(lambda: None, lambda _: ["gather", "", "", _describe_tree(tree)])
    return variables_thawed(jax.tree.map(to_host, tree))


def _describe_tree(tree: PyTree) -> str:
    """Its arrays and its containers. A static field may print with its address, which no two share."""
    structure = re.sub(r"0x[0-9a-f]+", "", str(jax.tree.structure(tree)))
    return f"{hosts.describe(named_arrays([{'tree': tree}]))} in {structure}"


@functools.lru_cache(maxsize=8)
def _schedule_text(schedule: Schedule) -> str:
    return " | ".join(" ".join(map(str, row)) for row in schedule.rows)


def _describe_step(step: CompiledStep) -> list[str]:
    """What crosses between stages, which differs if the processes' functions do."""
    crossing = {
        f"stage {stage.job.index}'s {what} {index}": shape
        for stage in itertools.chain(*step.variants)
        for what, shapes in (("output", stage.result.shapes), ("cotangent", stage.seed_shapes))
        for index, shape in enumerate(shapes)
    }
    return ["", "", "", "", "", hosts.describe(crossing)]
