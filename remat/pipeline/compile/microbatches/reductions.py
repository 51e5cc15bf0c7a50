"""What the user says about a loss, and the check that its result has that form."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from remat._types import Array, Function, PyTree
from remat.pipeline.devices import is_auto
from remat.trees.marks import is_array

_KINDS = (None, "mean", "sum", "weighted")


@dataclass(frozen=True)
class Reduction:
    """A loss and the options that go with it, as `Pipeline` describes them. `kind` is its `reduction`."""

    loss_fn: Function
    kind: str | None
    has_aux: bool
    exact: bool
    assume_independent: bool

    def __post_init__(self) -> None:
        if not callable(self.loss_fn):
            raise TypeError(
                f"loss_fn is a {type(self.loss_fn).__name__}. Give a function loss_fn(y, labels)."
            )
        if not isinstance(self.kind, str | None) or self.kind not in _KINDS:
            raise ValueError(
                f'reduction={self.kind!r} is unknown. Leave it out, or give "mean", "sum" or "weighted".'
            )
        for name in ("exact", "assume_independent"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, but it is {flag!r}.")

    def check_count(self, microbatches: int | str) -> None:
        if is_auto(microbatches) and not self.exact:
            raise ValueError(
                'With exact=False the number of microbatches changes the result, so it cannot be "auto".'
            )

    @property
    def terms(self) -> int:
        """Microbatches that stand alone keep a sum and its weight apart. Otherwise there is just the loss."""
        return 2 if self.kind == "weighted" and not self.exact else 1

    def unpack(self, result: PyTree) -> tuple[list[Array], PyTree]:
        """The terms and the metrics in what the loss returned."""
        loss, aux = _pair(result, "has_aux=True", "(loss, metrics)") if self.has_aux else (result, None)
        aux = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, numbers.Number) else leaf, aux)
        if self.kind != "weighted":
            return [_scalar(loss, "loss")], aux
        total, weight = _pair(loss, 'reduction="weighted"', "(sum, weight)")
        terms = [_scalar(total, "sum"), _scalar(weight, "weight")]
        return [weighted_mean(*terms)] if self.exact else terms, aux


def weighted_mean(total: Array, weight: Array) -> Array:
    return total / jnp.where(weight == 0, 1, weight)


def widened(term: Array) -> Array:
    return term.astype(jnp.promote_types(term.dtype, jnp.float32))


def _pair(result: PyTree, option: str, form: str) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"With {option}, loss_fn must return {form}, but it gave {_outline(result)}.")
    return result[0], result[1]


def _scalar(value: PyTree, what: str) -> Array:
    if not (is_array(value) or isinstance(value, numbers.Real)) or jnp.ndim(value):
        raise TypeError(
            f"The {what} that loss_fn returns must be a scalar, but it is {_outline(value)}. Reduce it over "
            'the examples; for metrics pass has_aux=True, and for (sum, weight) pass reduction="weighted".'
        )
    return widened(jnp.asarray(value))


def _outline(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}" if is_array(leaf) else leaf, tree)
