"""A pipeline whose stages remat has cut."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

import jax
from jax.sharding import Mesh

from remat._errors import BudgetError
from remat._types import Array, Function, PyTree
from remat._units import Size
from remat.display.progress import progress
from remat.graph.microbatches import tracing_for_proof
from remat.pipeline import hosts
from remat.pipeline.auto.parameters.abstract import AbstractTree, abstract, as_plain
from remat.pipeline.auto.parameters.joining import OwnTree, concatenated, joined_type
from remat.pipeline.auto.parameters.ownership import Ownership
from remat.pipeline.auto.partitioning import LossGraph, choose_cuts
from remat.pipeline.auto.recomputing import Room
from remat.pipeline.auto.split import CutLoss, LossSignature, divide, make_split, split_of
from remat.pipeline.auto.summary import AutoPipelinePlan, summarise
from remat.pipeline.batches import count_rows, microbatch_sizes, row_unit
from remat.pipeline.compile.calling import key_for, needs_key
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.state import WithState, variables_frozen, without_state, write_variables
from remat.pipeline.compile.steps import StepSignature
from remat.pipeline.devices import Devices, arrange, built, is_auto, meshes_of, moved, put, type_on
from remat.pipeline.memory.accounts import bytes_per_device, most_held
from remat.pipeline.memory.budgets import Limit
from remat.pipeline.runtime import checkpoints
from remat.pipeline.runtime.checkpoints import CheckpointPath
from remat.pipeline.runtime.cotangents import Scaler
from remat.pipeline.runtime.executor import Executor, StageArguments, StepResult, gather
from remat.pipeline.runtime.gradients import added, as_gradients
from remat.pipeline.runtime.recording import TracePath
from remat.pipeline.runtime.updates.optimizer import across_stages, state_bytes
from remat.pipeline.schedules import Schedule
from remat.placement.hosts import several
from remat.regions.dissolving import dissolved
from remat.trees.marks import thaw, unmarked
from remat.trees.partition import by_path, partition, wants_gradient

if TYPE_CHECKING:
    import optax

T = TypeVar("T")
_Cutter: TypeAlias = Callable[[LossGraph], Ownership]

_SPLITS_KEPT = 32
_MOMENTS_OF_ADAM = 2


def auto_pipeline(
    loss_fn: Function,
    *,
    devices: Devices | None = None,
    microbatches: int | Literal["auto"],
    schedule: str | Schedule = "1f1b",
    chunks: int | None = None,
    budget: Size | None = None,
    memory: Size | None = None,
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
    names, limit = [""] * schedule.stages, Limit.of(budget, memory)
    return AutoPipeline(loss, Executor(names, divide, schedule, meshes, limit, chooses_count=chooses_count))


class AutoPipeline:
    """What `auto_pipeline` returns."""

    def __init__(self, loss: Reduction, executor: Executor) -> None:
        self._loss, self._executor, self._meshes = loss, executor, executor.layout.meshes
        self._tx: optax.GradientTransformation | None = None
        self._layout: Ownership | None = None
        self._splits: dict[tuple[LossSignature, Ownership], CutLoss] = {}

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
        self._layout = self._chosen(plain, batch, state, key).layout
        return self._executor.place(self._layout.of_params.apart(plain))

    def gather(self, tree: PyTree) -> PyTree:
        """Placed parameters or gradients as the user's own tree of NumPy arrays, in every process.

        Within an optimizer's state, each list of stages becomes such a tree too.
        """
        return OwnTree(self._placed_layout().of_params).gathered(gather(tree))

    def save(self, path: CheckpointPath, tree: PyTree) -> None:
        """As `Pipeline.save`. Arrays are saved under the paths of your own tree, whatever the cuts."""
        checkpoints.save(path, tree, OwnTree(self._placed_layout().of_params))

    def restore(self, path: CheckpointPath, like: PyTree) -> PyTree:
        """As `Pipeline.restore`, also from a pipeline with other cuts or another number of stages."""
        return checkpoints.restore(path, like, OwnTree(self._placed_layout().of_params))

    def optimizer(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """The optax transformation `tx`, for placed parameters. It sees them as the user's own tree."""
        spread = across_stages(tx, self._meshes, lambda: OwnTree(self._placed_layout().of_params))

        def sizes(signature: StepSignature) -> Counter[Mesh]:
            split = split_of(signature)
            return self._state_bytes(tx, split.shapes.params, split.layout)

        self._tx, self._executor.optimizer = tx, sizes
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
        call = functools.partial(_agreed, lambda: self._call(params, batch, state, key))
        self._executor.choose_count(batch, lambda: call()[1])
        split, arguments = call()
        result = self._executor.value_and_grad(arguments, loss_scale, trace)
        gradients = list(map(as_gradients, params, self._at_owners(split, result.gradients)))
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
        split, arguments = _agreed(lambda: self._call(params, batch, state, key))
        return self._value(split, self._executor.evaluate(arguments, trace), params, state)

    def plan_for(
        self, params: PyTree, batch: PyTree, *, state: PyTree = None, key: Array | None = None
    ) -> AutoPipelinePlan:
        """The cuts, each device's memory and the simulated bubble, to print.

        It takes the user's own tree, of arrays or of `ShapeDtypeStruct`s. It compiles the stages, but does
        not run them.
        """
        split = self._chosen(variables_frozen(as_plain(params)), batch, state, key)
        with progress("Compiling the stages"):
            step = self._executor.compiled(split.abstract_arguments())
            return summarise(split, step, self._executor.plan_of(step))

    def __repr__(self) -> str:
        name = getattr(self._loss.loss_fn, "__name__", type(self._loss.loss_fn).__name__)
        return f"auto_pipeline({name}, schedule={self.schedule!r})"

    def _placed_layout(self) -> Ownership:
        if self._layout is None:
            raise ValueError(
                "This pipeline has not placed any parameters yet. Call place(params, batch) first."
            )
        return self._layout

    def _chosen(self, plain: PyTree, batch: PyTree, state: PyTree, key: Array | None) -> CutLoss:
        def split(choose: _Cutter) -> CutLoss:
            return _agreed(lambda: self._split_of_whole(plain, batch, state, key, choose))

        even = functools.partial(choose_cuts, placement=self.schedule.placement)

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

    def _moments_of_adam(self, signature: StepSignature) -> Counter[Mesh]:
        sizes: Counter[Mesh] = Counter()
        for mesh, inputs in zip(self._meshes, signature.inputs, strict=True):
            sizes[mesh] += _MOMENTS_OF_ADAM * bytes_per_device(inputs.params.shapes)
        return sizes

    def _room(self, form: AbstractTree) -> Room | None:
        if (limit := self._executor.limit) is None or not isinstance(limit.size, int):
            return None
        order, sharing = self.schedule.order(), Counter(self._meshes)
        return Room(
            size_bytes=[limit.size / sharing[mesh] for mesh in self._meshes],
            held=[most_held(order, stage) for stage in range(self.schedule.stages)],
            devices=self._meshes[0].size,
            moments=self._moments(form) if limit.is_total else None,
        )

    def _moments(self, form: AbstractTree) -> float:
        """The optimizer's bytes per trained byte. Parameters are often placed before it is known."""
        if self._tx is None:
            return _MOMENTS_OF_ADAM
        uncut = Ownership(form, {}, (0,) * len(form.avals), ())
        trained = list(itertools.compress(form.avals, wants_gradient(form.avals, form.static)))
        return self._state_bytes(self._tx, form, uncut).total() / (bytes_per_device(trained) or 1)

    def _state_bytes(
        self, tx: optax.GradientTransformation, form: AbstractTree, layout: Ownership
    ) -> Counter[Mesh]:
        placed = layout.of_params.apart(without_state(form.static.fill(form.avals)))
        return state_bytes(tx, placed, self._meshes, OwnTree(layout.of_params))

    def _split_of_whole(
        self, plain: PyTree, batch: PyTree, state: PyTree, key: Array | None, choose: _Cutter
    ) -> CutLoss:
        form = AbstractTree.of(WithState.of(plain, state), self._meshes[0])
        layout = self._layout if self._layout and self._layout.suits(form) else None
        if layout is None and self._layout and self._layout.of_params.read(plain) is not None:
            raise ValueError(
                "These parameters are already placed. Give your own tree, as `gather` returns it."
            )
        if key is None and needs_key(self._loss.loss_fn):
            key = jax.eval_shape(jax.random.key, 0)
        return self._split(form, batch, key, layout or choose)

    def _call(
        self, params: Sequence[PyTree], batch: PyTree, state: PyTree, key: Array | None
    ) -> tuple[CutLoss, StageArguments]:
        layout = self._placed_layout()
        pieces = layout.of_params.read(params)
        if pieces is None or any(unmarked(piece) is None for piece in pieces):
            raise ValueError(
                f"params must be what `place` returned: a list of {self.schedule.stages} trees, one per "
                "stage, with the same arrays in each. Call place(params, batch) on your own tree."
            )
        whole = WithState.of(layout.of_params.joined(params, joined_type), state)
        form = AbstractTree.of(whole, self._meshes[0], layout.form.orders)
        if len(form.avals) != len(layout.form.avals) or (state is not None and not layout.suits(form)):
            raise ValueError("Give `place` and each step a state= with the same arrays, or give neither one.")
        arrays = partition(whole)[0]
        pieces += [piece.of(arrays[piece.leaf]) for piece in layout.pieces[len(pieces) :]]
        split = self._split(form, batch, key, layout)
        return split, split.arguments(thaw(pieces), partition(as_plain(batch))[0], key)

    def _split(
        self, params: AbstractTree, batch: PyTree, key: Array | None, layout: Ownership | _Cutter
    ) -> CutLoss:
        mesh, batch = self._meshes[0], as_plain(batch)
        unit = row_unit([type_on(array, mesh) for array in partition(batch)[0]])
        sizes = microbatch_sizes(count_rows([{"batch": batch}]), self.schedule.microbatches, unit)
        keys = tuple(abstract(key, mesh) for key in key_for(self._loss.loss_fn, key).values())
        shapes = LossSignature(params, AbstractTree.of(batch, mesh), keys, sizes)
        if not isinstance(layout, Ownership) or (split := self._splits.pop((shapes, layout), None)) is None:
            # Only a loop's plain form has axis rules, which prove that microbatches give the exact loss.
            with tracing_for_proof(), contextlib.ExitStack() as context:
                if mesh.axis_names:
                    context.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
                if self._executor.limit:  # The budget's planner chooses afresh what each region keeps.
                    context.enter_context(dissolved())
                split = make_split(self._loss, shapes, layout)
        self._splits[shapes, split.layout] = split
        if len(self._splits) > _SPLITS_KEPT:
            del self._splits[next(iter(self._splits))]
        return split

    def _value(self, split: CutLoss, result: StepResult, params: Sequence[PyTree], state: PyTree) -> PyTree:
        """What the caller gets beside the gradients. It also writes the NNX state to `params`."""
        layout, new = split.layout, split.new_pieces(result)
        returned = {at: new.pop(at) for at in range(len(layout.of_params.pieces), len(layout.pieces))}
        for tree, owned, mesh in (
            zip(params, layout.of_params.owned, self._meshes, strict=True) if new else ()
        ):
            pairs = zip(by_path(tree).items(), owned, strict=True)
            write_variables(
                tree, {p: put(new[at], type_on(x, mesh).sharding) for (p, x), at in pairs if at in new}
            )
        value = (result.loss, result.metrics) if self._loss.has_aux else result.loss
        if state is None:
            return value
        returned = gather(returned) if several() else moved(returned, self._meshes[-1])
        return value, partition(state)[1].fill(layout.leaves(returned, concatenated))

    def _at_owners(self, split: CutLoss, found: Sequence[dict[int, Array]]) -> list[list[Array]]:
        """Each stage's gradients of its own pieces, with those from the other readers of tied ones added."""
        for stage, gradients in enumerate(found):
            for position in split.carried[stage]:
                del gradients[position]
            for position, gradient in gradients.items():
                if (owner := split.layout.owners[position]) != stage:
                    found[owner][position] = added(found[owner][position], gradient, self._meshes[owner])
        pairs = zip(found, split.layout.owned, strict=True)
        return [[totals[position] for position in owned if position in totals] for totals, owned in pairs]


def _agreed(work: Callable[[], T]) -> T:
    """If the loss fails to trace in one process, the others must not go on to wait for it."""
    return hosts.agreed(work, lambda _: ["cutting the loss"])
