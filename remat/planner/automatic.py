"""`auto`: a loss that plans itself on first use."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import jax

from remat._units import Share, Size, parse_budget
from remat.graph.sources import warn
from remat.planner import plan_file
from remat.planner.identity import Identity, Setting
from remat.planner.measure import Meter, check_measurable, check_shardings_visible
from remat.planner.planning import Options, Planner
from remat.planner.plans import Plan, is_applicable, relocated, run_planned
from remat.planner.program import Argnums, Program, as_tuple
from remat.planner.target import hidden_mesh

P = ParamSpec("P")
R = TypeVar("R")

_MOST_PLANS = 256


class AutoFunction(Generic[P, R]):
    """What `auto` returns: the function itself, within a budget."""

    def __init__(self, fun: Callable[P, R], plans: _Plans) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._plans = fun, plans

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Traced afresh on each call, so that a closed-over value is never stale. Under jit, that is once.
        # Python floats keep their precision, unless the trace must match that of an example.
        hidden = hidden_mesh(jax.tree.leaves((args, kwargs))) is not None
        program = Program(self._fun, args, kwargs, floats_of=None if hidden else self._plans.argnums)
        return cast(R, run_planned(self._plans.get(program), program))

    def plan_for(self, *args: Any, kwargs: Mapping[str, Any] | None = None, **more_kwargs: Any) -> Plan:
        """The plan for a call with these arguments, made now if need be. `ShapeDtypeStruct`s will do."""
        program = Program(self._fun, args, {**(kwargs or {}), **more_kwargs})
        return relocated(self._plans.get(program), program)

    def __get__(self, instance: Any, owner: type | None = None) -> AutoFunction[..., R]:
        """As a method, it leaves `self` out when counting `argnums`."""
        bind = getattr(self._fun, "__get__", None)
        return self if instance is None or bind is None else AutoFunction(bind(instance, owner), self._plans)


@overload
def auto(
    fun: Callable[P, R],
    *,
    budget: Size,
    argnums: Argnums = ...,
    has_aux: bool = ...,
    cache_dir: str | os.PathLike[str] | None = ...,
    tile: bool = ...,
    offload: bool = ...,
) -> AutoFunction[P, R]: ...
@overload
def auto(
    fun: None = None,
    *,
    budget: Size,
    argnums: Argnums = ...,
    has_aux: bool = ...,
    cache_dir: str | os.PathLike[str] | None = ...,
    tile: bool = ...,
    offload: bool = ...,
) -> Callable[[Callable[P, R]], AutoFunction[P, R]]: ...
def auto(
    fun: Callable[..., Any] | None = None,
    *,
    budget: Size,
    argnums: Argnums = 0,
    has_aux: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    tile: bool = True,
    offload: bool = False,
) -> Any:
    """`fun`, with the same values and gradients, in a form whose gradient the compiler confirms will fit.

    The compiled temp memory of `jit(value_and_grad(auto(fun, ...)))` is at most `budget` on each device, at
    the least cost in recomputation that the planner finds. The first call for each traced program plans,
    which takes a few compilations.

    Args:
        fun: A function that returns a scalar loss. Leave it out to use `auto` as a decorator.
        budget: Bytes, a string such as "2GiB", or a float in (0, 1] for a share of what `fun` needs as it is.
        argnums: The arguments that will be differentiated, as for `jax.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        cache_dir: A folder that keeps plans between runs.
        tile: Whether provably separable parts may run as loops over slices.
        offload: Whether values may wait in host memory, on a GPU or TPU.

    Raises:
        BudgetError: On a call, if no plan fits. Its `minimum_bytes` is a budget that does.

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
    wanted, options = parse_budget(budget), Options(as_tuple(argnums), has_aux, tile, offload)
    folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()

    def decorate(fun: Callable[P, R]) -> AutoFunction[P, R]:
        if not callable(fun):
            raise TypeError(f"auto takes the loss function first, and budget= by keyword, but got {fun!r}.")
        return AutoFunction(fun, _Plans(wanted, options, folder))

    return decorate if fun is None else decorate(fun)


class _Plans:
    """The plans of one `auto` function, in memory and in its `cache_dir`."""

    def __init__(self, budget: int | Share, options: Options, folder: Path | None) -> None:
        self._budget, self._options, self._folder = budget, options, folder
        self._known: OrderedDict[tuple[Identity, Setting], Plan] = OrderedDict()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Plans, (self._budget, self._options, self._folder)

    @property
    def argnums(self) -> Argnums:
        return self._options.argnums

    def get(self, program: Program) -> Plan:
        program.check_loss(self._options.has_aux)
        check_measurable(program)
        identity = Identity.of(program)
        with self._lock:
            meter, setting = self._like_example(identity, program) or self._as_given(program)
            key = identity, setting
            if key not in self._known:
                self._known[key] = self._loaded(program, *key) or self._saved(
                    Planner(meter, self._options).within(self._budget)
                )
            self._known.move_to_end(key)
            if len(self._known) > _MOST_PLANS:
                self._known.popitem(last=False)
            return self._known[key]

    def _as_given(self, program: Program) -> tuple[Meter, Setting]:
        check_shardings_visible(program)
        meter = Meter.of(program, self.argnums)
        return meter, Setting.of(meter, self.argnums)

    def _like_example(self, identity: Identity, program: Program) -> tuple[Meter, Setting] | None:
        """For a trace on an Auto mesh, the shardings of the latest example that agrees with all it shows."""
        if hidden_mesh(program.operands) is None:
            return None
        for known, example in reversed(self._known):
            if known == identity:
                meter, seen = example.as_seen_by(program, trust_device=True)
                if (seen.mesh, seen.splits) == (example.mesh, example.splits):
                    return meter, seen
        return None

    def _path(self, identity: Identity, setting: Setting) -> Path | None:
        key = plan_file.VERSION, identity.digest, setting, self._budget, self._options
        return self._folder and self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"

    def _loaded(self, program: Program, identity: Identity, setting: Setting) -> Plan | None:
        if (path := self._path(identity, setting)) is None:
            return None
        try:
            plan = Plan.load(path)
        except (OSError, ValueError):  # absent or damaged, and about to be replaced
            return None
        matches = (plan.identity, plan.setting) == (identity, setting)
        return plan if matches and is_applicable(plan, program) else None

    def _saved(self, plan: Plan) -> Plan:
        if path := self._path(plan.identity, plan.setting):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                plan.save(path)
            except OSError as error:
                warn(f"The plan could not be saved in cache_dir ({error}), so the next run will plan again.")
        return plan
