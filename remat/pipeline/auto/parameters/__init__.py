"""The user's parameters, divided among the stages and put together again.

abstract     a tree's structure and types, which decide a trace
stacks       a graph over the rows of stacked leaves, so that stages can own some layers each
ownership    which stage holds each array, or each run of rows
joining      placed parameters as the user's own tree, for an optimizer and for `gather`
"""
