"""Remembering how a function's arguments were sharded, for the traces that hide it.

On a mesh with Auto axes a tracer does not show its split. It takes that of the same argument in an earlier
call that did, so one example serves every length and batch size, and a model in both of its modes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax

from remat._latest import Latest
from remat.graph.partitions import Partition
from remat.planner.trace.identity import Identity
from remat.planner.trace.operands import hidden_mesh, is_staged, mesh_of
from remat.planner.verify.measuring import GradientStep, check_shardings_visible
from remat.planner.verify.setting import Setting, mesh_axes


@dataclass(frozen=True)
class _Example:
    setting: Setting
    paths: tuple[str, ...]
    devices: tuple[jax.Device, ...]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"devices": ()}  # They cannot be pickled.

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
        """`step` after the example of its own program, or else after the latest that suits it."""
        if mesh_of(step.structs) is None:
            return step
        if not is_staged(step.program.operands):
            self.note(identity, _Example(Setting.of(step), _paths(step), step.target.devices))
            return step
        hides = hidden_mesh(step.program.operands) is not None
        # The same program may be given its arguments in another way, such as by keyword.
        own = [replace(self[identity], paths=_paths(step))] if identity in self else []
        for example in (*own, *reversed(self.values())):
            if (lent := example.lent_to(step)) and (hides or lent.splits == step.splits):
                return lent
        check_shardings_visible(step.program)
        return step


def _paths(step: GradientStep) -> tuple[str, ...]:
    paths = step.program.call.paths
    return (*paths, *(f"closed-over {n}" for n in range(len(step.structs) - len(paths))))
