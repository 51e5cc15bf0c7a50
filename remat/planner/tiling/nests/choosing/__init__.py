"""Which loops to make: a `survey` of the graph, then their `directions`, `passes` and `sizes`."""
