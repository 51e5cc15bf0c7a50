"""A pipeline of stages that the user has cut."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

import jax
from jax.tree_util import keystr

from remat._types import Array, Function, PyTree
from remat._units import Size
from remat.pipeline.compile.calling import key_for, required_positions
from remat.pipeline.compile.microbatches.composition import divide
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.state import (
    StateChanges,
    StateWatcher,
    WithState,
    placed_changes,
    variables_frozen,
    without_state,
    write_variables,
)
from remat.pipeline.devices import Devices, arrange, is_auto
from remat.pipeline.memory.accounts import PipelinePlan
from remat.pipeline.memory.budgets import Limit
from remat.pipeline.nodes.nodes import ScheduleChunk, ScheduleNode
from remat.pipeline.runtime import checkpoints
from remat.pipeline.runtime.checkpoints import CheckpointPath
from remat.pipeline.runtime.cotangents import Scaler
from remat.pipeline.runtime.executor import Executor, StageArguments, StepResult, gather
from remat.pipeline.runtime.gradients import added_over_ties
from remat.pipeline.runtime.recording import TracePath
from remat.pipeline.runtime.updates.mpmd import TreeView
from remat.pipeline.runtime.updates.optimizer import across_stages, memory_of
from remat.pipeline.schedules import Schedule
from remat.trees.partition import array_paths, by_path, partition
from remat.trees.ties import KeyPath, Ties, hollowed, tied

if TYPE_CHECKING:
    import optax

StageLike: TypeAlias = Function | ScheduleNode | ScheduleChunk


class Pipeline:
    """Stages on their own devices, with the loss and the gradients of the whole batch.

    Args:
        stages: Each a `stage(params, x)` function, a `ScheduleNode` or a `ScheduleChunk`.
        loss_fn: `loss_fn(y, labels)`, of the last stage's result.
        microbatches: A count, or "auto" for the fewest that keep the bubble small and spare recomputation.
        schedule: The name of a schedule that `Schedule.build` knows, or a `Schedule`.
        devices: A device or a mesh per rank, or one mesh whose first axis is the pipeline's. If there are
            too few, neighbouring ranks share.
        budget: The most that any device may hold in activations and working memory.
        memory: Instead, the most that it may hold in all, with its weights, their gradients, the batch, and
            the state of the latest `optimizer`.
        offload: Whether, to meet either, what the weight half of a split backward pass reads may wait in host
            memory. It needs GPUs or TPUs.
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
        microbatches: int | Literal["auto"],
        schedule: str | Schedule = "1f1b",
        devices: Devices | None = None,
        budget: Size | None = None,
        memory: Size | None = None,
        offload: bool = False,
        reduction: str | None = None,
        has_aux: bool = False,
        exact: bool = True,
        assume_independent: bool = False,
    ) -> None:
        self.stages = _checked(stages)
        self.has_aux = has_aux
        loss = Reduction(loss_fn, reduction, has_aux, exact, assume_independent)
        loss.check_count(microbatches)
        schedule, self.meshes = arrange(len(self.stages), schedule, microbatches, devices)
        functions = [functools.partial(_run, stage) for stage in self.stages]
        names = [getattr(stage, "name", "") or "" for stage in self.stages]
        self._executor = Executor(
            names,
            functools.partial(divide, functions, loss),
            schedule,
            self.meshes,
            Limit.of(budget, memory, offload),
            chooses_count=is_auto(microbatches),
        )

    @property
    def schedule(self) -> Schedule:
        """With microbatches="auto", that of the latest batch."""
        return self._executor.layout.schedule

    def place(self, params: Sequence[PyTree]) -> list[PyTree]:
        """Each stage's tree on its devices. A sharded array stays split over the axes that its stage has."""
        return self._executor.place(variables_frozen(hollowed(params)))

    def gather(self, tree: PyTree) -> PyTree:
        """Parameters, gradients or optimizer state as NumPy arrays, in every process."""
        return tied(gather(tree))

    def save(self, path: CheckpointPath, tree: PyTree) -> None:
        """Write the arrays and numbers of `tree` to the new folder `path`, with Orbax.

        The tree may hold placed parameters, optimizer state and keys. Each process writes its own part, and
        the folder appears once all have.
        """
        checkpoints.save(path, tree, TreeView())

    def restore(self, path: CheckpointPath, like: PyTree) -> PyTree:
        """The tree that `save` wrote, with each array placed as its counterpart in `like` is."""
        return checkpoints.restore(path, like, TreeView())

    def optimizer(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """The optax transformation `tx`, for parameters on different devices. Frozen ones do not move."""
        spread, needs = across_stages(tx, self.meshes), memory_of(tx, self._executor.layout.meshes)
        self._executor.optimizer = lambda signature: needs(
            [without_state(each.params.types) for each in signature.inputs], TreeView()
        )
        return spread

    def value_and_grad(
        self,
        params: Sequence[PyTree],
        inputs: PyTree,
        labels: PyTree = None,
        *,
        state: Sequence[PyTree] | None = None,
        key: Array | None = None,
        loss_scale: Scaler = None,
        trace: TracePath = None,
    ) -> tuple[PyTree, PyTree]:
        """`(loss, gradients)`, or `((loss, metrics), gradients)`, with each gradient on its stage's devices.

        NNX state in `params` changes in place, once the step has succeeded.

        Args:
            state: A tree or None for each stage. One with a tree is `stage(params, x, state) -> (y, state)`.
                The first result is then a pair, as in `((loss, state), gradients)`.
            key: Folded with the stage and the microbatch, for the functions that take a `key` keyword.
            loss_scale: Scales the backward pass, as a node's `scaler` does. The results are not scaled.
            trace: A file to record the step in, as a Chrome trace.
        """
        arguments = self._arguments(params, inputs, labels, state, key)
        self._executor.choose_count(arguments.batches, lambda: arguments)
        result = self._executor.value_and_grad(arguments, loss_scale, trace)
        gradients = added_over_ties(params, list(map(without_state, result.gradients)))
        value = self._value(result, params, arguments, state is not None)
        return value, gradients if isinstance(params, list) else (*gradients,)

    def evaluate(
        self,
        params: Sequence[PyTree],
        inputs: PyTree,
        labels: PyTree = None,
        *,
        state: Sequence[PyTree] | None = None,
        key: Array | None = None,
        trace: TracePath = None,
    ) -> PyTree:
        """The first result of `value_and_grad`, from forward passes that keep no activations."""
        arguments = self._arguments(params, inputs, labels, state, key)
        return self._value(self._executor.evaluate(arguments, trace), params, arguments, state is not None)

    def plan_for(
        self,
        params: Sequence[PyTree],
        inputs: PyTree,
        labels: PyTree = None,
        *,
        state: Sequence[PyTree] | None = None,
        key: Array | None = None,
    ) -> PipelinePlan:
        """What each stage holds and recomputes in a step. It only compiles, so shapes will do."""
        arguments = self._arguments(params, inputs, labels, state, key)
        self._executor.choose_count(arguments.batches, lambda: arguments)
        return self._executor.plan_of(self._executor.compiled(arguments))

    def _arguments(
        self,
        params: Sequence[PyTree],
        inputs: PyTree,
        labels: PyTree,
        state: Sequence[PyTree] | None,
        key: Array | None,
    ) -> StageArguments:
        batches: list[dict[str, PyTree]] = [{} for _ in self.stages]
        batches[0]["inputs"], batches[-1]["labels"] = inputs, labels
        state = [None] * len(self.stages) if state is None else state
        self._executor.check_lists(params=params, state=state)
        # Each stage gets its own copy of a variable that stages share, and has it once.
        own = (variables_frozen(hollowed(tree)) for tree in tied(params))
        return StageArguments(list(map(WithState.of, own, state)), batches, key=key)

    def _value(
        self, result: StepResult, params: Sequence[PyTree], arguments: StageArguments, has_state: bool
    ) -> PyTree:
        """What the caller gets beside the gradients. It also writes the NNX state to `params`."""
        trees, meshes = arguments.params, self._executor.layout.meshes
        written, returned = [], []
        for tree, mesh, reported, carried in zip(trees, meshes, result.reported, result.carried, strict=True):
            changes = placed_changes(tree, reported, mesh) | carried
            paths, count = array_paths(own := without_state(tree)), partition(own)[1].count
            written.append({paths[at]: array for at, array in changes.items() if at < count})
            new = (changes[at] for at in sorted(changes) if at >= count)
            returned.append(partition(tree.state)[1].fill(new, marks=False) if tree is not own else None)
        _write(params, written)
        value = (result.loss, result.metrics) if self.has_aux else result.loss
        return (value, returned) if has_state else value


def _write(params: Sequence[PyTree], changes: Sequence[Mapping[KeyPath, Array]]) -> None:
    if not any(changes):
        return
    ties = Ties.of(tied(params))
    for place in by_path(tied(params)) if ties else ():
        first = ties.origin(place)
        if first[0] != place[0] and any(path[1:] in changes[path[0].idx] for path in (place, first)):
            raise ValueError(
                f"params{keystr(first)} is state that changes, and params{keystr(place)} is the same "
                "variable in another stage. Give each its own, as `rngs.fork()` does, or use auto_pipeline."
            )
    for tree, own in zip(params, changes, strict=True):
        write_variables(tree, own)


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


def _run(stage: StageLike, params: PyTree, x: PyTree, key: Array | None) -> tuple[PyTree, StateChanges]:
    watcher = StateWatcher(partition(params)[0])
    if not isinstance(stage, ScheduleNode | ScheduleChunk):
        y = watcher.apply(stage, tied(params), x, **key_for(stage, key))
    elif isinstance(params, WithState):
        raise TypeError(f"{stage!r} takes no state=. Give a function stage(params, x, state) in its place.")
    else:
        y = _apply_nodes(stage, tied(params), x, key, watcher)
    return y, watcher.changes


def _apply_nodes(
    stage: ScheduleNode | ScheduleChunk, params: PyTree, x: PyTree, key: Array | None, watcher: StateWatcher
) -> PyTree:
    if isinstance(stage, ScheduleChunk):
        each = [None] * len(stage.nodes) if params is None else params
        if not isinstance(each, list | tuple) or len(each) != len(stage.nodes):
            raise ValueError(f"The params of {stage!r} must be a list with one pytree for each of its nodes.")
        for index, (node, own) in enumerate(zip(stage.nodes, each, strict=True)):
            x = _apply_nodes(node, own, x, None if key is None else jax.random.fold_in(key, index), watcher)
        return x
    if stage.labels is not None or stage.scale_loss_factor is not None:
        raise ValueError(
            f"{stage!r} has labels or a scale_loss_factor, but a pipeline gives the labels to its loss_fn "
            "and weights the microbatches itself. Call reset() on the node."
        )
    fun = stage.fwd_func
    takes_params = stage.params is not None or jax.tree.leaves(params) or required_positions(fun) > 1
    return watcher.call(fun, *([params] if takes_params else []), x, **key_for(fun, key))
