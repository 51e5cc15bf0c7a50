"""What a step keeps and why, and what less memory would cost."""

__all__: list[str] = []
