"""Helpers for pytrees, and adapters for stateful modules."""

__all__: list[str] = []
