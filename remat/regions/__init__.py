"""Checkpointed regions, their policies and the recompute flag."""

__all__: list[str] = []
