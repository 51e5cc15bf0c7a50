"""`auto`: a loss that plans itself on first use."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType
from typing import Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

import jax

from remat._types import Function, PyTree
from remat._units import Share, Size, parse_budget
from remat.placement.hosts import several
from remat.planner.enclosing import EnclosedPlans
from remat.planner.explaining import explained
from remat.planner.planning import Planner
from remat.planner.plans import Plan
from remat.planner.reuse import Known, Plans
from remat.planner.search.nearby import Nearby
from remat.planner.storage import folders
from remat.planner.storage.records import Options, Record
from remat.planner.trace.identity import Identity
from remat.planner.trace.operands import hidden_mesh
from remat.planner.trace.program import Argnums, Program
from remat.planner.verify.examples import Examples
from remat.planner.verify.measuring import GradientStep
from remat.planner.verify.setting import Setting
from remat.targets.target import CompilerOption
from remat.trees.callables import is_importable

P = ParamSpec("P")
R = TypeVar("R")

# One for all wrappers, since a loop or a notebook wraps the same loss again and again.
KNOWN = Known()


@dataclass(eq=False, repr=False)
class _AutoPlans(Plans):
    """Plans that are made as they are needed. With a folder, wrappers share them through that alone."""

    budget: int | Share
    argnums: Argnums
    has_aux: bool
    folder: Path | None
    examples: Examples

    def __post_init__(self) -> None:
        self._known = KNOWN if self.folder is None else Known()
        self._nearby = Nearby()

    def _program(self, fun: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Program:
        # Python floats keep their precision, unless the trace must match that of an example.
        hidden = hidden_mesh(jax.tree.leaves((args, kwargs))) is not None
        return Program(fun, args, kwargs, floats_of=None if hidden else self.options.argnums)

    def _request(self, program: Program) -> tuple[Hashable, GradientStep]:
        program.check_loss(self.has_aux)
        identity = Identity.of(program)
        step = GradientStep.of(program, self.argnums, self.options.compiler_options)
        step = self.examples.completed(identity, step)
        return (identity, program.name, Setting.of(step), self.budget, self.options), step

    def _holds(self, record: Record, step: GradientStep) -> bool:
        """An identity leaves out the user's checkpoints, which change what the function needs as it is."""
        if not super()._holds(record, step):
            return False
        return record.unplanned_digest in ("", record.digest) or record.unplanned_digest == _as_given(step)

    def _renewed(self, stale: Record | None, step: GradientStep) -> Record:
        planner, budget, folder = Planner(step, self.options, nearby=self._nearby), self.budget, self.folder
        if folder is None:
            return planner.within(budget, stale)
        whole = _as_given(step) if isinstance(budget, Share) else ""
        path = folders.path_for(folder, step, budget, whole, self.options)
        # Every process must compile the same programs, whatever its folder holds. To ask the others would
        # hang if one has no folder, or is not making this call.
        stored = None if several() else folders.load(path)
        if stored and self._holds(stored, step):
            return replace(stored, unplanned_digest=whole)
        folders.save(record := planner.within(budget, stored or stale), path)
        return record


def _as_given(step: GradientStep) -> str:
    return step.digest(step.program.unplanned)


class AutoFunction(Generic[P, R]):
    """What `auto` returns: the function itself, within a budget."""

    def __init__(self, fun: Callable[P, R], plans: _AutoPlans | EnclosedPlans) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._plans = fun, plans

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, self._plans(self._fun, *args, **kwargs))

    def plan_for(
        self, *args: PyTree, kwargs: Mapping[str, PyTree] | None = None, **more_kwargs: PyTree
    ) -> Plan:
        """The plan for a call with these arguments, made now if need be. `ShapeDtypeStruct`s will do."""
        record, step = self._plans.get(Program(self._fun, args, {**(kwargs or {}), **more_kwargs}))
        return Plan.of(explained(record, step), step)

    def __get__(self, instance: PyTree, owner: type | None = None) -> AutoFunction[..., R]:
        """As a method, it leaves `self` out when counting `argnums`."""
        bind = getattr(self._fun, "__get__", None)
        return self if instance is None or bind is None else AutoFunction(bind(instance, owner), self._plans)

    def __reduce__(self) -> str | tuple[Function, tuple[PyTree, ...]]:
        """After `@auto def f`, the name `f` leads to the wrapper, so only that can be saved."""
        if is_importable(self):
            return str(vars(self)["__qualname__"])
        if isinstance(fun := self._fun, MethodType):
            on_class = getattr(type(fun.__self__), fun.__name__, None)
            if isinstance(on_class, AutoFunction) and on_class._plans is self._plans:
                return getattr, (fun.__self__, fun.__name__)
        return AutoFunction, (fun, self._plans)


