"""Reading the cotangents and the scalers that callers pass."""

from __future__ import annotations

import numbers
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jax.typing import ArrayLike

from remat._types import Array, Function, PyTree
from remat.trees.marks import is_array, is_frozen, thaw
from remat.trees.ties import KeyPath


class _HasScale(Protocol):
    @property
    def scale(self) -> ArrayLike | Function: ...


Scaler: TypeAlias = ArrayLike | _HasScale | None


def is_entry(node: PyTree) -> bool:
    """Whether `node` is one entry of a flat tuple of gradients, although JAX does not see it as a leaf."""
    return node is None or is_frozen(node)


def scale_of(scaler: Scaler, what: str) -> Array | np.ndarray:
    """The factor that `scaler` stands for, as an array, so that a new factor needs no new program."""
    scale: Any = 1 if scaler is None else getattr(scaler, "scale", scaler)
    if callable(scale) and scale is not scaler:
        scale = scale(jnp.ones(()))
    is_number = isinstance(scale, numbers.Real) and not isinstance(scale, bool)
    if not is_number and not (is_array(scale) and scale.size == 1):
        raise TypeError(
            f"{what}={scaler!r} gives no factor. Give a number, or an object whose `scale` is a number "
            "or a method that returns its argument scaled."
        )
    return scale.reshape(()) if isinstance(scale, jax.Array) else np.asarray(scale, float).reshape(())


def checked_scale(scaler: Scaler) -> float | None:
    """The number that a pipeline's `loss_scale` stands for. One that is on a device is waited for."""
    if scaler is None:
        return None
    scale = float(scale_of(scaler, "loss_scale"))
    with np.errstate(over="ignore"):
        held = np.asarray(scale, jax.dtypes.canonicalize_dtype(float))
    if held == 0 or not np.isfinite(held):
        raise ValueError(
            f"loss_scale is {scale}, but the gradients are multiplied and then divided by it, so it must be "
            f"finite and not 0 in {held.dtype}. Give a scale such as 2**15, and a dynamic one a lower bound."
        )
    return scale


def cotangents_for(outputs: PyTree, given: PyTree, owner: str) -> list[Array | None]:
    """One cotangent, or None for zero, per array of `outputs`. `given` has their structure or is flat."""
    entries = jax.tree.leaves_with_path(outputs, is_leaf=is_entry)
    cotangents = []
    for (path, output), cotangent in zip(entries, _per_entry(outputs, given, owner), strict=True):
        if not is_array(output := thaw(output)):
            continue
        if cotangent is not None:
            cotangent = np.asarray(cotangent) if isinstance(cotangent, numbers.Number) else thaw(cotangent)
            if not is_array(cotangent) or cotangent.shape != output.shape:
                found = f"has shape {cotangent.shape}" if is_array(cotangent) else f"is {cotangent!r}"
                raise ValueError(
                    f"{owner}: output{keystr(path)} has shape {output.shape}, but its cotangent in "
                    f"output_grad {found}. Give an array of the output's shape, or None for zero."
                )
        cotangents.append(None if getattr(cotangent, "dtype", None) == jax.dtypes.float0 else cotangent)
    return cotangents


def _per_entry(outputs: PyTree, given: PyTree, owner: str) -> list[PyTree]:
    expected = [path for path, _ in jax.tree.leaves_with_path(outputs, is_leaf=is_entry)]
    found = dict(jax.tree.leaves_with_path(given, is_leaf=is_entry))
    is_flat = type(given) in (tuple, list) and all(len(path) == 1 for path in found)
    if len(found) == len(expected) and (is_flat or () in found):
        return list(found.values())
    zeros = [path for path, cotangent in found.items() if cotangent is None]  # Each may be a whole subtree.
    missing = [p for p in expected if p not in found and not any(_within(p, zero) for zero in zeros)]
    extra = [
        p for p in found if p not in expected and not (p in zeros and any(_within(e, p) for e in expected))
    ]
    if missing or extra:
        problems = [f"nothing for output{keystr(path)}" for path in missing[:1]]
        problems += [f"output_grad{keystr(path)}, which matches no output" for path in extra[:1]]
        raise ValueError(
            f"{owner}: output_grad does not have the output's structure. It has {', and '.join(problems)}. "
            f"Give that structure, or a flat tuple of {len(expected)}, with None for zero."
        )
    return [found.get(path) for path in expected]


def _within(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix
