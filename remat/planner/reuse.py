"""Using a plan again. Its decisions are proved each time, and its figures hold only for what was measured.

Each call is traced, and then takes the first of these that applies:

    the plan's gradient lowers to the digest that was measured    use it, with no compilation
    its decisions are sound, and measured again they fit          use them, after one
    otherwise                                                     plan again at the same budget
"""

from __future__ import annotations

import abc
import dataclasses
import threading
from collections import OrderedDict
from pathlib import Path

from remat._errors import BudgetError
from remat._types import FlatFunction, PyTree
from remat._units import Share
from remat.graph.microbatches import is_for_proof
from remat.graph.sources import caller
from remat.placement.hosts import several
from remat.planner.planning import Planner, measured_again
from remat.planner.storage import folders
from remat.planner.storage.records import Options, Record
from remat.planner.trace.identity import Identity
from remat.planner.trace.operands import hidden_mesh, is_differentiated, is_staged, mesh_of
from remat.planner.trace.program import Program
from remat.planner.verify.guard import Promise, guarded
from remat.planner.verify.hints import proved
from remat.planner.verify.measuring import GradientStep, check_measurable, check_shardings_visible
from remat.planner.verify.setting import Setting, mesh_axes
from remat.regions.dissolving import is_dissolved
from remat.targets.measuring import device_bytes

_MOST_PLANS = 256


class Plans(abc.ABC):
    """The plans of one wrapped function, by program and setting. Subclasses say where they come from."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._known: OrderedDict[tuple[Identity, Setting], Record] = OrderedDict()
        self._lock = threading.RLock()

    def run(self, program: Program) -> PyTree:
        """The result of the call, as planned."""
        # Op by op there is no compiled step to measure, so a constant that changes costs no compilation.
        record, step = self.get(program, measured=(staged := is_staged(program.operands)))
        evaluate = proved(step, record.layout)
        assert evaluate is not None, "the planner's own decisions are sound"
        if not staged or is_for_proof() or is_dissolved():  # Whoever reads the trace measures for itself.
            return program.call.finish(evaluate(*program.operands))
        # A mesh that the trace does not show is only assumed, and may be of another size than the real one.
        shows_mesh = hidden_mesh(program.operands) is not None
        loss, *rest = (step.pinned(evaluate) if shows_mesh else evaluate)(*program.operands)
        return program.call.finish([guarded(loss, program.floats, _promise(record, step, evaluate)), *rest])

    def get(self, program: Program, *, measured: bool = True) -> tuple[Record, GradientStep]:
        identity = self._identity(program)
        check_measurable(program)
        step = GradientStep.of(program, self.options.argnums, self.options.compiler_options)
        with self._lock:
            step = self._with_example(identity, step)
            record = self._known.get(key := (identity, Setting.of(step)))
            if record is None or not (_holds(record, step) if measured else proved(step, record.layout)):
                record = self._known[key] = self._renewed(record, step)
            self._known.move_to_end(key)
            if len(self._known) > _MOST_PLANS:
                self._known.popitem(last=False)
            return record, step

    @abc.abstractmethod
    def _identity(self, program: Program) -> Identity:
        """The program's identity, or an error if it cannot have a plan here."""

    @abc.abstractmethod
    def _with_example(self, identity: Identity, step: GradientStep) -> GradientStep:
        """`step`, with what a trace hides taken from an example."""

    @abc.abstractmethod
    def _renewed(self, stale: Record | None, step: GradientStep) -> Record:
        """A plan that holds, where there is none yet or only a `stale` one."""


class AutoPlans(Plans):
    """Plans that are made as they are needed, and kept in `folder` if there is one."""

    def __init__(self, budget: int | Share, options: Options, has_aux: bool, folder: Path | None) -> None:
        super().__init__(options)
        self._budget, self._has_aux, self._folder = budget, has_aux, folder

    def __reduce__(self) -> tuple[type[AutoPlans], tuple[int | Share, Options, bool, Path | None]]:
        return AutoPlans, (self._budget, self.options, self._has_aux, self._folder)

    def _identity(self, program: Program) -> Identity:
        program.check_loss(self._has_aux)
        return Identity.of(program)

    def _with_example(self, identity: Identity, step: GradientStep) -> GradientStep:
        """A trace on a mesh takes after the latest example that agrees with all it shows."""
        hides = hidden_mesh(step.program.operands) is not None
        for (known, example), record in reversed(self._known.items()) if mesh_of(step.structs) else ():
            if known == identity:
                lent = example.lent_to(step, record.examples)
                agrees = (mesh_axes(lent), lent.splits) == (example.mesh, example.splits)
                if agrees and (hides or lent.splits == step.splits):
                    return lent
        check_shardings_visible(step.program)
        return step

    def _renewed(self, stale: Record | None, step: GradientStep) -> Record:
        planner, hint = Planner(step, self.options), stale.layout if stale else None
        if self._folder is None:
            return planner.within(self._budget, hint)
        request = Identity.of(step.program), Setting.of(step), self._budget, self.options
        path = folders.path_for(self._folder, *request)
        # Every process must compile the same programs, whatever its folder holds. To ask the others would
        # hang if one has no folder, or is not making this call.
        stored = None if several() else folders.load(path)
        if stored and _holds(stored, step):
            return dataclasses.replace(stored, examples=step.target.devices)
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

    def _with_example(self, identity: Identity, step: GradientStep) -> GradientStep:
        given = self._given
        # One device in a mesh would show in a trace. So arguments with no mesh are elsewhere.
        elsewhere = given.examples_show and not given.setting.mesh and mesh_of(step.structs) is None
        lent = given.setting.lent_to(step, () if elsewhere else given.examples)
        if mesh_axes(lent) != given.setting.mesh:  # then the plan has no shardings to lend
            check_shardings_visible(step.program)
        return lent

    def _renewed(self, stale: Record | None, step: GradientStep) -> Record:
        given = self._given
        # With several processes each measures, since one that skipped a compilation would hang the rest.
        if not several() and _holds(given, step):
            return given
        if record := measured_again(given, step):
            return record
        has_host = step.target.hardware.flops_per_host_byte is not None
        options = dataclasses.replace(self.options, offload=self.options.offload and has_host)
        try:
            return Planner(step, options).within(given.budget_bytes)
        except BudgetError as error:
            raise BudgetError(
                f"The plan for {given.identity.name} cannot keep its budget here, since "
                f"{given.setting.contrast(Setting.of(step))}. {error}",
                error.minimum_bytes,
                error.minimum_is_estimate,
            ) from None


def _holds(record: Record, step: GradientStep) -> bool:
    """Whether the record's decisions are sound, and were measured to fit in this very form."""
    if not record.digest or record.peak_bytes > record.budget_bytes:
        return False
    evaluate = proved(step, record.layout)
    return evaluate is not None and step.digest(evaluate) == record.digest


def _promise(record: Record, step: GradientStep, evaluate: FlatFunction) -> Promise:
    program, target = step.program, step.target
    gradient_bytes = sum(device_bytes(step.structs[index]) for index in step.varied)
    return Promise(
        name=program.name,
        source=caller(),
        paths=tuple(path for path, _ in program.arguments),
        budget_bytes=record.budget_bytes,
        step_bytes=record.peak_bytes + gradient_bytes,
        unplanned_step_bytes=record.unplanned_bytes + gradient_bytes,
        platform=target.platform,
        device_count=len(target.devices),
        varied=step.varied,
        saw_gradient=any(map(is_differentiated, program.operands)),
        measure=step.for_later(evaluate),
    )
