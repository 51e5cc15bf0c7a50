"""The conditions under which a plan was measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.sharding import AbstractMesh, AxisType

from remat.graph.partitions import Partition
from remat.planner.trace.operands import is_hidden, mesh_of, with_split
from remat.planner.verify.measuring import GradientStep


@dataclass(frozen=True)
class Setting:
    """The target of a program, and which of its operands are differentiated.

    It tells plans apart and says what changed. Only a measurement's digest says whether one still holds.
    """

    jax_version: str
    device_kind: str
    compiler: str  # the digest of the target
    mesh: tuple[tuple[str, int], ...]
    splits: tuple[Partition, ...]
    varied: tuple[int, ...]

    @classmethod
    def of(cls, step: GradientStep) -> Setting:
        target = step.target
        return cls(jax.__version__, target.kind, target.digest, mesh_axes(step), step.splits, step.varied)

    def lent_to(self, step: GradientStep, devices: Sequence[jax.Device]) -> GradientStep:
        """`step`, with this setting's shardings and `devices` wherever a trace does not show its own."""
        step = dataclasses.replace(step, examples=tuple(devices))
        if not self.mesh or len(self.splits) != len(step.structs):
            return step
        hidden, mesh = list(map(is_hidden, step.program.operands)), mesh_of(step.structs)
        if mesh is None and jax.sharding.get_abstract_mesh().empty:
            names, sizes = zip(*self.mesh, strict=True)
            # `jit(in_shardings=...)` leaves no sign in a trace.
            mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(names))
        elif mesh is not None and mesh_axes(step) == self.mesh:
            hidden = [hides and x.sharding is not None for hides, x in zip(hidden, step.structs, strict=True)]
        else:
            return step
        structs = tuple(
            with_split(struct, mesh, split) if hides else struct
            for struct, split, hides in zip(step.structs, self.splits, hidden, strict=True)
        )
        lent = dataclasses.replace(step, structs=structs)
        return lent if lent.target.devices or mesh_axes(step) else step

    def contrast(self, other: Setting) -> str:
        """How `other` differs, in words."""
        jaxes, devices = (self.jax_version, other.jax_version), (self.device_kind, other.device_kind)
        changes = {
            "it was made with jax {}, and this is {}".format(*jaxes): len(set(jaxes)) > 1,
            "it was made for {}, and this is {}".format(*devices): len(set(devices)) > 1,
            "the arguments are sharded differently": (self.mesh, self.splits) != (other.mesh, other.splits),
            "other arguments are differentiated": self.varied != other.varied,
        }
        if named := [text for text, changed in changes.items() if changed]:
            return "; ".join(named)
        if self.compiler != other.compiler:
            return "remat's version, the compiler's flags or options, or the device's memory differs"
        return "a constant, a derivative rule, a policy or remat's version differs"


def mesh_axes(step: GradientStep) -> tuple[tuple[str, int], ...]:
    mesh = mesh_of(step.structs)
    return tuple(mesh.shape.items()) if mesh is not None and mesh.size > 1 else ()
