"""All the programs of a step, compiled for one set of shapes.

Stages are compiled first to last, each for the types that the one before returns. Microbatches differ by at
most one unit of rows, so there are one or two such chains.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from remat._types import Array
from remat.pipeline import hosts
from remat.pipeline.compile.executables import JointProgram, total_type
from remat.pipeline.compile.objectives import Objective
from remat.pipeline.compile.stages import CompiledStage, Inputs, Job, Stage, StageFunction, Tree, blamed
from remat.pipeline.devices import is_local, replicated, type_on
from remat.pipeline.schedules import Action, Schedule
from remat.pipeline.schedules.pairs import Turn, has_pairs, paired
from remat.pipeline.schedules.simulation import Simulation
from remat.trees.partition import partition


@dataclass(frozen=True)
class PipelineSpec:
    """What a pipeline is, whatever it is called with. `meshes` has one entry per stage."""

    stages: tuple[Stage, ...]
    schedule: Schedule
    meshes: tuple[Mesh, ...]

    def __hash__(self) -> int:
        return self.schedule.microbatches  # Each step looks one up, and to hash every action would be slow.

    def with_microbatches(self, count: int) -> PipelineSpec:
        old = self.schedule
        new = Schedule.build(old.name, ranks=old.ranks, microbatches=count, chunks=old.stages // old.ranks)
        return replace(self, schedule=new)


@dataclass(frozen=True)
class StepSignature:
    """What decides a step's programs."""

    inputs: tuple[Inputs, ...]
    sizes: tuple[int, ...]
    trains: bool
    settings: Hashable  # Such as the precision of matrix products.

    def __hash__(self) -> int:
        # Hashing every leaf's type would cost each step more than comparing them does.
        return hash((self.sizes, self.trains, tuple(each.batch.shapes for each in self.inputs)))


class Division(NamedTuple):
    """What the stages run, which of their parameters they carry as state, and how they make the loss."""

    functions: Sequence[StageFunction]
    carried: Sequence[Sequence[int]]
    objective: Objective


# It raises if the stages cannot run with these shapes.
Divide: TypeAlias = Callable[[PipelineSpec, StepSignature], Division]


