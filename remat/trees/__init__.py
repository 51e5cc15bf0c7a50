"""Helpers for pytrees, and adapters for stateful modules."""
