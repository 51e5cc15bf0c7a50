"""What a device holds beside activations, which `memory=` counts too.

A step's activations are gone when its gradients are rounded and the optimizer runs. So a device must fit
the larger of two moments. With float32 weights `w` and Adam:

    during     w, the sums of its gradients, 2 moments, and the activations       4 w and the peak
    closing    w, its gradients, its updates, and the old and the new moments     7 w
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from jax import ShapeDtypeStruct
from jax.sharding import Mesh

from remat.pipeline.batches import with_whole_rows
from remat.pipeline.compile.executables import total_type
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.memory.accounts import bytes_per_device
from remat.trees.marks import is_inexact


@dataclass(frozen=True)
class OptimizerMemory:
    """Bytes on each device of each mesh: the state, and the most that an update adds, as compiled."""

    state: Counter[Mesh]
    update: Counter[Mesh] = field(default_factory=Counter)


@dataclass(frozen=True)
class Residents:
    """Bytes per device. The default is for a budget, which bounds the activations alone."""

    during_bytes: int = 0
    closing_bytes: int = 0

    @classmethod
    def of(
        cls,
        weights: Sequence[ShapeDtypeStruct],
        trained: Sequence[ShapeDtypeStruct],
        batch: Sequence[ShapeDtypeStruct] = (),
        *,
        optimizer_bytes: int | None = None,
        update_bytes: int = 0,
    ) -> Residents:
        """`trained` are among the `weights`. `optimizer_bytes` is None if there is no optimizer."""
        always = bytes_per_device([*weights, *batch]) + (optimizer_bytes or 0)
        sums = [total_type(shape) for shape in trained]
        # Frozen weights get zeros. A sum becomes its gradient in place, unless it is wider.
        gradients = bytes_per_device([*filter(is_inexact, weights)])
        after = bytes_per_device([total for total, own in zip(sums, trained, strict=True) if total != own])
        if optimizer_bytes is not None:  # The updates, and then the new state or the new weights.
            after = max(after, gradients + max(optimizer_bytes, bytes_per_device(trained)), update_bytes)
        return cls(always + bytes_per_device(sums), always + gradients + after)

    @classmethod
    def on(cls, mesh: Mesh, step: CompiledStep, optimizer: OptimizerMemory | None) -> Residents:
        stages = [stage for stage in step.stages[0] if stage.job.mesh == mesh]
        inputs = [stage.job.inputs for stage in stages]
        found = cls.of(
            [shape for each in inputs for shape in (*each.params.shapes, *each.extras.shapes)],
            [stage.types[value] for stage in stages for value in stage.trained],
            [with_whole_rows(shape) for each in inputs for shape in each.batch.shapes],
            optimizer_bytes=optimizer.state[mesh] if optimizer else None,
            update_bytes=optimizer.update[mesh] if optimizer else 0,
        )
        return found if step.signature.trains else cls(found.during_bytes)

    def total(self, peak_bytes: int) -> int:
        return max(self.during_bytes + peak_bytes, self.closing_bytes)
