"""Using a plan again. Its decisions are proved each time, and its figures hold only for what was measured.

Each call is traced, and then takes the first of these that applies:

    the plan's gradient lowers to the digest that was measured    use it, with no compilation
    its decisions are sound, and measured again they fit          use them, after one
    otherwise                                                     plan again at the same budget

Only a gradient has a budget. Where no plan can be made the function runs as it is, and the error waits until
a derivative is traced.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
import logging
import threading
from collections.abc import Hashable

import jax

from remat._errors import BudgetError
from remat._latest import Latest
from remat._types import Array, FlatFunction, Function, PyTree
from remat.graph.microbatches import is_for_proof
from remat.graph.sources import caller
from remat.placement.hosts import several
from remat.planner.emit.deferring import can_wait, deferred
from remat.planner.planning import Planner, measured_again
from remat.planner.storage.records import Options, Record
from remat.planner.trace.operands import hidden_mesh, is_staged, mesh_of
from remat.planner.trace.program import ImpureError, Program
from remat.planner.verify.guard import Promise, guarded, refusing
from remat.planner.verify.hints import proved
from remat.planner.verify.measuring import GradientStep, check_measurable, check_shardings_visible
from remat.planner.verify.setting import Setting, mesh_axes
from remat.regions.dissolving import is_dissolved
from remat.targets.measuring import device_bytes
from remat.trees.calls import lift


class Known:
    """The outcomes of the latest requests. Whoever reads or changes them holds the lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.records = Latest[Hashable, Record]()
        # Each with the digest of the function as it was given. Copies, since a traceback would hold arrays.
        self.refusals = Latest[Hashable, tuple[BudgetError, str]]()


@dataclasses.dataclass(eq=False, repr=False)
class Plans(abc.ABC):
    """The plans of one wrapped function, by program and setting. Subclasses say where they come from."""

    options: Options

    def __post_init__(self) -> None:
        self._known = Known()

    def __reduce__(self) -> tuple[type[Plans], tuple[PyTree, ...]]:
        """A copy has the same fields, and finds its plans anew."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def __call__(self, fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """The result of the call, as planned."""
        # Whoever disables jit wants to see values, and compiles nothing that could exceed a budget.
        if jax.config.values["jax_disable_jit"] and not is_staged(jax.tree.leaves((args, kwargs))):
            call = lift(fun, args, kwargs)
            return call.finish(call.pure(*call.arrays))
        with jax.disable_jit(False):
            # Traced afresh on each call, so that a closed-over value is never stale. Under jit, that is once.
            program = self._program(fun, args, kwargs)
            if program.differentiated or is_dissolved() or is_for_proof() or not can_wait(program):
                return program.call.finish(self._outputs(program))
            _ = program.bare_jaxpr  # while the function can still be called
            later = deferred(program.unplanned, lambda *xs: self._outputs(program.on(xs)), program.operands)
            return program.call.finish(later)

    def _outputs(self, program: Program) -> list[Array]:
        # Op by op there is no compiled step to measure, so a constant that changes costs no compilation.
        staged = is_staged(program.operands)
        try:
            record, step = self.get(program, measured=staged)
        except Exception as error:  # of any type, since the function may have no derivative at all
            if program.differentiated or isinstance(error, ImpureError):
                raise
            logging.getLogger("remat").info("Evaluating %s with no plan: %s", program.name, error)
            return refusing(program.unplanned(*program.operands), error)
        evaluate = proved(step, record.layout)
        assert evaluate is not None, "the planner's own decisions are sound"
        if not staged or is_for_proof() or is_dissolved():  # Whoever reads the trace measures for itself.
            return list(evaluate(*program.operands))
        # A mesh that the trace does not show is only assumed, and may be of another size than the real one.
        shows_mesh = hidden_mesh(program.operands) is not None
        loss, *rest = (step.pinned(evaluate) if shows_mesh else evaluate)(*program.operands)
        return [guarded(loss, program.floats, _promise(record, step, evaluate)), *rest]

    def get(self, program: Program, *, measured: bool = True) -> tuple[Record, GradientStep]:
        check_measurable(program)
        with self._known.lock:
            request, step = self._request(program)
            record = self._known.records.get(request)
            if not (record and (self._holds(record, step) if measured else proved(step, record.layout))):
                error, digest = self._known.refusals.get(request, (None, ""))
                is_eager_evaluation = not (measured or program.differentiated)
                if error and (is_eager_evaluation or digest == step.digest(program.unplanned)):
                    raise copy.copy(error)
                try:
                    record = self._renewed(record, step)
                except BudgetError as refusal:
                    self._known.refusals.note(request, (copy.copy(refusal), step.digest(program.unplanned)))
                    raise
            self._known.records.note(request, record)
            return record, step

    def _holds(self, record: Record, step: GradientStep) -> bool:
        """Whether the record's decisions are sound, and were measured to fit in this very form."""
        if not record.digest or record.peak_bytes > record.budget_bytes:
            return False
        evaluate = proved(step, record.layout)
        return evaluate is not None and step.digest(evaluate) == record.digest

    @abc.abstractmethod
    def _program(self, fun: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Program:
        """The traced call, or an error if these plans are not for it."""

    @abc.abstractmethod
    def _request(self, program: Program) -> tuple[Hashable, GradientStep]:
        """What tells its plan from others, and its step, with what a trace hides taken from an example."""

    @abc.abstractmethod
    def _renewed(self, stale: Record | None, step: GradientStep) -> Record:
        """A plan that holds, where there is none yet or only a `stale` one."""


@dataclasses.dataclass(eq=False, repr=False)
class AppliedPlans(Plans):
    """One given plan, and whatever has had to stand in for it to keep its budget."""

    given: Record

    def _program(self, fun: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Program:
        self.given.identity.check(program := Program(fun, args, kwargs), self.given.setting.jax_version)
        return program

    def _request(self, program: Program) -> tuple[Hashable, GradientStep]:
        given = self.given
        # A file does not hold the filters of `argnums`, but it does hold what they chose.
        closed_over = range(len(program.call.arrays), len(program.operands))
        expected = tuple(i for i in program.floats if i in given.setting.varied or i in closed_over)
        step = GradientStep.varying(
            program, program.differentiated or expected, self.options.compiler_options
        )
        # One device in a mesh would show in a trace. So arguments with no mesh are elsewhere.
        elsewhere = given.examples_show and not given.setting.mesh and mesh_of(step.structs) is None
        lent = given.setting.lent_to(step, () if elsewhere else given.examples)
        if mesh_axes(lent) != given.setting.mesh:  # then the plan has no shardings to lend
            check_shardings_visible(program)
        return Setting.of(lent), lent

    def _renewed(self, stale: Record | None, step: GradientStep) -> Record:
        given = self.given
        # With several processes each measures, since one that skipped a compilation would hang the rest.
        if not several() and self._holds(given, step):
            return given
        if record := measured_again(given, step):
            return record
        has_host = step.target.hardware.flops_per_host_byte is not None
        options = dataclasses.replace(self.options, offload=self.options.offload and has_host, tune=False)
        try:
            return Planner(step, options).within(given.budget_bytes)
        except BudgetError as error:
            raise BudgetError(
                f"The plan for {given.identity.name} cannot keep its budget here, since "
                f"{given.setting.contrast(Setting.of(step))}. {error}",
                error.minimum_bytes,
                error.minimum_is_estimate,
            ) from None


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
        saw_gradient=bool(program.differentiated),
        measure=step.for_later(evaluate),
    )
