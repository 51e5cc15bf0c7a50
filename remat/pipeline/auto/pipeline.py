"""A pipeline whose stages remat has cut."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import jax

from remat._types import Array, Function, PyTree
from remat._units import Size
from remat.display.progress import progress
from remat.pipeline.auto.calls import Splitter, agreed_on_cuts, at_owners, new_state
from remat.pipeline.auto.choosing import CutChooser
from remat.pipeline.auto.parameters.abstract import as_plain
from remat.pipeline.auto.parameters.joining import OwnTree
from remat.pipeline.auto.split import CutLoss, divide
from remat.pipeline.auto.summary import AutoPipelinePlan, summarise
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.state import variables_frozen
from remat.pipeline.devices import Devices, arrange, built, is_auto, meshes_of
from remat.pipeline.memory.budgets import Limit
from remat.pipeline.runtime import checkpoints
from remat.pipeline.runtime.checkpoints import CheckpointPath
from remat.pipeline.runtime.cotangents import Scaler
from remat.pipeline.runtime.executor import Executor, StepResult, gather
from remat.pipeline.runtime.gradients import as_gradients
from remat.pipeline.runtime.recording import TracePath
from remat.pipeline.runtime.updates.optimizer import across_stages
from remat.pipeline.schedules import Schedule

if TYPE_CHECKING:
    import optax


def auto_pipeline(
    loss_fn: Function,
    *,
    devices: Devices | None = None,
    microbatches: int | Literal["auto"],
    schedule: str | Schedule = "1f1b",
    chunks: int | None = None,
    budget: Size | None = None,
    memory: Size | None = None,
    offload: bool = False,
    reduction: str | None = None,
    has_aux: bool = False,
    exact: bool = True,
    assume_independent: bool = False,
) -> AutoPipeline:
    """Cut `loss_fn(params, batch)` into stages of equal cost, with the loss and gradients of the whole batch.

    The options are those of `Pipeline`, with these differences.

    Args:
        devices: A device or a mesh for each rank. By default, all devices.
        chunks: Stages per rank, as for `Schedule.build`.

    Each new shape of batch costs two traces of the loss, and a compilation of each stage. A tied weight is
    copied once per step to each other stage that reads it.

    >>> import jax.numpy as jnp
    >>> def loss(params, x):
    ...     return jnp.mean(jnp.tanh(x @ params["first"]) @ params["second"])
    >>> params, x = {"first": jnp.eye(2), "second": jnp.ones((2, 2))}, jnp.zeros((4, 2))
    >>> pipe = auto_pipeline(loss, devices=jax.devices()[:2], microbatches=2)
    >>> placed = pipe.place(params, x)
    >>> jax.tree.map(jnp.shape, placed)
    [{'first': (2, 2), 'second': None}, {'first': None, 'second': (2, 2)}]
    >>> value, gradients = pipe.value_and_grad(placed, x)
    >>> jax.tree.map(jnp.shape, pipe.gather(gradients))
    {'first': (2, 2), 'second': (2, 2)}
    """
    loss = Reduction(loss_fn, reduction, has_aux, exact, assume_independent)
    loss.check_count(microbatches)
    chooses_count = is_auto(microbatches)
    if isinstance(schedule, str):
        ranks = len(meshes_of(jax.devices() if devices is None else devices))
        schedule = built(schedule, ranks, microbatches, chunks)
        microbatches = schedule.microbatches
    elif chunks is not None:
        raise ValueError("chunks goes with the name of a schedule. A Schedule already has its stages.")
    schedule, meshes = arrange(getattr(schedule, "stages", 0), schedule, microbatches, devices)
    names, limit = [""] * schedule.stages, Limit.of(budget, memory, offload)
    return AutoPipeline(loss, Executor(names, divide, schedule, meshes, limit, chooses_count=chooses_count))


class AutoPipeline:
    """What `auto_pipeline` returns."""

    def __init__(self, loss: Reduction, executor: Executor) -> None:
        self._loss, self._executor, self._meshes = loss, executor, executor.layout.meshes
        self._splitter = Splitter(loss, executor)
        self._chooser = CutChooser(self._splitter, executor)

    @property
    def schedule(self) -> Schedule:
        """With microbatches="auto", that of the latest batch."""
        return self._executor.layout.schedule

    def place(
        self, params: PyTree, batch: PyTree, *, state: PyTree = None, key: Array | None = None
    ) -> list[PyTree]:
        """The tree of `params` once per stage, on that stage's devices, with None for others' arrays.

        The first call chooses the cuts, from the shapes of `batch`. Later calls keep them, unless the
        parameters have other names or shapes. Of `state`, too, only the shapes are read.
        """
        plain = variables_frozen(as_plain(params))
        self._splitter.layout = self._chooser.chosen(plain, batch, state, key).layout
        return self._executor.place(self._splitter.layout.of_params.apart(plain))

    def gather(self, tree: PyTree) -> PyTree:
        """Placed parameters or gradients as the user's own tree of NumPy arrays, in every process.

        Within an optimizer's state, each list of stages becomes such a tree too.
        """
        return self._view().gathered(gather(tree))

    def save(self, path: CheckpointPath, tree: PyTree) -> None:
        """As `Pipeline.save`. Arrays are saved under the paths of your own tree, whatever the cuts."""
        checkpoints.save(path, tree, self._view())

    def restore(self, path: CheckpointPath, like: PyTree) -> PyTree:
        """As `Pipeline.restore`, also from a pipeline with other cuts or another number of stages."""
        return checkpoints.restore(path, like, self._view())

    def optimizer(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """The optax transformation `tx`, for placed parameters. It sees them as the user's own tree."""
        spread = across_stages(tx, self._meshes, self._view)
        self._chooser.make_room_for(tx)
        return spread

    def value_and_grad(
        self,
        params: Sequence[PyTree],
        batch: PyTree,
        *,
        state: PyTree = None,
        key: Array | None = None,
        loss_scale: Scaler = None,
        trace: TracePath = None,
    ) -> tuple[PyTree, list[PyTree]]:
        """`(loss, gradients)`, or `((loss, aux), gradients)`. The gradients are placed as `params` are.

        NNX state in `params` changes in place, once the step has succeeded.

        Args:
            state: For `loss_fn(params, batch, state)`, which returns its usual result and the new state. The
                first result is then such a pair too, as in `((loss, state), gradients)`.
            key: Folded for each microbatch, and passed to a loss that takes a `key` keyword.
            loss_scale: Scales the backward pass. The results are not scaled.
            trace: A file to record the step in, as a Chrome trace.
        """
        call = functools.partial(agreed_on_cuts, lambda: self._splitter.of_placed(params, batch, state, key))
        self._executor.choose_count(batch, lambda: call()[1])
        split, arguments = call()
        result = self._executor.value_and_grad(arguments, loss_scale, trace)
        gradients = list(map(as_gradients, params, at_owners(split, result.gradients, self._meshes)))
        return self._value(split, result, params, state), gradients

    def evaluate(
        self,
        params: Sequence[PyTree],
        batch: PyTree,
        *,
        state: PyTree = None,
        key: Array | None = None,
        trace: TracePath = None,
    ) -> PyTree:
        """The first result of `value_and_grad`, from forward passes that keep no activations."""
        split, arguments = agreed_on_cuts(lambda: self._splitter.of_placed(params, batch, state, key))
        return self._value(split, self._executor.evaluate(arguments, trace), params, state)

    def plan_for(
        self, params: PyTree, batch: PyTree, *, state: PyTree = None, key: Array | None = None
    ) -> AutoPipelinePlan:
        """The cuts, each device's memory and the simulated bubble, to print.

        It takes the user's own tree, of arrays or of `ShapeDtypeStruct`s. It compiles the stages, but does
        not run them.
        """
        split = self._chooser.chosen(variables_frozen(as_plain(params)), batch, state, key)
        with progress("Compiling the stages"):
            step = self._executor.compiled(split.abstract_arguments())
            return summarise(split, step, self._executor.plan_of(step))

    def __repr__(self) -> str:
        name = getattr(self._loss.loss_fn, "__name__", type(self._loss.loss_fn).__name__)
        return f"auto_pipeline({name}, schedule={self.schedule!r})"

    def _view(self) -> OwnTree:
        return OwnTree(self._splitter.placed_layout().of_params)

    def _value(self, split: CutLoss, result: StepResult, params: Sequence[PyTree], state: PyTree) -> PyTree:
        """What the caller gets beside the gradients."""
        returned = new_state(split, result, params, state, self._meshes)
        value = (result.loss, result.metrics) if self._loss.has_aux else result.loss
        return value if state is None else (value, returned)