class CompiledStep:
    """A compiled step. `stages[microbatch][stage]` is shared by the microbatches of one size."""

    def __init__(self, layout: PipelineSpec, signature: StepSignature, divide: Divide) -> None:
        self.layout, self.signature = layout, signature
        self._functions, self._carried, self.objective = divide(layout, signature)
        sizes = signature.sizes
        self.order = _order(layout.schedule, len(sizes), signature.trains)
        self.turns: list[Turn] = [(action,) for action in self.order]
        self.joints: dict[Turn, JointProgram] = {}
        self._check_order_of_state()
        chains = {rows: self._chain(rows) for rows in dict.fromkeys(sizes)}
        self.stages = [chains[rows] for rows in sizes]
        self.variants = list(chains.values())
        self.finish = jax.jit(self.objective.finish, out_shardings=replicated(layout.meshes[-1]))
        self.finished = self.finish.eval_shape([list(chain[-1].result.shapes) for chain in self.stages])
        self.totals = [_Totals(stage) for stage in self.stages[0]]

    @functools.cached_property
    def tickets(self) -> dict[Mesh, list[Array]]:
        """Each microbatch's number and first row. Made on first use: compile-only devices hold no arrays."""
        starts = itertools.accumulate(self.signature.sizes[:-1], initial=0)
        tickets = np.array(list(enumerate(starts)), np.int32)
        meshes = filter(is_local, dict.fromkeys(self.layout.meshes))
        return {mesh: [_on_each_device(ticket, mesh) for ticket in tickets] for mesh in meshes}

    @functools.cached_property
    def refusal(self) -> str:
        """Why the step cannot run, if a program does not fit its devices. Every process must ask."""
        refusals = [max(stage.refusal for stage in sizes) for sizes in zip(*self.variants, strict=True)]
        if not any(anywhere := hosts.maximum(list(map(bool, refusals)))):
            return ""
        index = anywhere.index(True)
        way_out = "Give the pipeline a budget=, or use" if self.signature.trains else "Use"
        return (
            f"RESOURCE_EXHAUSTED: {self.layout.stages[index].label(index)} does not fit its device. "
            f"{way_out} more microbatches or stages. {refusals[index]}"
        ).rstrip()

    def join_pairs(self, fits: Callable[[], bool] = lambda: True) -> None:
        """Compile each of DualPipeV's pairs as one program, if there can be collectives to overlap.

        They come apart again unless the step then `fits`.
        """
        layout, stages = self.layout, list(itertools.chain(*self.variants))
        if not self.signature.trains or any(mesh.size == 1 for mesh in layout.meshes):
            return
        # A callback's failure is blamed on one action.
        if not has_pairs(layout.schedule) or any(stage.calls_back or stage.refusal for stage in stages):
            return
        turns, joint = paired(self.order, layout.schedule.placement), functools.cache(JointProgram)
        joints = {
            turn: joint(
                tuple(self.stages[m][s].actions[kind] for s, kind, m in turn), layout.meshes[turn[0].stage]
            )
            for turn in turns
            if len(turn) > 1
        }
        if hosts.maximum([any(each.measurement.refusal for each in joints.values())])[0]:
            return
        apart = self.turns, self.joints, self.order
        self.turns, self.joints, self.order = turns, joints, list(itertools.chain(*turns))
        if not fits():
            self.turns, self.joints, self.order = apart

    def simulated(self) -> Simulation:
        """The step, with time in proportion to FLOPs. Every process must make this call."""
        work = hosts.maximum([stage.work for stage in self.stages[0]])
        return self.layout.schedule.simulate(*zip(*work, strict=True))

    def substitute(self, old: CompiledStage, new: CompiledStage) -> None:
        for chain in self.variants:
            chain[:] = (new if stage is old else stage for stage in chain)

    def _check_order_of_state(self) -> None:
        for index in itertools.compress(itertools.count(), self._carried):
            forwards = [action for action in self.order if action.stage == index and action.kind == "F"]
            if pair := next(((a, b) for a, b in itertools.pairwise(forwards) if a > b), None):
                raise ValueError(
                    f"The schedule runs {pair[0]} before {pair[1]}, but stage {index} hands its state from "
                    "each microbatch to the next. Put its forward actions in order."
                )

    def _chain(self, rows: int) -> list[CompiledStage]:
        chain: list[CompiledStage] = []
        x, wanted = Tree((), partition(None)[1]), list[bool]()
        for index, stage in enumerate(self.layout.stages):
            with blamed(stage, index, self.signature.sizes.index(rows)):
                chain.append(compiled := CompiledStage(self._job(index, rows, x, wanted)))
            x, wanted = compiled.result, compiled.seeded
        return _without_zero_cotangents(chain)

    def _job(self, index: int, rows: int, x: Tree, wanted: Sequence[bool]) -> Job:
        mesh = self.layout.meshes[index]
        return Job(
            stage=self.layout.stages[index],
            fun=self._functions[index],
            index=index,
            is_last=index == len(self.layout.stages) - 1,
            mesh=mesh,
            inputs=self.signature.inputs[index],
            x=Tree(tuple(type_on(shape, mesh) for shape in x.shapes), x.static),
            x_wanted=wanted,
            carried=self._carried[index],
            rows=rows,
            total_rows=sum(self.signature.sizes),
            kinds="".join(sorted({action.kind for action in self.order if action.stage == index})),
        )


class _Totals:
    """The running sums of one stage's gradients: how they start, and how they end."""

    def __init__(self, stage: CompiledStage) -> None:
        self.shapes = shapes = [stage.types[value] for value in stage.trained]
        self.is_narrow = any(total_type(shape) != shape for shape in shapes)

        def finish(totals: Sequence[Array], factor: Array | None) -> list[Array]:
            scaled = (total if factor is None else total * factor for total in totals)
            return [total.astype(shape.dtype) for total, shape in zip(scaled, shapes, strict=True)]

        shardings = [shape.sharding for shape in shapes]
        self.zeros = jax.jit(lambda: [jnp.zeros_like(total_type(s)) for s in shapes], out_shardings=shardings)
        self.finish = jax.jit(finish, donate_argnums=() if self.is_narrow else 0, out_shardings=shardings)


def _without_zero_cotangents(chain: list[CompiledStage]) -> list[CompiledStage]:
    """A zero sent back for a value that the loss does not use could meet an infinite slope, and give NaN."""
    for index in reversed(range(1, len(chain))):
        stage = chain[index]
        if (reached := stage.x_reached) != chain[index - 1].seeded:
            chain[index] = CompiledStage(replace(stage.job, x_wanted=reached), seeded=stage.seeded)
            chain[index - 1] = CompiledStage(chain[index - 1].job, seeded=reached)
    return chain


def _order(schedule: Schedule, microbatches: int, trains: bool) -> list[Action]:
    actions = [action for action in schedule.order() if action.microbatch < microbatches]
    if trains:
        return actions
    forwards = (action for action in actions if action.kind == "F")
    return sorted(forwards, key=lambda action: (action.stage + action.microbatch, action.microbatch))


def _on_each_device(array: NDArray[np.int32], mesh: Mesh) -> Array:
    return jax.make_array_from_callback(array.shape, replicated(mesh), lambda _: array)
