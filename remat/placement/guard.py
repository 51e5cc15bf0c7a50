"""The compile guard: `jax.jit`, compiling once per physical layout."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import jax
from jax.sharding import Mesh, NamedSharding

from remat.placement.program import identify
from remat.placement.signature import Leaves, StaticArguments, context, runs_executables, surroundings

# Calls in a row with one signature, after which the next is expected to have it too. A wrong guess is slow.
_STREAK = 8


class CacheInfo(NamedTuple):
    """Calls served from the cache, calls that were lowered, executables built, and the cache's size."""

    hits: int
    misses: int
    compiles: int
    currsize: int
    maxsize: int


@dataclass(frozen=True, eq=False)
class _Executable:
    compiled: Any
    axis_names: tuple[Any, ...]


@dataclass(eq=False)
class _Slot:
    """How to serve one call signature. Holding the executable is what keeps it in the cache."""

    call: Callable[..., Any] | None = None  # takes the arguments that are not static
    executable: _Executable | None = None
    jitted: Any = None  # a `jax.jit` that has the executable, if it was compiled for this very signature


class Guarded:
    """A function wrapped by `remat.jit`."""

    def __init__(self, fun: Callable[..., Any], max_size: int, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, fun, updated=())
        static: dict[str, Any] = {key: options.get(key) for key in ("static_argnums", "static_argnames")}
        self._jitted: Any = jax.jit(fun, **options)
        self._body: Any = jax.jit(fun, **static, inline=True)  # one trace for every slot with the same types
        self._options = options
        self._static = StaticArguments.of(fun, *static.values())
        self._slot = functools.lru_cache(max_size)(lambda *signature: _Slot())
        self._executables: weakref.WeakValueDictionary[Hashable, _Executable] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self._max_size = max_size
        self._compiles = self._shortcuts = 0
        self._streak = _Slot(), 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not runs_executables():
            return self._jitted(*args, **kwargs)
        slot, count = self._streak
        if count >= _STREAK and slot.jitted is not None:
            # Looking a signature up in Python costs time per leaf. Told not to trace, jax.jit serves the
            # one that it knows at its own speed, and declines any other before running anything.
            try:
                with jax.no_tracing(True):
                    result = slot.jitted(*args, **kwargs)
            except RuntimeError as error:
                if "no_tracing" not in str(error):
                    raise
                self._streak = slot, 0
            else:
                self._shortcuts += 1
                return result
        return self._look_up_and_call(args, kwargs)

    def _look_up_and_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            static, dynamic = self._static.split(args, kwargs)
            leaves, tree = jax.tree.flatten(dynamic)
            slot = self._slot(context(), static, tree, Leaves(leaves))
        except (TypeError, ValueError, OverflowError):
            return self._jitted(*args, **kwargs)  # a bad argument, which jax.jit's own error names
        call = slot.call or self._fill(slot, args, kwargs, leaves)
        last, count = self._streak
        result = call(*dynamic[0], **dynamic[1]) if slot.jitted is None else slot.jitted(*args, **kwargs)
        self._streak = slot, count + 1 if slot is last else 1
        return result

    def _fill(self, slot: _Slot, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: list[Any]) -> Any:
        with self._lock:
            if slot.call is None:
                # JAX's caches live as long as the function that they traced, so each slot has its own.
                jitted = jax.jit(_forwarding_to(self._body), **self._options)
                traced = jitted.trace(*args, **kwargs)
                lowered = traced.lower()
                places = jax.tree.leaves(
                    [self._options.get(key) for key in ("in_shardings", "out_shardings")]
                )
                program = identify(traced, lowered, leaves, [*places, *surroundings()])
                if (executable := self._executables.get(program.key)) is None:
                    executable = _Executable(lowered.compile(), program.axis_names)
                    self._executables[program.key] = executable
                    self._compiles += 1
                    slot.jitted = None if program.opaque else jitted  # a callback may need to trace
                slot.executable = executable
                slot.call = _adapted(executable, lowered, program.axis_names)
            return slot.call

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`. What is compiled from the result is the caller's, and is not counted."""
        return self._jitted.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        return self._jitted.trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        return self._jitted.eval_shape(*args, **kwargs)

    def cache_info(self) -> CacheInfo:
        slots = self._slot.cache_info()
        return CacheInfo(
            slots.hits + self._shortcuts, slots.misses, self._compiles, slots.currsize, self._max_size
        )

    def clear_cache(self) -> None:
        """Drop every trace and executable, and reset the counts."""
        with self._lock:
            self._slot.cache_clear()
            self._executables.clear()
            self._jitted.clear_cache()
            self._body.clear_cache()
            self._compiles = self._shortcuts = 0
            self._streak = _Slot(), 0


@overload
def jit(fun: Callable[..., Any], /, *, max_size: int = ..., **options: Any) -> Guarded: ...
@overload
def jit(*, max_size: int = ..., **options: Any) -> Callable[[Callable[..., Any]], Guarded]: ...
def jit(fun: Callable[..., Any] | None = None, /, *, max_size: int = 128, **options: Any) -> Any:
    """`jax.jit` that compiles once per physical layout, whatever the mesh's axes are called.

    New names trace and lower `fun` again, and reuse an executable only if the program is the same once
    names are erased. Results come back on the caller's mesh, without a copy. `options` are `jax.jit`'s,
    and the `max_size` most recent call signatures are kept. Under an outer transformation, which does
    its own compiling, this is plain `jax.jit`.

    >>> from remat import ProcessMesh, shard_tensor
    >>> double = jit(lambda x: 2 * x)
    >>> for ids, name in [([0, 1], "x"), ([0, 1], "y"), ([0, 2], "x")]:
    ...     y = double(shard_tensor([1.0, 2.0], ProcessMesh(ids, [name]), []))
    ...     print(y.sharding.mesh.axis_names, double.cache_info().compiles)
    ('x',) 1
    ('y',) 1
    ('x',) 2
    """
    if isinstance(max_size, bool) or not isinstance(max_size, int) or max_size < 1:
        raise ValueError(
            f"max_size is how many call signatures to keep, a positive integer; got {max_size!r}."
        )
    if fun is None:
        return functools.partial(jit, max_size=max_size, **options)
    return Guarded(fun, max_size, options)


def _forwarding_to(fun: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(fun, updated=())(lambda *args, **kwargs: fun(*args, **kwargs))


def _adapted(executable: _Executable, lowered: Any, axis_names: tuple[Any, ...]) -> Any:
    """The executable, taking and returning the pytrees and axis names of `lowered`."""
    compiled = executable.compiled
    in_tree, out_tree = compiled.in_tree, lowered.out_tree
    if (executable.axis_names, in_tree, compiled.out_tree) == (axis_names, lowered.in_tree, out_tree):
        return compiled
    names = dict(zip(executable.axis_names, axis_names, strict=True))
    relabelled = functools.cache(lambda sharding: _renamed(sharding, names))

    def relabel(x: Any) -> Any:
        sharding = relabelled(x.sharding)
        return x if sharding == x.sharding else jax.device_put(x, sharding, may_alias=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        own_args, own_kwargs = in_tree.unflatten(jax.tree.leaves((args, kwargs)))
        return out_tree.unflatten(map(relabel, jax.tree.leaves(compiled(*own_args, **own_kwargs))))

    return call


def _renamed(sharding: Any, names: Mapping[Any, Any]) -> Any:
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.axis_names:
        return sharding

    def rename(axes: Any) -> Any:
        return jax.tree.map(lambda name: names.get(name, name), axes)

    mesh, spec = sharding.mesh, sharding.spec
    pending = {kind: set(rename(list(getattr(spec, kind)))) for kind in ("unreduced", "reduced")}
    return NamedSharding(
        Mesh(mesh.devices, rename(mesh.axis_names), axis_types=mesh.axis_types),
        spec.update(partitions=rename(spec.partitions), **pending),
        memory_kind=sharding.memory_kind,
    )
