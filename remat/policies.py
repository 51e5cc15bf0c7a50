"""What a region keeps for the backward pass. It recomputes the rest.

Policies are frozen values. `a | b` keeps what either keeps, `a & b` what both keep, and `~a` what
`a` does not. A function from `jax.checkpoint_policies` can take the place of any of them.

>>> (save_dots & recompute_names("scores")) | offload_names("hidden")
(save_dots & recompute_names('scores')) | offload_names('hidden')
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jax.extend.core import Primitive

from remat._units import Size, parse_size, show_bytes
from remat.graph.ir import aval_bytes
from remat.graph.primitives import Kind, names_of
from remat.regions.policy import SAVE_EVERYTHING, SAVE_NOTHING, Fate, Policy, Site, Verdict
from remat.regions.selective import Selective

__all__ = [
    "Policy",
    "offload_names",
    "recompute_names",
    "save_dots",
    "save_everything",
    "save_names",
    "save_nothing",
    "save_smaller_than",
    "selective",
]


@dataclass(frozen=True, repr=False)
class _Ops(Policy):
    names: frozenset[str]
    text: str | None = None  # For a policy of ours. Without it, the names are the user's.

    def verdict(self, site: Site) -> Verdict:
        return Verdict.save_if(site.op.primitive.name in self.names)

    def op_names(self) -> tuple[str, ...]:
        return () if self.text else tuple(self.names)

    def __repr__(self) -> str:
        return self.text or f"selective({sorted(self.names)})"


@dataclass(frozen=True, repr=False)
class _ByLabel(Policy):
    names: frozenset[str]
    fate: Fate

    def verdict(self, site: Site) -> Verdict:
        if self.fate is Fate.RECOMPUTE:
            return Verdict(Fate.RECOMPUTE if self.names & site.copy_labels else Fate.USUAL)
        if self.names & site.labels:
            return Verdict(self.fate, must=self.fate is Fate.OFFLOAD)
        return Verdict(Fate.RECOMPUTE)

    def labels(self) -> tuple[str, ...]:
        return tuple(sorted(self.names))

    def __invert__(self) -> Policy:
        if self.fate is Fate.OFFLOAD:
            return super().__invert__()
        return _ByLabel(self.names, Fate.SAVE if self.fate is Fate.RECOMPUTE else Fate.RECOMPUTE)

    def __repr__(self) -> str:
        return f"{self.fate.name.lower()}_names({', '.join(map(repr, self.labels()))})"


@dataclass(frozen=True, repr=False)
class _Smaller(Policy):
    size_bytes: int

    def verdict(self, site: Site) -> Verdict:
        return Verdict.save_if(aval_bytes(site.aval) < self.size_bytes)

    def __repr__(self) -> str:
        return f"save_smaller_than({show_bytes(self.size_bytes)!r})"


save_nothing: Policy = SAVE_NOTHING
"""Keep only the region's arguments. The default."""

save_everything: Policy = SAVE_EVERYTHING
"""Recompute nothing, as if there were no region."""

save_dots: Policy = _Ops(names_of(Kind.MATMUL) | {"scaled_matmul_wrapper"}, "save_dots")
"""Keep the results of matrix products and convolutions, so that only cheap ops run again."""


def save_names(*labels: str) -> Policy:
    """Keep the values that `remat.name` gave one of `labels`. The ops that made them run once."""
    return _ByLabel(_checked(labels), Fate.SAVE)


def recompute_names(*labels: str) -> Policy:
    """Keep everything but the values that `remat.name` gave one of `labels`.

    What would be kept only in the place of one is dropped too, back to the nearest matrix product.
    """
    return _ByLabel(_checked(labels), Fate.RECOMPUTE)


def offload_names(*labels: str) -> Policy:
    """Keep the values with one of `labels` in host memory, at the cost of a transfer each way."""
    return _ByLabel(_checked(labels), Fate.OFFLOAD)


def save_smaller_than(size: Size) -> Policy:
    """Keep each value of fewer than `size` bytes, such as `4096` or `"1MiB"`."""
    return _Smaller(parse_size(size))


def selective(policy_fn_or_ops: Callable[..., object] | Iterable[Primitive | str]) -> Policy:
    """Decide op by op, as PyTorch's selective checkpointing does.

    `policy_fn(ctx, op, *args, **params)` gets a `SelectiveCheckpointContext`, the primitive, and its
    operands and parameters. It returns a `CheckpointPolicy`, or a bool that says whether to save.
    A list of primitives, or of their names, saves those.

    >>> import jax
    >>> selective([jax.lax.exp_p, "dot_general"])
    selective(['dot_general', 'exp'])
    """
    if callable(policy_fn_or_ops):
        return Selective(policy_fn_or_ops)
    if isinstance(policy_fn_or_ops, str) or not isinstance(policy_fn_or_ops, Iterable):
        raise TypeError(f"selective takes a function or a list of primitives, but got {policy_fn_or_ops!r}.")
    return _Ops(frozenset(map(_op_name, policy_fn_or_ops)))


def _op_name(op: Primitive | str) -> str:
    if not isinstance(op, Primitive | str):
        raise TypeError(f"An op is a primitive such as jax.lax.dot_general_p, or its name, but got {op!r}.")
    return op if isinstance(op, str) else op.name


def _checked(labels: tuple[str, ...]) -> frozenset[str]:
    for label in labels:
        if not isinstance(label, str):
            raise TypeError(f"A label must be a string, but got {label!r}. Pass each as its own argument.")
    return frozenset(labels)
