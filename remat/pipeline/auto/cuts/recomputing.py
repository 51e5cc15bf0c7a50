"""What a stage would have to recompute to fit its device, so that the cuts can allow for it (as in AdaPipe).

Under 1F1B the first stage holds the most microbatches. So it recomputes the most, and should get the fewest
layers. The estimate is a fractional knapsack: elementwise results are free to drop, and a stage keeps as many
of its matmuls' results as fit, those that took the most FLOPs per byte first. The budget search makes the
real plans afterwards.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.core import JaxprEqn

from remat._types import PyTree
from remat.compat.jaxprs import aval_of, inner_jaxprs
from remat.graph.costs import eqn_cost
from remat.graph.ir import aval_bytes, is_inexact
from remat.graph.primitives import Kind, traits_of
from remat.pipeline.auto.cuts.balancing import Floats
from remat.pipeline.auto.cuts.chain import OpChain
from remat.pipeline.memory.accounts import bytes_per_device
from remat.pipeline.memory.residents import Residents

# In steps, for a stage that is over its limit by as much again. Any cut that fits is better.
_OVERFLOW_PRICE = 100


@dataclass(frozen=True)
class Room:
    """What each stage may hold, per device.

    Attributes:
        held: How many microbatches each holds at once.
        devices: How many devices share a stage's activations.
        moments: The optimizer's bytes per trained byte. None if the limit is on activations alone.
    """

    size_bytes: Sequence[float]
    held: Sequence[int]
    devices: int
    moments: float | None


class Recomputation:
    """The FLOPs that each stage would add. `weights` are the types of the chain's parameters."""

    def __init__(self, chain: OpChain, weights: Sequence[PyTree], room: Room) -> None:
        self._room, self._step_flops = room, chain.work_before()[-1]
        self._indices = np.array([place.before for place in chain.places])
        self._widths = np.array([place.width for place in chain.places]) / room.devices
        # Each table has two figures for every op of the chain.
        self._weights = np.zeros((2, len(chain.ops) + 1))
        for value, shape in zip(chain.params, weights, strict=True):
            if room.moments is None:
                break
            trained = [shape] * (value in chain.active and is_inexact(shape))
            own = Residents.of(
                [shape], trained, optimizer_bytes=int(room.moments * bytes_per_device(trained))
            )
            index = min(chain.first_need.get(value, 0), max(len(chain.ops) - 1, 0))
            self._weights[:, index] += own.during_bytes, own.closing_bytes
        by_density: dict[int, Floats] = defaultdict(lambda: np.zeros_like(self._weights))
        for index, op in enumerate(chain.ops):
            for size, flops in _products(op.eqn) if not chain.active.isdisjoint(op.outputs) else ():
                by_density[round(math.log2(flops / size))][:, index] += size / room.devices, flops
        self._products = [by_density[density] for density in sorted(by_density)]

    def __call__(self, stage: int, places: Sequence[int]) -> Floats:
        """For the stage that runs from each of `places` to each other."""

        def totals(table: Floats) -> Floats:
            before: Floats = (np.cumsum(table, 1) - table)[:, self._indices[places]]
            return before[:, None] - before[:, :, None]

        limit, held = self._room.size_bytes[stage], self._room.held[stage]
        during, closing = totals(self._weights)
        spare = limit - during - held * self._widths[places][:, None]
        flops: Floats = (
            _OVERFLOW_PRICE * self._step_flops * np.maximum(-spare, closing - limit).clip(0) / limit
        )
        for table in reversed(self._products):
            size, work = totals(table)
            flops += work * (1 - (spare / np.maximum(held * size, 1)).clip(0, 1))
            spare -= held * size
        return flops


def _products(eqn: JaxprEqn, trips: int = 1) -> Iterator[tuple[int, int]]:
    """The bytes and the FLOPs of each matmul's results, over all trips of the scans round it."""
    if traits_of(eqn).kind & Kind.MATMUL:
        size, flops = sum(aval_bytes(aval_of(var)) for var in eqn.outvars), eqn_cost(eqn).flops
        yield from [(trips * size, trips * flops)] * bool(trips * size * flops)
    for body in inner_jaxprs(eqn):
        for inner in body.eqns:
            yield from _products(inner, trips * eqn.params.get("length", 1))
