"""The choices that a user's policy makes for a value, and that no plan may overrule."""

import enum


class Must(enum.Enum):
    SAVE = enum.auto()
    RECOMPUTE = enum.auto()
    OFFLOAD = enum.auto()


# An op with one of these is never recomputed.
RUN_ONCE = frozenset({Must.SAVE, Must.OFFLOAD})
