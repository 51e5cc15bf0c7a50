"""Remembering how a function's arguments were sharded, for the traces that hide it.

On a mesh with Auto axes a tracer does not show its split. It takes that of the same argument in an earlier
call that did, so one example serves every length and batch size, and a model in both of its modes.

A last batch of 7 rows can only be replicated, which says nothing of how a full one is split. So it serves no
other size. Of the rest the most split comes first, since slicing an argument is free and gathering it is not.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax

from remat._latest import Latest
from remat._types import Shape
from remat.graph.partitions import Partition, shard_count
from remat.planner.trace.identity import Identity
from remat.planner.trace.operands import hidden_mesh, is_staged, mesh_of
from remat.planner.verify.measuring import GradientStep, check_shardings_visible
from remat.planner.verify.setting import Setting, mesh_axes


@dataclass(frozen=True)
class _Example:
    setting: Setting
    paths: tuple[str, ...]
    shapes: tuple[Shape, ...]
    devices: tuple[jax.Device, ...]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"devices": ()}  # They cannot be pickled.

    def is_ragged_beside(self, step: GradientStep) -> bool:
        """Whether all that has another size here is replicated, and some of it for want of a choice."""
        sizes = {path: struct.shape for path, struct in zip(_paths(step), step.structs, strict=True)}
        arguments = zip(self.paths, self.shapes, self.setting.splits, strict=False)
        resized = [(shape, sizes[p], split) for p, shape, split in arguments if sizes.get(p, shape) != shape]
        lengths = [a for shape, other, _ in resized for a, b in zip(shape, other, strict=False) if a != b]
        is_odd = any(length % size for length in lengths for _, size in self.setting.mesh)
        return is_odd and not any(any(split) for *_, split in resized)

    def lent_to(self, step: GradientStep) -> GradientStep | None:
        """`step` with what it hides filled in, if this agrees with all that it shows."""
        known = dict(zip(self.paths, self.setting.splits, strict=False))
        splits: list[Partition] = []
        for path, struct, shown in zip(_paths(step), step.structs, step.splits, strict=True):
            split = known.get(path, shown if struct.size <= 1 or struct.sharding is None else None)
            if split is None or len(split) != struct.ndim:
                return None
            splits.append(split)
        lent = replace(self.setting, splits=tuple(splits)).lent_to(step, self.devices)
        pairs = zip(step.splits, lent.splits, strict=True)
        shown_agree = all(a == b or not any(a) for a, b in pairs)
        return lent if mesh_axes(lent) == self.setting.mesh and shown_agree else None


class Examples(Latest[Identity, _Example]):
    """The latest example of each program."""

    def completed(self, identity: Identity, step: GradientStep) -> GradientStep:
        """`step` after the example of its own program, or else after another that suits it."""
        if mesh_of(step.structs) is None:
            return step
        if not is_staged(step.program.operands):
            shapes = tuple(struct.shape for struct in step.structs)
            self.note(identity, _Example(Setting.of(step), _paths(step), shapes, step.target.devices))
            return step
        hides = hidden_mesh(step.program.operands) is not None
        # The same program may be given its arguments in another way, such as by keyword.
        own = [replace(self[identity], paths=_paths(step))] if identity in self else []
        others = (example for example in reversed(self.values()) if not example.is_ragged_beside(step))
        for example in (*own, *sorted(others, key=lambda each: -sum(map(shard_count, each.setting.splits)))):
            if (lent := example.lent_to(step)) and (hides or lent.splits == step.splits):
                return lent
        check_shardings_visible(step.program)
        return step


def _paths(step: GradientStep) -> tuple[str, ...]:
    paths = step.program.call.paths
    return (*paths, *(f"closed-over {n}" for n in range(len(step.structs) - len(paths))))
