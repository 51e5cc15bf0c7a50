"""The two outcomes of following an axis through some ops: they separate, or one of them mixes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from remat._types import Array
from remat.graph.axes.cuts import Cut, Split, Tile
from remat.graph.ir import Env, Op, Value, run


@dataclass(frozen=True)
class Mixing:
    """Why an axis does not separate. `reason` is a predicate whose subject is `op`."""

    op: Op
    reason: str


@dataclass(frozen=True, eq=False)
class Separation:
    """A proof that ops can run tile by tile.

    An op that is not in `splits` gives the same result for every tile, unless it is in `after`: those read
    the `sums`, so they can run only once all tiles are added. A value not in `cuts` or `sums` is whole.
    """

    splits: Mapping[Op, Split]
    cuts: Mapping[Value, Cut]
    sums: tuple[Value, ...]
    after: tuple[Op, ...]

    def run(self, ops: Iterable[Op], env: Env, tile: Tile) -> None:
        """Evaluate `ops` on one tile. In `env`, a cut value is its tile, and a sum is this tile's term."""

        def apply(op: Op, operands: list[Array]) -> Sequence[Array]:
            if (split := self.splits.get(op)) is None:
                return op.bind(*operands)
            pairs = zip(op.inputs, split.inputs, strict=True)
            return split.apply(tile, [self.read(env, value, cut, tile) for value, cut in pairs])

        run(ops, env, apply)

    def read(self, env: Env, value: Value, cut: Cut | None, tile: Tile) -> Array:
        """A value as a reader wants it: a whole one is sliced if need be."""
        assert self.cuts.get(value, cut) == cut
        return cut.take(env[value], tile) if cut and value not in self.cuts else env[value]

    def sliced_wholes(self) -> dict[Value, Cut]:
        """The whole values of which each tile reads its own part, such as random bits."""
        return {
            value: cut
            for op, split in self.splits.items()
            for value, cut in zip(op.inputs, split.inputs, strict=True)
            if cut and value not in self.cuts
        }

    def rows(self, op: Op) -> list[range]:
        """The rows that exist in each cut input and output of a split op. The last is the narrowest."""
        split = self.splits[op]
        ports = zip(split.ports, op.shapes, strict=True)
        return [cut.rows(shape) for cut, shape in ports if isinstance(cut, Cut)]

    def narrowing_op(self) -> Op | None:
        """An op that drops some rows, as `x[1:]` does."""
        return next((op for op in self.splits if len(set(self.rows(op))) > 1), None)
