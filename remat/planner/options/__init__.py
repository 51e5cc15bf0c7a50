"""A block in the solver's terms: a chain of segments, each with its ways to trade bytes for time.

tiled       adds the groups that can run in tiles
cuts        divides it into segments
segments    translates one of them into slots and nodes
chains      solves each for its options, and links them
"""
