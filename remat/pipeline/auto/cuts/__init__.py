"""Where to cut a loss into stages.

chain         a microbatch's graph as a line of ops, with the points where it can be cut
balancing     which of those points give even stages
recomputing   what a stage between two of them would recompute, under a limit on its memory
partitioning  the cuts, and the stage that owns each parameter
"""
