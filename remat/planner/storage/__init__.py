"""Plans as data and as files: their schema, reading and writing them, and `cache_dir`.

A plan has three parts, which are trusted in different degrees:

    request    the program's identity, the budget, the options and the target: enough to plan again
    figures    what was measured, which holds only for a gradient that lowers to the same digest
    hint       the decisions, which are proved again before each use

So an old file needs no old planner. If its hint no longer applies or fits, the request is planned anew.
"""
