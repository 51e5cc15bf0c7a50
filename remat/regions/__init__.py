"""Regions: parts of a function whose insides are recomputed in the backward pass instead of kept.

A region is a `jax.checkpoint`, but we apply its policy ourselves, before differentiation. One call goes:

    wrappers     `checkpoint(fun)` makes a `Region` of the options
    running      traces the call to a graph, with the recompute `flag` set
    effects      moves prints and callbacks out of the part that is replayed
    deciding     asks the `policy` for a verdict on each value
    emitting     evaluates the graph in a `jax.checkpoint`, `saving` each kept value under a name
"""
