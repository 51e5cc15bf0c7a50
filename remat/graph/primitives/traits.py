"""What can be known of a primitive. Each default is the safe answer for one that is unknown."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from jax.extend.core import JaxprEqn

from remat.compat.bodies import Body
from remat.compat.effects import Effect
from remat.graph.primitives.axis_maps import AxisRule
from remat.graph.primitives.folds import Fold
from remat.graph.primitives.linear import LinearRule, never
from remat.graph.primitives.prices.cost import BodiesCostRule, CostRule


class Kind(enum.Flag):
    """What sort of work an op does. It may be of several kinds."""

    OPAQUE = 0

    # How the compiler runs it.
    ALIAS = enum.auto()  # The result is the operand's own buffer.
    MOVE = enum.auto()  # It moves or generates entries without arithmetic, and fuses into its readers.
    ARITHMETIC = enum.auto()
    TRANSCENDENTAL = enum.auto()  # Elementwise, but too costly to repeat in each reader.
    RANDOM_BITS = enum.auto()  # As is hashing keys and counters.
    SAMPLER = enum.auto()  # It has a loop for each entry: rejection sampling or a series.
    REDUCTION = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    MATMUL = enum.auto()  # Convolutions too.
    COLLECTIVE = enum.auto()
    PALLAS = enum.auto()

    # What it does to its entries.
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()  # An alias, or a transpose, which usually folds into the matmul that reads it.
    REARRANGING = enum.auto()  # The result has the operand's entries, each once.
    LAYOUT = enum.auto()  # The strides alone say where each entry of the result comes from.
    RANDOM = enum.auto()  # It takes or gives keys, or draws.
    VOTE = enum.auto()  # It reduces over a `vmap`, so that a loop or a check runs while any row needs it.

    # What it does with its bodies.
    CALL = enum.auto()  # It runs one of them once.
    CUSTOM_RULE = enum.auto()  # And has a derivative of its own.
    LOOP = enum.auto()

    FUSIBLE = ALIAS | MOVE | ARITHMETIC | TRANSCENDENTAL


class Derivative(enum.Enum):
    """What the derivative of an op reads, beyond what its linearity says."""

    UNKNOWN = enum.auto()
    ZERO = enum.auto()
    READS_OPERANDS = enum.auto()  # And not the result, as that of `exp` does.
    COMPARES_RESULT = enum.auto()  # It tests the operands for equality with the result.


# The rules in `graph/axes/rules`, for ops that an axis map cannot describe in full.
SplitRule: TypeAlias = Literal[
    "bits", "checkpoint", "cond", "convolution", "custom_jvp", "custom_vjp", "expansion", "exponents",
    "gather", "iota", "kernel", "keys", "linear_solve", "pad", "reshape", "scan", "scatter", "slice", "tile",
    "while",
]  # fmt: skip


@dataclass(frozen=True)
class Traits:
    """One entry of the table.

    Attributes:
        cost: Its work. With none, and no bodies, it gets a high guess that plans and reports mention.
        cost_of_bodies: Its work, from that of each jaxpr that it holds. With neither, those are added.
        linear: The operands in which it is linear.
        axes: The axes along which it keeps entries apart.
        split: A rule that takes the place of `axes`, or builds on it. With neither, it is never tiled.
        shape_param: The parameter that spells out the result's shape, which a tile must change.
        fixed_size: Whether its equation holds its operands' types, so that it cannot run on a tile.
        merge: For a reduction but a sum, how its results for parts of an axis make that for the whole.
        effect: What it does beyond its results, whether JAX declares that or not.
        bodies: The jaxprs that it runs, and how its operands and results reach them.
        fold: Its value in NumPy, if index arithmetic needs that.
    """

    kind: Kind = Kind.OPAQUE
    cost: CostRule | None = None
    cost_of_bodies: BodiesCostRule | None = None
    linear: LinearRule = never
    derivative: Derivative = Derivative.UNKNOWN
    axes: AxisRule | None = None
    split: SplitRule | None = None
    shape_param: str | None = None
    fixed_size: bool = False
    merge: str | None = None
    effect: Effect = Effect.NONE
    bodies: Callable[[JaxprEqn], list[Body]] | None = None
    fold: Fold | None = None
