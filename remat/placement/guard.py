"""The compile guard: `jax.jit`, compiling once per physical layout.

`jax.jit` compiles again for arguments that differ only in labels: the names of a mesh's axes, or whether an
array is committed to the device that it is on. We keep two caches. A call's signature (`signature.py`) is
cheap to find and includes the labels. A program's identity (`identity.py`) takes a lowering and omits them:

    f(x on mesh ["a"])     new signature, new identity: lower and compile
    f(x on mesh ["b"])     new signature, known identity: lower, then relabel that executable's results
    f(x on mesh ["b"])     known signature: run
"""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from remat._types import Aval, Function, PyTree
from remat.compat.dispatch import runs_executables, trace_context
from remat.placement.identity import ProgramIdentity, identify
from remat.placement.signature import Arguments, Leaves, StaticArguments, Streak, context
from remat.trees.callables import is_importable


class CacheInfo(NamedTuple):
    """Calls served from the cache, calls that were lowered, executables built, and the cache's size."""

    hits: int
    misses: int
    compiles: int
    currsize: int
    maxsize: int


@dataclass(frozen=True, eq=False)
class _Executable:
    compiled: jax.stages.Compiled
    identity: ProgramIdentity


@dataclass(eq=False)
class _CacheEntry:
    """How to serve one call signature. Holding the executable is what keeps it in the cache."""

    call: Function | None = None  # takes the arguments that are not static
    executable: _Executable | None = None
    jitted: Function | None = None  # a `jax.jit` with the executable, if compiled for this signature


