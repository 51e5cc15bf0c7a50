"""Tables, progress and plots of plain records, for terminals and notebooks."""

__all__: list[str] = []
