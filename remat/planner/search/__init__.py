"""Finding the cheapest plan that a measurement confirms.

budgets      moves a limit on the model's peak until a candidate fits
proposals    offers a chain's solutions as such candidates
levels       does so for each way to rewrite the graph into nests
tuning       runs the best few, and times them
"""
