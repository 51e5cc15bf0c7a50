"""`auto`: a loss that plans itself on first use."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

import jax

from remat._types import Function, PyTree
from remat._units import Size, parse_budget
from remat.planner.explaining import explained
from remat.planner.plans import Plan
from remat.planner.reuse import AutoPlans
from remat.planner.storage.records import Options
from remat.planner.trace.operands import hidden_mesh
from remat.planner.trace.program import Argnums, Program
from remat.targets.target import CompilerOption

P = ParamSpec("P")
R = TypeVar("R")


class AutoFunction(Generic[P, R]):
    """What `auto` returns: the function itself, within a budget."""

    def __init__(self, fun: Callable[P, R], plans: AutoPlans) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._plans = fun, plans

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Traced afresh on each call, so that a closed-over value is never stale. Under jit, that is once.
        # Python floats keep their precision, unless the trace must match that of an example.
        hidden = hidden_mesh(jax.tree.leaves((args, kwargs))) is not None
        program = Program(self._fun, args, kwargs, floats_of=None if hidden else self._plans.options.argnums)
        return cast(R, self._plans.run(program))

    def plan_for(
        self, *args: PyTree, kwargs: Mapping[str, PyTree] | None = None, **more_kwargs: PyTree
    ) -> Plan:
        """The plan for a call with these arguments, made now if need be. `ShapeDtypeStruct`s will do."""
        program = Program(self._fun, args, {**(kwargs or {}), **more_kwargs})
        return Plan.of(explained(*self._plans.get(program)))

    def __get__(self, instance: PyTree, owner: type | None = None) -> AutoFunction[..., R]:
        """As a method, it leaves `self` out when counting `argnums`."""
        bind = getattr(self._fun, "__get__", None)
        return self if instance is None or bind is None else AutoFunction(bind(instance, owner), self._plans)


class _Keywords(TypedDict, total=False):
    argnums: Argnums
    has_aux: bool
    cache_dir: str | os.PathLike[str] | None
    tile: bool
    offload: bool
    compiler_options: Mapping[str, CompilerOption] | None


@overload
def auto(fun: Callable[P, R], *, budget: Size, **options: Unpack[_Keywords]) -> AutoFunction[P, R]: ...
@overload
def auto(
    fun: None = None, *, budget: Size, **options: Unpack[_Keywords]
) -> Callable[[Callable[P, R]], AutoFunction[P, R]]: ...
def auto(
    fun: Function | None = None,
    *,
    budget: Size,
    argnums: Argnums = 0,
    has_aux: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    tile: bool = True,
    offload: bool = False,
    compiler_options: Mapping[str, CompilerOption] | None = None,
) -> Function:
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
        compiler_options: Those that you will give to `jax.jit`, which a trace does not show.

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
    wanted, options = parse_budget(budget), Options.parse(argnums, tile, offload, compiler_options)
    folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()

    def decorate(fun: Callable[P, R]) -> AutoFunction[P, R]:
        if not callable(fun):
            raise TypeError(f"auto takes the loss function first, and budget= by keyword, but got {fun!r}.")
        return AutoFunction(fun, AutoPlans(wanted, options, has_aux, folder))

    return decorate if fun is None else decorate(fun)