class Guarded:
    """A function wrapped by `remat.jit`."""

    def __init__(self, fun: Function, max_size: int, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, fun, updated=())
        static: dict[str, Any] = {key: options.get(key) for key in ("static_argnums", "static_argnames")}
        self._jitted: Any = jax.jit(fun, **options)
        # As for `jax.jit`. What is compiled from these is the caller's, and is not counted.
        self.lower, self.trace = self._jitted.lower, self._jitted.trace
        self.eval_shape = self._jitted.eval_shape
        self._body: Any = jax.jit(fun, **static, inline=True)  # one trace for all entries with equal types
        self._fun, self._options = fun, options
        self._static = StaticArguments.of(fun, *static.values())
        self._entry = functools.lru_cache(max_size)(lambda *signature: _CacheEntry())
        self._executables: weakref.WeakValueDictionary[Hashable, _Executable] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self._max_size = max_size
        self._compiles = self._shortcuts = 0
        self._streak = Streak()

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if not runs_executables():
            return self._jitted(*args, **kwargs)
        if served := self._streak.attempt(args, kwargs):
            self._shortcuts += 1
            return served[0]
        return self._look_up_and_call(args, kwargs)

    def _look_up_and_call(self, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> PyTree:
        try:
            static, dynamic = self._static.split(args, kwargs)
            leaves, tree = jax.tree.flatten(dynamic)
            entry = self._entry(context(), static, tree, Leaves(leaves))
        except (TypeError, ValueError, OverflowError):
            return self._jitted(*args, **kwargs)  # a bad argument, which jax.jit's own error names
        call = entry.call or self._fill(entry, (args, kwargs), leaves)
        result = call(*dynamic[0], **dynamic[1]) if entry.jitted is None else entry.jitted(*args, **kwargs)
        self._streak.note(entry.jitted)
        return result

    def _fill(self, entry: _CacheEntry, arguments: Arguments, leaves: list[PyTree]) -> Function:
        with self._lock:
            if entry.call is None:
                # JAX's caches live as long as the function that they traced, so each signature has its own.
                jitted = jax.jit(_forwarding_to(self._body), **self._options)
                traced = jitted.trace(*arguments[0], **arguments[1])
                lowered = traced.lower()
                identity = identify(traced, lowered.as_text(), leaves, self._settings(), self._options)
                if (executable := self._executables.get(identity.key)) is None:
                    executable = self._executables[identity.key] = _Executable(lowered.compile(), identity)
                    self._compiles += 1
                    entry.jitted = None if identity.opaque else jitted  # a callback may need to trace
                entry.executable, entry.call = executable, _adapted(executable, lowered, identity)
            return entry.call

    def _settings(self) -> list[Hashable]:
        """What may name an axis or change the compilation."""
        asked = jax.tree.leaves([self._options.get(key) for key in ("in_shardings", "out_shardings")])
        mesh = jax.sharding.get_mesh()  # It replaces the trace context, which would hold its names.
        return [*asked, trace_context() if mesh.empty else mesh]

    def __get__(self, instance: PyTree, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[PyTree, ...]:
        """A decorator's result is saved by name, as a function is. Any other starts with an empty cache."""
        parts = self._fun, self._max_size, self._options
        return vars(self)["__qualname__"] if is_importable(self) else (Guarded, parts)

    def cache_info(self) -> CacheInfo:
        hits, misses, _, size = self._entry.cache_info()
        return CacheInfo(hits + self._shortcuts, misses, self._compiles, size, self._max_size)

    def clear_cache(self) -> None:
        """Drop every trace and executable, and reset the counts."""
        with self._lock:
            self._entry.cache_clear()
            self._executables.clear()
            self._jitted.clear_cache()
            self._body.clear_cache()
            self._compiles = self._shortcuts = 0
            self._streak = Streak()


@overload
def jit(fun: Function, /, *, max_size: int = ..., **options: Any) -> Guarded: ...
@overload
def jit(*, max_size: int = ..., **options: Any) -> Callable[[Function], Guarded]: ...
def jit(
    fun: Function | None = None, /, *, max_size: int = 128, **options: Any
) -> Guarded | Callable[[Function], Guarded]:
    """`jax.jit` that compiles once per physical layout, whatever the mesh's axes are called.

    New names trace and lower `fun` again, and reuse an executable only if the program is the same once
    names are erased. Results come back on the caller's mesh, without a copy. NumPy, JAX and committed arrays
    on one device share an executable too. `options` are `jax.jit`'s, and the `max_size` most recent call
    signatures are kept. Under an outer transformation, which does its own compiling, this is plain `jax.jit`.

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


def _forwarding_to(fun: Function) -> Function:
    return functools.wraps(fun, updated=())(lambda *args, **kwargs: fun(*args, **kwargs))


def _adapted(executable: _Executable, lowered: jax.stages.Lowered, wanted: ProgramIdentity) -> Function:
    """The executable, taking and returning the pytrees and the labels of `lowered`."""
    compiled, own = executable.compiled, executable.identity
    if (own, compiled.in_tree, compiled.out_tree) == (wanted, lowered.in_tree, lowered.out_tree):
        return compiled
    out_tree = lowered.out_tree  # `call` must not keep the lowering alive
    names = dict(zip(own.axis_names, wanted.axis_names, strict=True))
    relabelled = functools.cache(lambda sharding: _renamed(sharding, names))

    def relabel(x: PyTree) -> PyTree:
        if not isinstance(x, jax.Array):  # a float0 array is NumPy's
            return x
        sharding = relabelled(x.sharding)
        is_ready = sharding == x.sharding and own.commits_results == wanted.commits_results
        return x if is_ready else jax.device_put(x, sharding, may_alias=True)

    frees = own.commits_results and not wanted.commits_results

    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        own_args, own_kwargs = jax.tree.unflatten(compiled.in_tree, jax.tree.leaves((args, kwargs)))
        results = jax.tree.leaves(compiled(*own_args, **own_kwargs))
        if frees:
            results = _freeing(jax.default_device.value, *map(jax.typeof, results))(results)
        return jax.tree.unflatten(out_tree, results if frees else map(relabel, results))

    return call


@functools.lru_cache(maxsize=64)
def _freeing(default_device: Hashable, *avals: Aval) -> jax.stages.Compiled:
    """Gives committed arrays back free to move, in the same buffers.

    No call of JAX's does that. But a program that was compiled for free arrays takes committed ones too.
    """
    return jax.jit(lambda arrays: arrays, donate_argnums=0).lower(list(avals)).compile()


def _renamed(sharding: Sharding, names: Mapping[Hashable, Hashable]) -> Sharding:
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.axis_names:
        return sharding

    def rename(axes: PyTree) -> PyTree:
        return jax.tree.map(lambda name: names.get(name, name), axes)

    mesh, spec = sharding.mesh, sharding.spec
    pending = {kind: set(rename(list(getattr(spec, kind)))) for kind in ("unreduced", "reduced")}
    return NamedSharding(
        Mesh(mesh.devices, rename(mesh.axis_names), axis_types=mesh.axis_types),
        spec.update(partitions=rename(spec.partitions), **pending),
        memory_kind=sharding.memory_kind,
    )
