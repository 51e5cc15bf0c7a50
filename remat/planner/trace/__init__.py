"""One call of a loss, traced: its graph, its identity, its operands' devices and its gradient."""
