from remat.graph.axes import Cut, Mixing, Prover, Separation
from remat.graph.toolkit import reached


def separate_batch(graph, axes):
    """Follow these axes of the inputs through the whole graph, down to sums."""
    tracked = reached(graph.ops, axes)
    fixed = {op for op in graph.ops if tracked.isdisjoint(op.inputs)}
    seeds = [(value, Cut(axis)) for value, axis in axes.items()]
    found = Prover(graph).separate(graph.ops, seeds, optional=fixed, given=axes)
    if isinstance(found, Separation) and (op := found.narrowing_op()):
        return Mixing(op, "picks some positions along the axis")
    return found
