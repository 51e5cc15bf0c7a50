"""Byte sizes and FLOP counts, as people write and read them."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

Size: TypeAlias = int | float | str

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}

_SIZE = re.compile(
    r"\s*((?:\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d\d?)?)\s*([a-z]*)\s*", re.IGNORECASE
)
_SIZE_FORMS = 'bytes (8_000_000 or 8e9) or a string with a unit ("2GiB", "1.5 GB", "512mib")'
_PERCENT = re.compile(r"\s*(\d{1,3}(?:\.\d{1,30})?)\s*%\s*")
_BUDGET_FORMS = (
    f'{_SIZE_FORMS}, a share of the unannotated step ("50%", or a float in (0, 1]), or "min" for the floor'
)


@dataclass(frozen=True)
class Share:
    """A budget given as a fraction of the unannotated step's memory."""

    fraction: float


# As little as any plan needs.
FLOOR = Share(0.0)


def parse_size(size: Size, *, what: str = "size") -> int:
    """A positive number of bytes. `what` names the argument in errors.

    >>> parse_size("1.5 KiB"), parse_size("2kb"), parse_size(8e9)
    (1536, 2000, 8000000000)
    """
    return _bytes(size, what, _SIZE_FORMS)


def parse_budget(budget: Size, *, what: str = "budget") -> int | Share:
    """Like `parse_size`, but a percentage or a float in (0, 1] is a share, and "min" is `FLOOR`.

    >>> parse_budget(0.5), parse_budget("25%"), parse_budget("1KiB")
    (Share(fraction=0.5), Share(fraction=0.25), 1024)
    """
    if isinstance(budget, str) and budget.strip().lower() == "min":
        return FLOOR
    if isinstance(budget, str) and (percent := _PERCENT.fullmatch(budget)):
        if not 0 < float(percent[1]) <= 100:
            raise ValueError(f"{what}={budget!r} is not above 0% and at most 100%. Give {_BUDGET_FORMS}.")
        return Share(float(percent[1]) / 100)
    whole = isinstance(budget, numbers.Integral)
    if isinstance(budget, numbers.Real) and not whole and 0 < float(budget) <= 1:
        return Share(float(budget))
    if whole and not isinstance(budget, bool) and budget == 1:
        raise ValueError(f"{what}=1 could mean one byte or the whole step (1.0). Give {_BUDGET_FORMS}.")
    return _bytes(budget, what, _BUDGET_FORMS)


def _bytes(size: object, what: str, forms: str) -> int:
    def message(problem: str) -> str:
        return f"{what}={size!r} {problem}. Give {forms}."

    if isinstance(size, str):
        if "," in size:
            raise ValueError(message("is ambiguous, since a comma may mark thousands or decimals"))
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(message("is not a positive number followed by a unit"))
        if (unit := _UNITS.get(match[2].lower())) is None:
            raise ValueError(message(f"has the unknown unit {match[2]!r}"))
        count = Fraction(match[1].replace("_", "")) * unit
    elif isinstance(size, bool):
        raise ValueError(message("is a bool"))
    elif isinstance(size, numbers.Real):
        if not math.isfinite(size):
            raise ValueError(message("is not finite"))
        count = Fraction(int(size) if isinstance(size, numbers.Integral) else float(size))
        unit = 1
    else:
        raise TypeError(message(f"is a {type(size).__name__}"))
    if count < 1:
        raise ValueError(message("is less than one byte"))
    if unit == 1 and count < 1024 and count.denominator != 1:
        raise ValueError(message("is not a whole number of bytes, so it may lack a unit"))
    return int(count)


def show_bytes(count: float, *, estimated: bool = False) -> str:
    """A size in binary units.

    >>> show_bytes(512), show_bytes(1536), show_bytes(200 * 2**20)
    ('512 B', '1.50 KiB', '200 MiB')
    >>> show_bytes(2**40, estimated=True)
    'an estimated 1.00 TiB'
    """
    return "an estimated " * estimated + _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def show_flops(count: float) -> str:
    """An operation count in decimal units.

    >>> show_flops(2.5e9)
    '2.50 GFLOP'
    """
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def _scaled(count: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while abs(count) >= step and power < len(units) - 1:
        count, power = count / step, power + 1
    decimals = 0 if power == 0 or abs(count) >= 100 else 1 if abs(count) >= 10 else 2
    return f"{count:.{decimals}f} {units[power]}"
