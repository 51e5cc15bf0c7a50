"""`fit`, and the cache of its calls.

A call's signature leads to a `jax.jit` of its own, of the function under the remedies that were found for it.
That was compiled to be measured, so the first call compiles nothing more.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType
from typing import Any, overload

import jax
from jax.extend.backend import register_backend_cache

from remat._types import Function, PyTree
from remat._units import Size, parse_size
from remat.compat.dispatch import is_top_level, runs_executables, trace_context
from remat.display.progress import progress
from remat.placement.hosts import several
from remat.placement.signature import Arguments, Leaves, StaticArguments, Streak, context
from remat.planner.enclosing import is_enclosed, without_plans
from remat.steps.accounts import StepPlan, refusal
from remat.steps.hints import Hints
from remat.steps.modules import Flattened, as_lifted, is_function_of, lifted, needs_lifting
from remat.steps.searching import StepSearch
from remat.steps.shardings import type_of
from remat.steps.shortcuts import MOST_SIGNATURES, Shortcuts
from remat.steps.sizes import largest_count
from remat.steps.whole import Limits, Remedies, WholeStep
from remat.targets.target import parse_device
from remat.trees.callables import is_importable
from remat.trees.calls import Call


@dataclass(frozen=True)
class _Request:
    """The options of one `fit`."""

    memory_bytes: int | None
    offload: bool
    host_memory_bytes: int | None
    device: str | jax.Device | None
    folder: Path | None
    jit_options: Mapping[str, Any]

    def limits(self, step: WholeStep) -> Limits:
        memory = self.memory_bytes or (None if several() else step.target.offered_bytes)
        if memory is None:
            reason = (
                "every process must plan alike" if several() else f"the {step.target.kind} states no limit"
            )
            raise ValueError(f'remat.fit({step.name}) needs memory=, such as "8GiB", since {reason}.')
        return Limits(memory, self.offload, self.host_memory_bytes)


@dataclass(eq=False)
class _Fit:
    """What serves one signature. `moves` are the arrays that must first go to another memory or device."""

    step: WholeStep
    limits: Limits
    remedies: Remedies
    flattened: Flattened | None

    def __post_init__(self) -> None:
        self.built = self.step.built(self.remedies)
        self.moves = set(self.step.moves(self.remedies))

    @functools.cached_property
    def plan(self) -> StepPlan:
        return StepPlan.of(self.step, self.remedies, self.limits)

    def __call__(self, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> PyTree:
        if self.moves and is_top_level():
            given = self.step.leaves((args, kwargs))
            leaves = [
                jax.device_put(x, self.built.structs[n].sharding) if n in self.moves else x
                for n, x in enumerate(given)
            ]
            # `device_put` cannot donate to another kind of memory, and the step needs the room.
            for n in self.moves.intersection(self.remedies.on_host):
                is_on_device = (
                    isinstance(x := given[n], jax.Array) and x.sharding.memory_kind != "pinned_host"
                )
                if self.step.donated[n] and is_on_device:
                    x.delete()
            args, kwargs = self.step.arguments(leaves)
        return self.built.jitted(*args, **kwargs)


class Fitted:
    """What `fit` returns: a jitted function, within a device's memory."""

    def __init__(self, fun: Function, request: _Request) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._request, options = fun, request, request.jit_options
        self._plain: Any = jax.jit(fun, **options)  # which also checks the options
        self._static = StaticArguments.of(fun, options.get("static_argnums"), options.get("static_argnames"))
        self._slot = functools.lru_cache(MOST_SIGNATURES)(lambda *signature: list[_Fit]())
        # After `jax.clear_caches()` the function is traced again, and may be another than was measured.
        register_backend_cache(self._slot, "remat.fit")
        self._hints, self._streak, self._lock = Hints(request.folder), Streak(), threading.RLock()
        self._shortcuts: Shortcuts[_Fit] | None = Shortcuts(self._static)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        runs = runs_executables()
        if runs and (served := self._streak.attempt(args, kwargs)):
            return served[0]
        if is_enclosed() or jax.config.values["jax_disable_jit"]:
            return self._unplanned(args, kwargs)
        if isinstance(name := self._request.device, str):
            raise ValueError(
                f"device={name!r} is only compiled for, so nothing can run on it. Use .plan_for, .largest or "
                ".lower, or leave device= out."
            )
        shortcut = self._shortcuts.find((args, kwargs)) if runs and self._shortcuts else None
        found, call = (shortcut.slot[0], None) if shortcut and shortcut.slot else self._found((args, kwargs))
        if found.flattened is None:
            result = found(args, kwargs)
        elif call is None:
            assert shortcut is not None
            result = found.flattened.result(found(as_lifted(shortcut.leaves), {}))
        else:
            call.outcome = found.flattened.outcome
            result = call.finish(found(call.arrays, {}))
        if shortcut and (call is None or is_function_of(self._fun, call, shortcut.leaves)):
            shortcut.slot[:] = [found]
        elif shortcut:  # Looking for one would only add to the time of such calls.
            self._shortcuts = None
        is_direct = runs and found.flattened is None and not found.moves
        self._streak.note(found.built.jitted if is_direct else None)
        return result

    def trace(self, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Traced:
        """As `jax.jit`'s, for the program that fits."""
        return self._found((args, kwargs))[0].built.traced

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        """As `jax.jit`'s, for the program that fits. With modules, it takes and gives their flat arrays."""
        lowered: jax.stages.Lowered = self.trace(*args, **kwargs).lower()
        return lowered

    def eval_shape(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """As `jax.jit`'s. It plans nothing."""
        with without_plans():
            if (call := self._lifted((args, kwargs))) is None:
                return self._plain.eval_shape(*args, **kwargs)
            return call.result(jax.eval_shape(lambda *arrays: call.pure(*arrays), *call.arrays))

    def plan_for(self, /, *args: PyTree, **kwargs: PyTree) -> StepPlan:
        """The plan for a call with these arguments, made now if need be. `ShapeDtypeStruct`s will do."""
        return self._found((args, kwargs))[0].plan

    def largest(self, make_args: Callable[[int], Sequence[PyTree]], *, multiple_of: int = 1) -> int:
        """The largest multiple `n` for which a call with the arguments `make_args(n)` fits.

        Nothing runs, so let `make_args` give `ShapeDtypeStruct`s for whatever grows. The next multiple is
        refused, or one at most 1% larger. Sizes that do not divide well can tile badly, so a `multiple_of` of
        8 or more is safest.

        Raises:
            BudgetError: If not even `multiple_of` fits.
        """
        if isinstance(multiple_of, bool) or not isinstance(multiple_of, int) or multiple_of < 1:
            raise ValueError(f"multiple_of must be a positive integer, but it is {multiple_of!r}.")

        def arguments(count: int) -> Arguments:
            if not isinstance(args := make_args(count * multiple_of), tuple | list):
                raise TypeError(f"make_args must return a tuple of arguments, not a {type(args).__name__}.")
            return tuple(args), {}

        with progress(f"Finding the largest size for {getattr(self, '__name__', 'the function')}") as say:

            @functools.lru_cache(maxsize=4)
            def search(count: int) -> StepSearch:
                step, _ = self._step(given := arguments(count), self._lifted(given))
                limits = self._request.limits(step)
                return StepSearch(step, limits, lambda text: say(f"{count * multiple_of}, {text}"))

            if not (count := largest_count(search)):
                raise refusal(search(1).step, search(1).floor, search(1).limits)
        return count * multiple_of

    def retargeted(self, *, device: str | jax.Device | None = None, memory: Size | None = None) -> Fitted:
        """The same function and options, for another `device` or `memory`."""
        request = self._request if device is None else replace(self._request, device=device)
        if memory is not None:
            request = replace(request, memory_bytes=parse_size(memory, what="memory"))
        return Fitted(self._fun, request)

    def clear_cache(self) -> None:
        """Drop every plan and executable. A `cache_dir` is left as it is."""
        with self._lock:
            self._slot.cache_clear()
            self._plain.clear_cache()
            self._hints, self._streak = Hints(self._request.folder), Streak()
            self._shortcuts = Shortcuts(self._static)

    def _unplanned(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        """Inside another `fit`, that one plans the losses. With no jit there is no program to measure."""
        if not is_enclosed():
            with without_plans():
                return self._unplanned(args, kwargs)
        return (self._plain if self._lifted((args, kwargs)) is None else self._fun)(*args, **kwargs)

    def _lifted(self, arguments: Arguments) -> Call | None:
        is_plain = not needs_lifting(self._fun, self._static.split(*arguments)[1])
        return None if is_plain else lifted(self._fun, self._static, arguments)

    def _found(self, arguments: Arguments) -> tuple[_Fit, Call | None]:
        static, dynamic = self._static.split(*arguments)
        call = self._lifted(arguments)
        leaves, tree = jax.tree.flatten(dynamic) if call is None else (call.arrays, call.static)
        is_run = is_top_level()
        signature = context() if is_run else trace_context(), static, tree
        try:
            slot = self._slot(signature, Leaves(leaves)) if is_run else []
        except TypeError:
            self._plain.trace(*arguments[0], **arguments[1])  # jax.jit's own error names the argument
            raise
        if not slot:
            with self._lock:
                # Slower to find, but the same for a NumPy array, a JAX array and a ShapeDtypeStruct.
                if not (shared := self._slot(signature, tuple(map(type_of, leaves)))):
                    shared.append(self._fit(*self._step(arguments, call)))
                slot[:] = shared
        return slot[0], call

    def _step(self, arguments: Arguments, call: Call | None) -> tuple[WholeStep, Flattened | None]:
        request, options = self._request, self._request.jit_options
        whole = functools.partial(WholeStep, device=parse_device(request.device), offload=request.offload)
        if call is None:
            return whole(self._fun, arguments, options), None
        flat = Flattened.of(self._fun, call, self._static, arguments, options)
        return whole(flat.fun, (tuple(call.arrays), {}), flat.options, paths=flat.paths), flat

    def _fit(self, step: WholeStep, flattened: Flattened | None) -> _Fit:
        limits = self._request.limits(step)
        with progress(f"Fitting {step.name}") as say:
            search, hint = StepSearch(step, limits, say, self._hints.nearby), self._hints.recall(step, limits)
            if hint and search.fits(hint):
                remedies = hint
            # What other shapes have taught must never turn a fit into a refusal.
            elif cheapest := search.cheapest or search.afresh().cheapest:
                remedies = search.tuned(cheapest)
            else:
                raise refusal(step, search.floor, limits)
        self._hints.note(step, limits, remedies)
        step.keep_only(remedies)
        return _Fit(step, limits, remedies, flattened)

    def __get__(self, instance: PyTree, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[PyTree, ...]:
        """A decorator's result is saved by name, as a function is. Any other starts with an empty cache."""
        return (
            str(vars(self)["__qualname__"]) if is_importable(self) else (Fitted, (self._fun, self._request))
        )


@overload
def fit(fun: Function, **options: Any) -> Fitted: ...
@overload
def fit(fun: None = None, **options: Any) -> Callable[[Function], Fitted]: ...
def fit(
    fun: Function | None = None,
    *,
    memory: Size | None = None,
    offload: bool = False,
    host_memory: Size | None = None,
    device: str | jax.Device | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **jit_options: Any,
) -> Fitted | Callable[[Function], Fitted]:
    """`jax.jit(fun, **jit_options)`, with the same results, within a device's memory.

    A function that fits is compiled once and left as it is. Otherwise each loss that is marked with
    `remat.auto(loss)` recomputes and tiles what it must, until the compiler confirms that the whole program
    fits. That takes a few compilations for each new signature. Arguments may be NNX and Equinox modules.

    Args:
        fun: Any function that `jax.jit` takes. Leave it out to use `fit` as a decorator.
        memory: Bytes, or a string such as "24GiB": the most that arguments, results and temporaries may
            hold on each device. By default, what the device's allocator offers. A CPU needs it.
        offload: Whether optimizer state and activations may wait in host memory, on a GPU or TPU. State
            that is moved comes back on the host, and stays there between steps.
        host_memory: The most that they may take there, for each device.
        device: One device for all the arguments. A name that `remat.devices` knows need not be present, and
            serves for `plan_for`, `largest` and `lower`.
        cache_dir: A folder that keeps plans between runs.
        **jit_options: Those of `jax.jit`, such as `donate_argnums`, `static_argnames` or `in_shardings`.

    Raises:
        BudgetError: On a call, if nothing fits. It lists what the bytes are spent on and what would help,
            and its `minimum_bytes` is a `memory` that does fit.

    >>> import jax.numpy as jnp, remat
    >>> def loss(ws, x):
    ...     for w in ws:
    ...         x = jnp.tanh(x @ w)
    ...     return x.sum()
    >>> step = fit(jax.grad(remat.auto(loss)), memory="600KiB")
    >>> step.plan_for([jnp.eye(16)] * 16, jnp.ones((512, 16))).total_bytes <= 600 * 1024
    True
    """
    if host_memory is not None and not offload:
        raise ValueError("host_memory bounds what offload=True moves to the host, so give that too.")
    if not isinstance(device, str):
        parse_device(device)
    request = _Request(
        memory_bytes=None if memory is None else parse_size(memory, what="memory"),
        offload=bool(offload),
        host_memory_bytes=None if host_memory is None else parse_size(host_memory, what="host_memory"),
        device=device,
        folder=None if cache_dir is None else Path(cache_dir).expanduser().absolute(),
        jit_options=jit_options,
    )

    def decorate(fun: Function) -> Fitted:
        if not callable(fun):
            raise TypeError(f"fit takes the function first, and memory= by keyword, but got {fun!r}.")
        return Fitted(fun, request)

    return decorate if fun is None else decorate(fun)
