"""A pipeline of stages that the user has cut."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax

from remat._types import Array, Function, PyTree
from remat._units import Size
from remat.pipeline.compile.calling import call_stateless, key_for, required_positions
from remat.pipeline.compile.microbatches.composition import divide
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.devices import Devices, arrange
from remat.pipeline.memory.accounts import PipelinePlan
from remat.pipeline.nodes.nodes import ScheduleChunk, ScheduleNode
from remat.pipeline.runtime.cotangents import Scaler
from remat.pipeline.runtime.executor import Executor, StageArguments, gather
from remat.pipeline.runtime.gradients import added_over_ties
from remat.pipeline.runtime.optimizer import across_stages
from remat.pipeline.runtime.recording import TracePath
from remat.pipeline.schedules import Schedule
from remat.trees.ties import hollowed, tied

if TYPE_CHECKING:
    import optax

StageLike: TypeAlias = Function | ScheduleNode | ScheduleChunk


class Pipeline:
    """Stages on their own devices, with the loss and the gradients of the whole batch.

    Args:
        stages: Each a `stage(params, x)` function, a `ScheduleNode` or a `ScheduleChunk`.
        loss_fn: `loss_fn(y, labels)`, of the last stage's result.
        schedule: The name of a schedule that `Schedule.build` knows, or a `Schedule`.
        devices: A device or a mesh per rank, or one mesh whose first axis is the pipeline's. If there are
            too few, neighbouring ranks share.
        budget: The most that any device may hold in activations and working memory.
        reduction: "weighted" if `loss_fn` returns a pair `(sum, weight)`, of which the step's loss is the
            total sum over the total weight. "mean" and "sum" are checked against the loss, and with
            `exact=False` say how the microbatches' losses are combined.
        has_aux: Whether `loss_fn` returns `(loss, metrics)`.
        exact: If False, each microbatch is computed as if it stood alone, as batch statistics need.
            Otherwise a model whose result microbatches would change is refused.
        assume_independent: Vouches that ops with no rule, such as kernels, keep the examples apart.

    Each stage compiles once per shape, and holds one microbatch's activations from each forward action to
    its backward one. It holds its weights, and their casts, once.

    >>> import jax.numpy as jnp
    >>> stage = lambda w, x: w * x
    >>> pipe = Pipeline([stage, stage], lambda y, labels: jnp.mean(y - labels), microbatches=2)
    >>> params = pipe.place([jnp.float32(2), jnp.float32(3)])
    >>> pipe.value_and_grad(params, jnp.ones(4), jnp.zeros(4))
    (Array(6., dtype=float32), [Array(3., dtype=float32), Array(2., dtype=float32)])
    """

    def __init__(
        self,
        stages: Sequence[StageLike],
        loss_fn: Function,
        *,
        microbatches: int,
        schedule: str | Schedule = "1f1b",
        devices: Devices | None = None,
        budget: Size | None = None,
        reduction: str | None = None,
        has_aux: bool = False,
        exact: bool = True,
        assume_independent: bool = False,
    ) -> None:
        self.stages = _checked(stages)
        self.has_aux = has_aux
        loss = Reduction(loss_fn, reduction, has_aux, exact, assume_independent)
        self.schedule, self.meshes = arrange(len(self.stages), schedule, microbatches, devices)
        functions = [functools.partial(_apply, stage) for stage in self.stages]
        names = [getattr(stage, "name", "") or "" for stage in self.stages]
        self._executor = Executor(
            names, functools.partial(divide, functions, loss), self.schedule, self.meshes, budget
        )

    def place(self, params: Sequence[PyTree]) -> list[PyTree]:
        """Each stage's tree on its devices. A sharded array stays split over the axes that its stage has."""
        return self._executor.place(hollowed(params))

    def gather(self, tree: PyTree) -> PyTree:
        """Parameters, gradients or optimizer state as NumPy arrays, in every process."""
        return tied(gather(tree))

    def optimizer(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """The optax transformation `tx`, for parameters on different devices. Frozen ones do not move."""
        return across_stages(tx, self.meshes)

    def value_and_grad(
        self,
        params: Sequence[PyTree],
        inputs: PyTree,
        labels: PyTree = None,
        *,
        key: Array | None = None,
        loss_scale: Scaler = None,
        trace: TracePath = None,
    ) -> tuple[PyTree, PyTree]:
        """`(loss, gradients)`, or `((loss, metrics), gradients)`, with each gradient on its stage's devices.

        Args:
            key: Folded with the stage and the microbatch, for the functions that take a `key` keyword.
            loss_scale: Scales the backward pass, as a node's `scaler` does. The results are not scaled.
            trace: A file to record the step in, as a Chrome trace.
        """
        arguments = self._arguments(params, inputs, labels, key)
        loss, aux, gradients = self._executor.value_and_grad(arguments, loss_scale, trace)
        gradients = added_over_ties(params, gradients)
        return (loss, aux) if self.has_aux else loss, gradients if isinstance(params, list) else (*gradients,)

    def evaluate(
        self,
        params: Sequence[PyTree],
        inputs: PyTree,
        labels: PyTree = None,
        *,
        key: Array | None = None,
        trace: TracePath = None,
    ) -> PyTree:
        """The loss, or `(loss, metrics)`, from forward passes that keep no activations."""
        loss, aux = self._executor.evaluate(self._arguments(params, inputs, labels, key), trace)
        return (loss, aux) if self.has_aux else loss

    def plan_for(
        self, params: Sequence[PyTree], inputs: PyTree, labels: PyTree = None, *, key: Array | None = None
    ) -> PipelinePlan:
        """What each stage holds and recomputes in a step. It only compiles, so shapes will do."""
        return self._executor.plan_for(self._arguments(params, inputs, labels, key))

    def _arguments(
        self, params: Sequence[PyTree], inputs: PyTree, labels: PyTree, key: Array | None
    ) -> StageArguments:
        batches: list[dict[str, PyTree]] = [{} for _ in self.stages]
        batches[0]["inputs"], batches[-1]["labels"] = inputs, labels
        return StageArguments(tied(params), batches, key=key)


def _checked(stages: Sequence[StageLike]) -> tuple[StageLike, ...]:
    if not isinstance(stages, Sequence) or not stages:
        raise ValueError(f"stages must be a list of at least one stage, but it is {stages!r}.")
    for index, stage in enumerate(stages):
        if not (callable(stage) or isinstance(stage, ScheduleNode | ScheduleChunk)):
            raise TypeError(
                f"stages[{index}] is a {type(stage).__name__}. Give a function stage(params, x), "
                "a ScheduleNode or a ScheduleChunk."
            )
    return tuple(stages)


def _apply(stage: StageLike, params: PyTree, x: PyTree, key: Array | None) -> PyTree:
    if isinstance(stage, ScheduleChunk):
        each = [None] * len(stage.nodes) if params is None else params
        if not isinstance(each, list | tuple) or len(each) != len(stage.nodes):
            raise ValueError(f"The params of {stage!r} must be a list with one pytree for each of its nodes.")
        for index, (node, own) in enumerate(zip(stage.nodes, each, strict=True)):
            x = _apply(node, own, x, None if key is None else jax.random.fold_in(key, index))
        return x
    if not isinstance(stage, ScheduleNode):
        return call_stateless(stage, params, x, **key_for(stage, key))
    if stage.labels is not None or stage.scale_loss_factor is not None:
        raise ValueError(
            f"{stage!r} has labels or a scale_loss_factor, but a pipeline gives the labels to its loss_fn "
            "and weights the microbatches itself. Call reset() on the node."
        )
    fun = stage.fwd_func
    takes_params = stage.params is not None or jax.tree.leaves(params) or required_positions(fun) > 1
    return call_stateless(fun, *([params] if takes_params else []), x, **key_for(fun, key))
