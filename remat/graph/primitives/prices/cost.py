"""The record that every formula returns, and the sizes that formulas read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from jax.extend.core import JaxprEqn

from remat._types import DType, Shape
from remat.compat.jaxprs import Atom, aval_of

NumberFormat: TypeAlias = Literal["int8", "float8", "half", "float32", "full_float32", "float64"]


@dataclass(frozen=True)
class Cost:
    """The work of an op or a program.

    Attributes:
        flops: All of its arithmetic, as a plain count.
        matmul_flops_by_format: The part of `flops` that is dense linear algebra, by the format it runs in.
        collective_bytes: What it receives from other devices.
        guessed: The primitives whose cost is only a fallback.

    >>> both = matmul_cost(600, "half") * 2 + Cost(50)
    >>> both.flops, both.matmul_flops, both.matmul_flops_by_format
    (1250, 1200, {'half': 1200})
    """

    flops: int = 0
    matmul_flops_by_format: Mapping[NumberFormat, int] = field(default_factory=dict, hash=False)
    collective_bytes: int = 0
    guessed: frozenset[str] = frozenset()

    @property
    def matmul_flops(self) -> int:
        return sum(self.matmul_flops_by_format.values())

    def __add__(self, other: Cost) -> Cost:
        ours, theirs = self.matmul_flops_by_format, other.matmul_flops_by_format
        if ours and theirs:
            ours = {**ours, **{key: ours.get(key, 0) + flops for key, flops in theirs.items()}}
        return Cost(
            self.flops + other.flops,
            ours or theirs,
            self.collective_bytes + other.collective_bytes,
            self.guessed | other.guessed,
        )

    def __mul__(self, times: int) -> Cost:
        by_format = {key: flops * times for key, flops in self.matmul_flops_by_format.items()}
        return Cost(self.flops * times, by_format, self.collective_bytes * times, self.guessed)


CostRule: TypeAlias = Callable[[JaxprEqn], Cost]
BodiesCostRule: TypeAlias = Callable[[JaxprEqn, Sequence[Cost]], Cost]


def matmul_cost(flops: int, number_format: NumberFormat) -> Cost:
    return Cost(flops, {number_format: flops})


def shape(atom: Atom) -> Shape:
    """The shape of an equation's operand or result. A token has that of a scalar."""
    return tuple(getattr(atom.aval, "shape", ()))


def dtype(atom: Atom) -> DType:
    found: DType = aval_of(atom).dtype
    return found


def elements(atoms: Iterable[Atom]) -> int:
    return sum(math.prod(shape(atom)) for atom in atoms)
