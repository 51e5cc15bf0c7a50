"""The formulas behind `remat.graph.costs`, one family of ops to a module."""
