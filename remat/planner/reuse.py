"""Using a plan again. Its decisions are proved each time, and its figures hold only for what was measured."""

from __future__ import annotations

import dataclasses
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

from remat._errors import BudgetError
from remat._units import Share
from remat.graph.microbatches import is_for_proof
from remat.graph.sources import caller
from remat.placement.hosts import several
from remat.planner.planning import Planner, measured_again
from remat.planner.storage import folders
from remat.planner.storage.records import Options, Record
from remat.planner.trace.identity import Identity
from remat.planner.trace.operands import hidden_mesh, is_differentiated, is_staged, mesh_of
from remat.planner.trace.program import Evaluate, Program
from remat.planner.verify.guard import Promise, guarded
from remat.planner.verify.hints import proved
from remat.planner.verify.measuring import Meter, check_measurable, check_shardings_visible
from remat.planner.verify.setting import Setting, mesh_axes
from remat.regions.dissolving import is_dissolved
from remat.targets.measuring import device_bytes

_MOST_PLANS = 256


class Plans:
    """The plans of one wrapped function, by program and setting. Subclasses say where they come from."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._known: OrderedDict[tuple[Identity, Setting], Record] = OrderedDict()
        self._lock = threading.RLock()

    def run(self, program: Program) -> Any:
        """The result of the call, as planned."""
        # Op by op there is no compiled step to measure, so a constant that changes costs no compilation.
        record, meter = self.get(program, measured=(staged := is_staged(program.operands)))
        evaluate = proved(meter, record.layout)
        assert evaluate is not None, "the planner's own decisions are sound"
        if not staged or is_for_proof() or is_dissolved():  # Whoever reads the trace measures for itself.
            return program.call.finish(evaluate(*program.operands))
        # A mesh that the trace does not show is only assumed, and may be of another size than the real one.
        shows_mesh = hidden_mesh(program.operands) is not None
        loss, *rest = (meter.pinned(evaluate) if shows_mesh else evaluate)(*program.operands)
        return program.call.finish([guarded(loss, program.floats, _promise(record, meter, evaluate)), *rest])

    def get(self, program: Program, *, measured: bool = True) -> tuple[Record, Meter]:
        identity = self._identity(program)
        check_measurable(program)
        with self._lock:
            meter = self._meter(
                identity, Meter.of(program, self.options.argnums, self.options.compiler_options)
            )
            record = self._known.get(key := (identity, Setting.of(meter)))
            if record is None or not (_holds(record, meter) if measured else proved(meter, record.layout)):
                record = self._known[key] = self._renewed(record, meter)
            self._known.move_to_end(key)
            if len(self._known) > _MOST_PLANS:
                self._known.popitem(last=False)
            return record, meter

    def _identity(self, program: Program) -> Identity:
        """The program's identity, or an error if it cannot have a plan here."""
        raise NotImplementedError

    def _meter(self, identity: Identity, meter: Meter) -> Meter:
        """`meter`, with what a trace hides taken from an example."""
        raise NotImplementedError

    def _renewed(self, stale: Record | None, meter: Meter) -> Record:
        raise NotImplementedError


class AutoPlans(Plans):
    """Plans that are made as they are needed, and kept in `folder` if there is one."""

    def __init__(self, budget: int | Share, options: Options, has_aux: bool, folder: Path | None) -> None:
        super().__init__(options)
        self._budget, self._has_aux, self._folder = budget, has_aux, folder

    def __reduce__(self) -> tuple[Any, ...]:
        return AutoPlans, (self._budget, self.options, self._has_aux, self._folder)

    def _identity(self, program: Program) -> Identity:
        program.check_loss(self._has_aux)
        return Identity.of(program)

    def _meter(self, identity: Identity, meter: Meter) -> Meter:
        """A trace on a mesh takes after the latest example that agrees with all it shows."""
        hides = hidden_mesh(meter.program.operands) is not None
        for (known, example), record in reversed(self._known.items()) if mesh_of(meter.structs) else ():
            if known == identity:
                lent = example.lent_to(meter, record.examples)
                if (mesh_axes(lent), lent.splits) == (example.mesh, example.splits) and (
                    hides or lent.splits == meter.splits
                ):
                    return lent
        check_shardings_visible(meter.program)
        return meter

    def _renewed(self, stale: Record | None, meter: Meter) -> Record:
        planner, hint = Planner(meter, self.options), stale.layout if stale else None
        if self._folder is None:
            return planner.within(self._budget, hint)
        request = Identity.of(meter.program), Setting.of(meter), self._budget, self.options
        path = folders.path_for(self._folder, *request)
        # Every process must compile the same programs, whatever its folder holds. To ask the others would
        # hang if one has no folder, or is not making this call.
        stored = None if several() else folders.load(path)
        if stored and _holds(stored, meter):
            return dataclasses.replace(stored, examples=meter.target.devices)
        folders.save(record := planner.within(self._budget, stored.layout if stored else hint), path)
        return record


class AppliedPlans(Plans):
    """One given plan, and whatever has had to stand in for it to keep its budget."""

    def __init__(self, given: Record, options: Options) -> None:
        super().__init__(options)
        self._given = given

    def _identity(self, program: Program) -> Identity:
        self._given.identity.check(program, self._given.setting.jax_version)
        return self._given.identity

    def _meter(self, identity: Identity, meter: Meter) -> Meter:
        given = self._given
        # One device in a mesh would show in a trace. So arguments with no mesh are elsewhere.
        elsewhere = given.examples_show and not given.setting.mesh and mesh_of(meter.structs) is None
        lent = given.setting.lent_to(meter, () if elsewhere else given.examples)
        if mesh_axes(lent) != given.setting.mesh:  # then the plan has no shardings to lend
            check_shardings_visible(meter.program)
        return lent

    def _renewed(self, stale: Record | None, meter: Meter) -> Record:
        given = self._given
        # With several processes each measures, since one that skipped a compilation would hang the rest.
        if not several() and _holds(given, meter):
            return given
        if record := measured_again(given, meter):
            return record
        has_host = meter.target.hardware.flops_per_host_byte is not None
        options = dataclasses.replace(self.options, offload=self.options.offload and has_host)
        try:
            return Planner(meter, options).within(given.budget_bytes)
        except BudgetError as error:
            raise BudgetError(
                f"The plan for {given.identity.name} cannot keep its budget here, since "
                f"{given.setting.contrast(Setting.of(meter))}. {error}",
                error.minimum_bytes,
                error.minimum_is_estimate,
            ) from None


def _holds(record: Record, meter: Meter) -> bool:
    """Whether the record's decisions are sound, and were measured to fit in this very form."""
    if not record.digest or record.peak_bytes > record.budget_bytes:
        return False
    evaluate = proved(meter, record.layout)
    return evaluate is not None and meter.digest(evaluate) == record.digest


def _promise(record: Record, meter: Meter, evaluate: Evaluate) -> Promise:
    program, target = meter.program, meter.target
    gradient_bytes = sum(device_bytes(meter.structs[index]) for index in meter.varied)
    return Promise(
        name=program.name,
        source=caller(),
        paths=tuple(path for path, _ in program.arguments),
        budget_bytes=record.budget_bytes,
        step_bytes=record.peak_bytes + gradient_bytes,
        unplanned_step_bytes=record.unplanned_bytes + gradient_bytes,
        platform=target.platform,
        device_count=len(target.devices),
        varied=meter.varied,
        saw_gradient=any(map(is_differentiated, program.operands)),
        measure=meter.for_later(evaluate),
    )
