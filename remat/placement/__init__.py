"""Meshes, placements and the compile guard."""

__all__: list[str] = []
