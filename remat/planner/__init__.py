"""From a byte budget to a plan that the compiler confirms."""

__all__: list[str] = []
