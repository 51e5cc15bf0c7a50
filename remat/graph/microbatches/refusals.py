"""Why parts do not add up to the whole, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from remat.graph.ir import Op
from remat.graph.sources import source_of


class Cause(NamedTuple):
    """`what` is a predicate whose subject is an op. Both texts may say `{part}` and `{row}`."""

    what: str
    fix: str


MIXES = Cause("combines different {row}s", "Keep the {row}s apart until they are summed")
READS_TOTAL = Cause(
    "reduces over the {row}s, and each {row} then reads the result, as in batch statistics",
    "Normalise each {row} on its own",
)
HIDDEN_SUM = Cause(
    "combines different {row}s, or reduces over them inside the loop",
    "Have the loop give an entry for each {row}, and reduce those after it",
)
NOT_A_SUM = Cause("reduces over the {row}s, but not by a sum", "Use a function of sums over {row}s")
NO_RULE = Cause(
    "has no rule that says whether it keeps the {row}s apart", "If it does, pass assume_independent=True"
)
POSITION = Cause(
    "depends on the position of each {row}, or on how many there are",
    "Compute that outside, and pass it in as an array with one entry per {row}",
)
SIZE_INSIDE = Cause(
    "reads how many {row}s there are, as a mean does, inside a loop, a branch, a shard_map or a custom rule",
    "Return a sum from there, and divide by the number outside",
)
CLOSED_OVER = Cause(
    "has the wrong size in a {part}",
    "If the function closes over an array with a row per {row}, put that array in the batch",
)
OTHER_CODE = Cause(
    "has no counterpart when the function is traced for a {part}",
    "Make the function run the same ops for any number of {row}s",
)
OTHER_AXES = Cause(
    "works along other axes in a {part}",
    "Name the axes that `squeeze` drops, and take the number of {row}s from the arrays' shapes",
)
SAME_DRAWS = Cause(
    "would draw the same random numbers in every {part}",
    "Draw them from a key that is passed in with the call, as `key=`",
)
RULE = Cause(
    "has a derivative rule that combines different {row}s, or whose result for a shared array is no sum over "
    "them, as when it clips or adds a penalty",
    "Do that to the finished gradients instead",
)
UNTRACED_RULE = Cause(
    "has a derivative rule that cannot be traced on its own",
    "If it keeps the {row}s apart, pass assume_independent=True",
)


@dataclass(frozen=True)
class Refusal:
    """`op` is in the traced graph itself. `culprit`, if there is one, is in a body of `op`."""

    op: Op
    cause: Cause
    culprit: Op | None = None

    @property
    def may_hide_sum(self) -> bool:
        """Whether the proof could succeed if `op`, a loop, were written out."""
        return self.cause in (HIDDEN_SUM, POSITION, SIZE_INSIDE)

    def error(self, *, part: str, parts: str, row: str) -> ValueError:
        op = self.culprit or self.op
        source = source_of((*self.op.callers, self.op.eqn, *op.callers, op.eqn))
        what, fix = (text.format(part=part, row=row) for text in self.cause)
        line = f"\n    {source.code}\n" if source.code else " "
        return ValueError(
            f"Running in {parts} would change the result: `{op.name}` at {source} {what}.{line}"
            f"{fix}, or pass exact=False to compute each {part} as if it stood alone."
        )
