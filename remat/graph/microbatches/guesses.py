"""How to merge the metrics of parts that each stand alone, where nothing is proved.

The op that made a metric says how:

    correct.sum()    "add"
    logits.max()     "max"
    logits           "join"
    error.mean()     "average"
"""

from __future__ import annotations

from collections.abc import Iterable

from remat.graph.axes import Cut
from remat.graph.ir import Graph, Value, is_inexact
from remat.graph.microbatches.proof import Partial
from remat.graph.microbatches.twins import match
from remat.graph.primitives import Kind
from remat.graph.toolkit import reached


def guess_partials(
    whole: Graph | None, part: Graph, rows: int, examples: Iterable[int], first: int
) -> list[Partial]:
    """A report for each of the outputs from `first` on: by the reduction that made it, or else "average".

    `examples` are the positions of the divided inputs. `whole` is None if the function takes only one size.
    """
    varying = reached(part.ops, (part.inputs[position] for position in examples))
    pairs = match(whole, part, (), ()).pairs.values() if whole else ()
    within_rows = {pair.twin for pair, *_ in pairs if not any(pair.sized)}

    def report(position: int, value: Value) -> Partial:
        shape = part.avals[value].shape
        if whole is None and shape[:1] == (rows,):
            return Partial(value, "join", Cut(0))
        other = whole.avals[whole.outputs[position]].shape if whole else shape
        if axes := [axis for axis, (a, b) in enumerate(zip(shape, other, strict=False)) if a != b]:
            return Partial(value, "join", Cut(axes[0]))
        made = value
        while (op := part.producers.get(made)) and (
            op.is_a(Kind.LAYOUT) or op.name in ("convert_element_type", "stop_gradient")
        ):
            made = op.inputs[0]
        if op and (merge := op.traits.merge):
            if part.avals[made].dtype == bool:  # It may have been cast since.
                merge = {"and": "min", "or": "max"}.get(merge, merge)
            return Partial(value, merge if op not in within_rows or merge != "prod" else "average")
        if op and op.name in ("reduce_sum", "scatter-add") and op not in within_rows:
            return Partial(value, "add")
        if is_inexact(part.avals[value]):
            return Partial(value, "average")
        merge = "or" if part.avals[value].dtype == bool else "add"
        return Partial(value, merge if value in varying else "same")

    return [report(position, value) for position, value in enumerate(part.outputs) if position >= first]