class _Keywords(TypedDict, total=False):
    budget: Size | None
    argnums: Argnums
    has_aux: bool
    cache_dir: str | os.PathLike[str] | None
    tile: bool
    offload: bool
    tune: bool
    compiler_options: Mapping[str, CompilerOption] | None


@overload
def auto(fun: Callable[P, R], **options: Unpack[_Keywords]) -> AutoFunction[P, R]: ...
@overload
def auto(
    fun: None = None, **options: Unpack[_Keywords]
) -> Callable[[Callable[P, R]], AutoFunction[P, R]]: ...
def auto(
    fun: Function | None = None,
    *,
    budget: Size | None = None,
    argnums: Argnums = 0,
    has_aux: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    tile: bool = True,
    offload: bool = False,
    tune: bool = False,
    compiler_options: Mapping[str, CompilerOption] | None = None,
) -> Function:
    """`fun`, with the same values and gradients, in a form whose gradient the compiler confirms will fit.

    With no budget, it marks a loss for the enclosing `remat.fit`, and takes the memory that the rest of the
    step leaves. With one, the compiled temp memory of `jit(value_and_grad(auto(fun, ...)))` is at most
    `budget` on each device. Either way it adds as little time as the planner can manage. The first call for
    each traced program plans, which takes a few compilations.

    Args:
        fun: A function that returns a scalar loss. Leave it out to use `auto` as a decorator.
        budget: Bytes, or a string such as "2GiB". "50%" or 0.5 is a share of what `fun` needs as it is, and
            "min" is the least that any plan needs.
        argnums: The arguments that will be differentiated, as for `jax.grad` or `nnx.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        cache_dir: A folder that keeps plans between runs.
        tile: Whether provably separable parts may run as loops over slices.
        offload: Whether values may wait in host memory, on a GPU or TPU.
        tune: Whether to run the best few plans on the device and keep the fastest. The choice may then differ
            from run to run, unless it is saved.
        compiler_options: Those that you will give to `jax.jit`, which a trace does not show.

    Raises:
        BudgetError: When a derivative is traced, if no plan fits. Its `minimum_bytes` is a budget that does.
            A call that takes no derivative then runs as it is.
        ValueError: When a derivative is traced with no budget and outside any `fit`.

    >>> import jax.numpy as jnp
    >>> @auto(budget=0.6)
    ... def loss(ws, x):
    ...     for w in ws:
    ...         x = jnp.tanh(x @ w)
    ...     return x.sum()
    >>> plan = loss.plan_for([jnp.eye(16)] * 16, jnp.ones((512, 16)))
    >>> plan.peak_bytes <= 0.6 * plan.unplanned_bytes
    True
    """
    wanted = None if budget is None else parse_budget(budget)
    options = Options.parse(argnums, tile, offload, compiler_options, tune)
    if wanted is None and (cache_dir is not None or compiler_options):
        raise ValueError(
            "A loss with no budget is planned by remat.fit, so give cache_dir and compiler_options to that."
        )
    folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()

    def decorate(fun: Callable[P, R]) -> AutoFunction[P, R]:
        if not callable(fun):
            raise TypeError(f"auto takes the loss function first, and budget= by keyword, but got {fun!r}.")
        if wanted is None:
            return AutoFunction(fun, EnclosedPlans(options, argnums, has_aux))
        return AutoFunction(fun, _AutoPlans(options, wanted, argnums, has_aux, folder, Examples()))

    return decorate if fun is None else decorate(fun)
