"""What a plan is for: which program, and compiled under which conditions."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass

import jax

from remat._compat import names_in_rules_are_saved
from remat.graph.axes import index_facts, revisions
from remat.graph.digests import digest, outline
from remat.graph.shards import Split
from remat.planner.measure import Meter
from remat.planner.program import Argnums, Program, as_tuple
from remat.planner.target import device_kind, is_hidden, mesh_of, with_split


@dataclass(frozen=True)
class Identity:
    """A traced program. `digest` decides equality; the rest is there to say what differs.

    `revision` is that of the axis rules, on which the digest and the order of a plan's ops depend.
    """

    digest: str
    name: str = dataclasses.field(compare=False)
    arguments: tuple[tuple[str, str], ...] = dataclasses.field(compare=False)
    ops: tuple[str, ...] = dataclasses.field(compare=False)
    revision: int = dataclasses.field(default=revisions.FIRST, compare=False)

    @classmethod
    def of(cls, program: Program, revision: int = revisions.LATEST) -> Identity:
        graph, musts = program.normal_form
        marks = [(i, musts[v].name) for i, op in enumerate(graph.ops) for v in op.outputs if v in musts]
        ops = tuple(outline(graph, op) for op in graph.ops)
        extra = [*marks, *index_facts(graph, revision)]
        return cls(digest(graph, extra=extra), program.name, program.arguments, ops, revision)

    def check(self, program: Program, planned_version: str) -> None:
        """Raise unless `program` is this one."""
        if self.revision > revisions.LATEST:
            raise ValueError(
                "The plan was made by a newer remat than this one. Upgrade remat, or plan again."
            )
        if (other := Identity.of(program, self.revision)) == self:
            return
        if difference := self._argument_difference(other):
            raise ValueError(f"The plan was made for other arguments: {difference}. Plan again for these.")
        difference = self._op_difference(other, program)
        if planned_version != jax.__version__:
            raise ValueError(
                f"The plan was made with jax {planned_version}, and under jax {jax.__version__} "
                f"{other.name} traces to a different graph: {difference}. Plan again with remat.plan."
            )
        raise ValueError(
            f"The plan was made for a different function ({self.name}) than this one ({other.name}): "
            f"{difference}. Plan again with remat.plan."
        )

    def _argument_difference(self, other: Identity) -> str:
        if [kind for _, kind in self.arguments] == [kind for _, kind in other.arguments]:
            return ""
        planned, given = dict(self.arguments), dict(other.arguments)
        for path in {**planned, **given}:
            if path not in planned:
                return f"{path} is an array of {given[path]}, where the plan had none or a Python number"
            if planned[path] != given.get(path):
                found = given.get(path, "missing or not an array")
                return f"{path} is {found}, but the plan is for {planned[path]}"
        return "they are in another order"

    def _op_difference(self, other: Identity, program: Program) -> str:
        ops = program.normal_form[0].ops
        for index, (planned, given) in enumerate(itertools.zip_longest(self.ops, other.ops)):
            if planned is None or given is None:
                return f"it has {len(other.ops)} ops, and the plan is for {len(self.ops)}"
            if planned != given:
                return f"op {index} at {ops[index].source} is `{given}`, where the plan has `{planned}`"
        return "like ops differ in their operands, parameters, bodies, constant indices or MUST_ choices"


@dataclass(frozen=True)
class Setting:
    """All else that a program's memory depends on. If any of it changes, the memory is measured again."""

    jax_version: str
    remat3: bool
    device_kind: str
    mesh: tuple[tuple[str, int], ...]
    splits: tuple[Split, ...]
    varied: tuple[int, ...]
    rules: str
    argnums: tuple[int, ...] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, meter: Meter, argnums: Argnums) -> Setting:
        mesh = mesh_of(meter.structs)
        return cls(
            jax_version=jax.__version__,
            remat3=not names_in_rules_are_saved(),
            device_kind=meter.device_kind,
            mesh=tuple(mesh.shape.items()) if mesh is not None and mesh.size > 1 else (),
            splits=meter.splits,
            varied=meter.varied,
            rules=meter.program.rules_digest(meter.varied),
            argnums=as_tuple(argnums),
        )

    def as_seen_by(self, program: Program, *, trust_device: bool) -> tuple[Meter, Setting]:
        """The setting of a call, with this one's shardings wherever a trace does not show its own.

        With `trust_device`, the same goes for the kind of device.
        """
        meter = Meter.of(program, self.argnums)
        seen = Setting.of(meter, self.argnums)
        if seen.mesh in ((), self.mesh) and len(self.splits) == len(seen.splits):
            hidden = [is_hidden(operand) for operand in program.operands]
            splits = tuple(a if h else b for a, b, h in zip(self.splits, seen.splits, hidden, strict=True))
            if seen.mesh:
                structs = (
                    with_split(s, mesh_of(meter.structs), split)
                    for s, split in zip(meter.structs, splits, strict=True)
                )
                meter = dataclasses.replace(meter, structs=tuple(structs))
            seen = dataclasses.replace(seen, splits=splits, mesh=self.mesh if any(hidden) else seen.mesh)
        if trust_device and device_kind(meter.structs) is None:
            seen = dataclasses.replace(seen, device_kind=self.device_kind)
        return meter, seen

    def contrast(self, other: Setting) -> str:
        """How `other` differs, in words."""
        jaxes, devices = (self.jax_version, other.jax_version), (self.device_kind, other.device_kind)
        changes = {
            "it was made with jax {}, and this is {}".format(*jaxes): len(set(jaxes)) > 1,
            "it was made for {}, and this is {}".format(*devices): len(set(devices)) > 1,
            "JAX_REMAT3 has changed": self.remat3 != other.remat3,
            "the arguments are sharded differently": (self.mesh, self.splits) != (other.mesh, other.splits),
            "other arguments are differentiated": self.varied != other.varied,
            "a derivative rule or a policy differs": self.varied == other.varied
            and self.rules != other.rules,
        }
        return "; ".join(text for text, changed in changes.items() if changed)
