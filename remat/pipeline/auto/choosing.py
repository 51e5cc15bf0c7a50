"""The cuts that parameters are placed for: even ones, unless under a limit on memory others are faster."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from typing import TYPE_CHECKING

from jax.sharding import Mesh

from remat._errors import BudgetError
from remat._types import Array, PyTree
from remat.pipeline.auto.calls import Cutter, Splitter, agreed_on_cuts
from remat.pipeline.auto.cuts.partitioning import LossGraph, choose_cuts
from remat.pipeline.auto.cuts.recomputing import Room
from remat.pipeline.auto.parameters.abstract import AbstractTree
from remat.pipeline.auto.parameters.joining import OwnTree
from remat.pipeline.auto.parameters.ownership import Ownership
from remat.pipeline.auto.split import CutLoss, split_of
from remat.pipeline.compile.state import without_state
from remat.pipeline.compile.steps import StepSignature
from remat.pipeline.memory.accounts import bytes_per_device, most_held
from remat.pipeline.memory.residents import OptimizerMemory
from remat.pipeline.runtime.executor import Executor
from remat.pipeline.runtime.updates.optimizer import memory_of, state_bytes
from remat.trees.partition import wants_gradient

if TYPE_CHECKING:
    import optax

_MOMENTS_OF_ADAM = 2


class CutChooser:
    def __init__(self, splitter: Splitter, executor: Executor) -> None:
        self._splitter, self._executor, self._meshes = splitter, executor, executor.layout.meshes
        self._tx: optax.GradientTransformation | None = None

    def make_room_for(self, tx: optax.GradientTransformation) -> None:
        """From now on, `memory=` counts this optimizer's state."""
        needs = memory_of(tx, self._meshes)

        def sizes(signature: StepSignature) -> OptimizerMemory:
            split = split_of(signature)
            return needs(*_placed(split.shapes.params, split.layout))

        self._tx, self._executor.optimizer = tx, sizes

    def chosen(self, plain: PyTree, batch: PyTree, state: PyTree, key: Array | None) -> CutLoss:
        def split(choose: Cutter) -> CutLoss:
            return agreed_on_cuts(lambda: self._splitter.of_whole(plain, batch, state, key, choose))

        even = functools.partial(choose_cuts, placement=self._executor.layout.schedule.placement)

        def fitted(loss: LossGraph) -> Ownership:
            return even(loss, room=self._room(loss.form))

        self._executor.choose_count(batch, lambda: split(fitted).abstract_arguments())
        first = split(even)
        if (
            not self._room(first.shapes.params)
            or (second := split(fitted)).layout.marks == first.layout.marks
        ):
            return first
        # The room is an estimate, so the real plans decide. Even cuts win a tie, since they do not depend on
        # the limit, and so the least limit that a refusal offers will work.
        return min(first, second, key=self._step_time)

    def _step_time(self, split: CutLoss) -> float:
        try:
            step = self._executor.compiled(split.abstract_arguments(), assumed=self._moments_of_adam)
        except BudgetError:
            return math.inf
        return step.simulated().makespan

    def _moments_of_adam(self, signature: StepSignature) -> OptimizerMemory:
        sizes: Counter[Mesh] = Counter()
        for mesh, inputs in zip(self._meshes, signature.inputs, strict=True):
            sizes[mesh] += _MOMENTS_OF_ADAM * bytes_per_device(inputs.params.shapes)
        return OptimizerMemory(sizes)

    def _room(self, form: AbstractTree) -> Room | None:
        if (limit := self._executor.limit) is None or not isinstance(limit.size, int):
            return None
        schedule = self._executor.layout.schedule
        order, sharing = schedule.order(), Counter(self._meshes)
        return Room(
            size_bytes=[limit.size / sharing[mesh] for mesh in self._meshes],
            held=[most_held(order, stage) for stage in range(schedule.stages)],
            devices=self._meshes[0].size,
            moments=self._moments(form) if limit.is_total else None,
        )

    def _moments(self, form: AbstractTree) -> float:
        """The optimizer's bytes per trained byte. Parameters are often placed before it is known."""
        if self._tx is None:
            return _MOMENTS_OF_ADAM
        uncut = Ownership(form, {}, (0,) * len(form.avals), ())
        trained = list(itertools.compress(form.avals, wants_gradient(form.avals, form.static)))
        placed, view = _placed(form, uncut)
        return state_bytes(self._tx, placed, self._meshes, view).total() / (bytes_per_device(trained) or 1)


def _placed(form: AbstractTree, layout: Ownership) -> tuple[list[PyTree], OwnTree]:
    """The types of the placed parameters, and how an optimizer sees them."""
    return layout.of_params.apart(without_state(form.static.fill(form.avals))), OwnTree(layout.of_params)
