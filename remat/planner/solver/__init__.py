"""The planner's model of memory and cost, and its solvers. Nothing here imports JAX."""
