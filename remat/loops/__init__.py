"""Loops whose backward pass holds few carries."""

__all__: list[str] = []
