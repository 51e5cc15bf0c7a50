"""The ways to make a region."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

import jax
from jax.ad_checkpoint import checkpoint_name

from remat._types import Function, PyTree
from remat.regions.modules import checkpointed_class, checkpointed_module, is_module_class
from remat.regions.policy import PolicyLike, as_policy
from remat.regions.running import Region
from remat.regions.sequences import Feed, layers_of
from remat.regions.wrapping import wrapping
from remat.trees.callables import as_tree
from remat.trees.copies import map_arrays

F = TypeVar("F", bound=Function)
P = ParamSpec("P")
T = TypeVar("T")

# The options of PyTorch's `checkpoint` and Paddle's `recompute`, and what to do instead.
_FOREIGN = {
    **dict.fromkeys(
        ("use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop"),
        "Leave it out: both passes come from one trace.",
    ),
    "context_fn": "Use remat.checkpoint(fun, policy=policies.selective(policy_fn)).",
    "offload_indices": "Inside fun, label the argument with x = remat.name(x, 'x'), and use "
    "remat.checkpoint(fun, policy=policies.offload_names('x')).",
}


class _RegionOptions(TypedDict, total=False):
    policy: PolicyLike | None
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]
    prevent_cse: bool | tuple[PyTree, ...]


def _naming_the_fix(wrap: F) -> F:
    """For those who call `checkpoint` as they would PyTorch's, where Python's own error would not help."""

    @functools.wraps(wrap)
    def checked(*args: object, **options: object) -> PyTree:
        if args[1:] or options.keys() - {"fun", *_RegionOptions.__annotations__}:
            raise TypeError(
                "checkpoint(fun) wraps fun, and its options are policy, static_argnums, static_argnames and "
                "prevent_cse, by keyword. To call fun as in PyTorch, write remat.recompute(fun, *args)."
                + _advice(options)
            )
        return wrap(*args, **options)

    return cast(F, checked)


@overload
def checkpoint(fun: F, **options: Unpack[_RegionOptions]) -> F: ...
@overload
def checkpoint(fun: None = None, **options: Unpack[_RegionOptions]) -> Callable[[F], F]: ...
@_naming_the_fix
def checkpoint(
    fun: Function | None = None,
    *,
    policy: PolicyLike | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    prevent_cse: bool | tuple[PyTree, ...] = True,
) -> Function:
    """Make `fun` a region: its gradient keeps its arguments, and runs it again for everything else.

    The cost is one more forward pass of `fun`, less what `policy` keeps. Leaves that are not arrays
    are static, and `static_argnums` and `static_argnames` make whole arguments so. A Flax or Equinox
    module, or its class, comes back as one. `prevent_cse=False` is a little faster inside a scan, and
    anywhere else lets the compiler undo the saving.

    >>> @checkpoint
    ... def layer(x, *, scale):
    ...     return jax.numpy.sin(x) * scale
    >>> jax.grad(layer)(0.0, scale=2)
    Array(2., dtype=float32, weak_type=True)
    """
    # JAX takes a flag for each argument. To protect all where any asks for it changes no result.
    flags = jax.tree.leaves(prevent_cse, lambda flag: flag is None)
    if not all(isinstance(flag, bool) for flag in flags):
        raise TypeError(f"prevent_cse must be True or False, or a tuple of those, but it is {prevent_cse!r}.")
    numbers = _several(static_argnums, int, "static_argnums")
    names = _several(static_argnames, str, "static_argnames")
    wrap = functools.partial(_wrap, Region(as_policy(policy), numbers, names, any(flags)))
    return wrap if fun is None else wrap(fun)


def recompute(fun: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fun` as a region. Every keyword goes to `fun`.

    >>> recompute(jax.numpy.clip, jax.numpy.arange(3), max=1)
    Array([0, 1, 1], dtype=int32)
    """
    _require_callable(fun)
    try:
        result: T = Region()(fun, *args, **kwargs)
    except TypeError as error:
        if advice := _advice(key for key in kwargs if f"unexpected keyword argument '{key}'" in str(error)):
            raise TypeError(f"recompute gives every keyword to fun.{advice}") from error
        raise
    return result


def checkpoint_sequential(
    functions: Iterable[Function], segments: int, x: PyTree, *, policy: PolicyLike | None = None
) -> PyTree:
    """Apply `functions` to `x` in turn, as `segments` runs of equal length, each a region but the last.

    The last also takes the remainder. Its backward pass comes first, so replaying it would save nothing.
    About the square root of the number of functions keeps the least. `functions` may also be a
    `Sequential` of Flax or Equinox, and the result is then that of calling it.

    >>> checkpoint_sequential([lambda x: 2 * x] * 7, 3, jax.numpy.ones(1))
    Array([128.], dtype=float32)
    """
    functions, feeds = layers_of(functions)
    for function in functions:
        _require_callable(function)
    if not 1 <= operator.index(segments) <= len(functions):
        raise ValueError(f"segments must be from 1 to the {len(functions)} functions, but it is {segments}.")
    length = len(functions) // segments
    starts = range(0, length * segments, length)
    region = Region(as_policy(policy))
    for start, stop in itertools.pairwise(starts):
        x = region(_segment, [as_tree(function) for function in functions[start:stop]], x, feeds[start:stop])
    return _segment(functions[starts[-1] :], x, feeds[starts[-1] :])


def name(tree: T, label: str) -> T:
    """Label the arrays in `tree`, for policies such as `save_names`. It does nothing at run time.

    >>> name(jax.numpy.ones(1), "hidden")
    Array([1.], dtype=float32)
    """
    if not isinstance(label, str):
        raise TypeError(
            f"A label must be a string, but this is a {type(label).__name__}. Call name(tree, label)."
        )
    labelled: T = map_arrays(lambda x: checkpoint_name(x, label) if isinstance(x, jax.Array) else x, tree)
    return labelled


def _wrap(region: Region, fun: PyTree) -> PyTree:
    if isinstance(fun, staticmethod | classmethod):
        return type(fun)(_wrap(region, fun.__func__))
    _require_callable(fun)
    if is_module_class(fun):
        return checkpointed_class(fun, region)
    if is_module_class(type(fun)):
        return checkpointed_module(fun, region)
    return wrapping(fun, region)


def _advice(keywords: Iterable[str]) -> str:
    return "".join(f" There is no option {key}. {_FOREIGN[key]}" for key in keywords if key in _FOREIGN)


def _segment(functions: Sequence[Function], x: PyTree, feeds: Sequence[Feed]) -> PyTree:
    for function, feed in zip(functions, feeds, strict=True):
        x = feed(function, x)
    return x


def _require_callable(fun: object) -> None:
    if not callable(fun):
        raise TypeError(f"A region needs a callable, but this is {fun!r}. Options go by keyword, as policy=.")


def _several(given: object, kind: type[T], option: str) -> tuple[T, ...]:
    items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(item, kind) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{option} must be one {kind.__name__} or several, but it is {given!r}.")
    return items
