"""Checks on the counts and costs that users pass, which may be numbers, lists or any library's arrays."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from remat._units import Size, parse_size

Amounts: TypeAlias = float | Sequence[float]

# Stages times microbatches: 64 ranks with 8 chunks and 1,024 microbatches.
MAX_PAIRS = 2**19


def count(value: object, what: str) -> int:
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


def infer_chunks(ranks: int, *per_stage: Any) -> int:
    """The stages per rank that the first argument with an entry per stage implies, or else 1."""
    stages = next((len(value) for value in per_stage if _is_several(value)), ranks)
    if stages % ranks or not stages:
        raise ValueError(f"The costs are for {stages} stages, which {ranks} ranks cannot share equally.")
    return stages // ranks


def amounts(value: Amounts, length: int, what: str, per: str = "stage") -> tuple[float, ...]:
    """A number for each of `length` places, from one for all or one for each."""
    return tuple(_amount(each, name) for each, name in _spread(value, length, what, per))


def sizes(value: Size | Sequence[Size], length: int, what: str, per: str) -> tuple[float, ...]:
    """Like `amounts`, but entries may also be infinite, or strings such as "2GiB"."""

    def size(each: Size, name: str) -> float:
        if isinstance(each, str):
            return parse_size(each, what=name)
        return math.inf if each == math.inf else _amount(each, name)

    return tuple(size(each, name) for each, name in _spread(value, length, what, per))


def _spread(value: Any, length: int, what: str, per: str) -> list[tuple[Any, str]]:
    if not _is_several(value):
        return [(value, what)] * length
    if len(value) != length:
        raise ValueError(f"{what} has {len(value)} entries. Give one number, or {length}: one per {per}.")
    return [(each, f"{what}[{index}]") for index, each in enumerate(value)]


def _is_several(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or (
        isinstance(value, Sequence) and not isinstance(value, str | bytes)
    )


def _amount(value: Any, what: str) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{what}={value!r} is a {type(value).__name__}. Give a number from 0 up.")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{what}={value!r} is negative or not finite. Give a number from 0 up.")
    return number if isinstance(number, int) else float(number)
