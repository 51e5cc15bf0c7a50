"""Checks on the counts and costs that users pass."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Amounts: TypeAlias = float | Iterable[float]

# Stages times microbatches. At this size a schedule takes about half a GiB.
MAX_PAIRS = 2**20


def count(value: Any, what: str) -> int:
    """`value` as a whole number from 1 up."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what}={value!r} is a {type(value).__name__}. Give a whole number from 1 up.")
    if value < 1:
        raise ValueError(f"{what}={value} is too small. Give a whole number from 1 up.")
    return int(value)


def check_size(stages: int, microbatches: int) -> None:
    if stages * microbatches > MAX_PAIRS:
        raise ValueError(
            f"{stages:,} stages with {microbatches:,} microbatches is too large: "
            f"stages times microbatches may be at most {MAX_PAIRS:,}."
        )


def amounts(value: Amounts, length: int, what: str, per: str = "stage") -> tuple[float, ...]:
    """One number for each of `length` places, from one for all or one for each."""
    if not is_several(value):
        return (_amount(value, what),) * length
    values = tuple(value)  # type: ignore[arg-type]
    if len(values) != length:
        raise ValueError(f"{what} has {len(values)} entries. Give one number, or {length}: one per {per}.")
    return tuple(_amount(each, f"{what}[{index}]") for index, each in enumerate(values))


def is_several(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def _amount(value: Any, what: str) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{what}={value!r} is a {type(value).__name__}. Give a number from 0 up.")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{what}={value!r} is negative or not finite. Give a number from 0 up.")
    return number if isinstance(number, int) else float(number)
