"""From the arguments of a call to the loss as it is cut for them, and from the stages' results back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import jax
from jax.sharding import Mesh

from remat._types import Array, PyTree
from remat.graph.microbatches import tracing_for_proof
from remat.pipeline import hosts
from remat.pipeline.auto.cuts.partitioning import LossGraph
from remat.pipeline.auto.parameters.abstract import AbstractTree, abstract, as_plain
from remat.pipeline.auto.parameters.joining import concatenated, joined_type
from remat.pipeline.auto.parameters.ownership import Ownership
from remat.pipeline.auto.split import CutLoss, LossSignature, make_split
from remat.pipeline.batches import count_rows, microbatch_sizes, row_unit
from remat.pipeline.compile.calling import key_for, needs_key
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.state import WithState, as_state, write_variables
from remat.pipeline.devices import moved, put, type_on
from remat.pipeline.runtime.executor import Executor, StageArguments, StepResult, gather
from remat.pipeline.runtime.gradients import added
from remat.placement.hosts import several
from remat.regions.dissolving import dissolved
from remat.trees.marks import thaw, unmarked
from remat.trees.partition import by_path, partition

if TYPE_CHECKING:
    pass

T = TypeVar("T")
Cutter: TypeAlias = Callable[[LossGraph], Ownership]

_SPLITS_KEPT = 32


class Splitter:
    """Traces and cuts a loss for each set of shapes, and keeps the latest results.

    Attributes:
        layout: The cuts that parameters were last placed for.
    """

    def __init__(self, loss: Reduction, executor: Executor) -> None:
        self._loss, self._executor, self._meshes = loss, executor, executor.layout.meshes
        self.layout: Ownership | None = None
        self._splits: dict[tuple[LossSignature, Ownership], CutLoss] = {}

    def placed_layout(self) -> Ownership:
        if self.layout is None:
            raise ValueError(
                "This pipeline has not placed any parameters yet. Call place(params, batch) first."
            )
        return self.layout

    def of_whole(
        self, plain: PyTree, batch: PyTree, state: PyTree, key: Array | None, choose: Cutter
    ) -> CutLoss:
        """For the user's own tree. It keeps the placed cuts if they suit it, and else asks `choose`."""
        form = AbstractTree.of(WithState.of(plain, state), self._meshes[0])
        layout = self.layout if self.layout and self.layout.suits(form) else None
        if layout is None and self.layout and self.layout.of_params.read(plain) is not None:
            raise ValueError(
                "These parameters are already placed. Give your own tree, as `gather` returns it."
            )
        if key is None and needs_key(self._loss.loss_fn):
            key = jax.eval_shape(jax.random.key, 0)
        return self._split(form, batch, key, layout or choose)

    def of_placed(
        self, params: Sequence[PyTree], batch: PyTree, state: PyTree, key: Array | None
    ) -> tuple[CutLoss, StageArguments]:
        """For a step on placed parameters."""
        layout = self.placed_layout()
        pieces = layout.of_params.read(params)
        if pieces is None or any(unmarked(piece) is None for piece in pieces):
            raise ValueError(
                f"params must be what `place` returned: a list of {len(self._meshes)} trees, one per "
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
        self, params: AbstractTree, batch: PyTree, key: Array | None, layout: Ownership | Cutter
    ) -> CutLoss:
        mesh, batch = self._meshes[0], as_plain(batch)
        unit = row_unit([type_on(array, mesh) for array in partition(batch)[0]])
        sizes = microbatch_sizes(
            count_rows([{"batch": batch}]), self._executor.layout.schedule.microbatches, unit
        )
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


def new_state(
    split: CutLoss, result: StepResult, params: Sequence[PyTree], state: PyTree, meshes: Sequence[Mesh]
) -> PyTree:
    """The `state` that the loss returned, if it has one. It also writes the NNX state to `params`."""
    layout, new = split.layout, split.new_pieces(result)
    returned = {at: new.pop(at) for at in range(len(layout.of_params.pieces), len(layout.pieces))}
    for tree, owned, mesh in zip(params, layout.of_params.owned, meshes, strict=True) if new else ():
        pairs = zip(by_path(tree).items(), owned, strict=True)
        write_variables(
            tree, {p: put(new[at], type_on(x, mesh).sharding) for (p, x), at in pairs if at in new}
        )
    if state is None:
        return None
    returned = gather(returned) if several() else moved(returned, meshes[-1])
    return partition(as_state(state))[1].fill(layout.leaves(returned, concatenated))


def at_owners(split: CutLoss, found: Sequence[dict[int, Array]], meshes: Sequence[Mesh]) -> list[list[Array]]:
    """Each stage's gradients of its own pieces, with those from the other readers of tied ones added."""
    for stage, gradients in enumerate(found):
        for position in split.carried[stage]:
            del gradients[position]
        for position, gradient in gradients.items():
            if (owner := split.layout.owners[position]) != stage:
                found[owner][position] = added(found[owner][position], gradient, meshes[owner])
    pairs = zip(found, split.layout.owned, strict=True)
    return [[totals[position] for position in owned if position in totals] for totals, owned in pairs]


def agreed_on_cuts(work: Callable[[], T]) -> T:
    """If the loss fails to trace in one process, the others must not go on to wait for it."""
    return hosts.agreed(work, lambda _: ["cutting the loss"])
