"""A jaxpr as a graph: inlining, costs, source lines and re-evaluation."""
